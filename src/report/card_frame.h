/* What a model card takes over from its source's: the front matter, and the text. */
#pragma once

#include "report/front_matter.h"
#include "store/store.h"

#define BM_PRUNED_LINE "- **Pruned:** "

/* Appends the source's card with `section` between the two, in place of any that bitmill put there before. Of a card
 * that is too large to hold it takes only the front matter, with a warning. */
bool bm_card_frame(const bm_store *source, const bm_card_facts *facts, const char *section, bm_observer *observer,
                   bm_text *card, bm_error *err);

/* Appends `old`, which bm_card_frame made, with `ending` in place of its section from the line `heading` on. */
void bm_card_replace_ending(const bm_text *old, const char *heading, const char *ending, bm_text *card);

/* Appends `old` with its front matter made true to these facts. */
void bm_card_reframe(const bm_text *old, const bm_card_facts *facts, bm_text *card);

/* Appends `old` with `line` in place of the one in our section that begins so. A card with no such section gets one. */
void bm_card_replace_line(const bm_text *old, const char *beginning, const char *line, bm_text *card);

/* Appends `old`, with `part` as the first under a heading in our section. One with this `heading` there goes. */
void bm_card_replace_part(const bm_text *old, const char *heading, const char *part, bm_text *card);
