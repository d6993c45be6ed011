/* What a model card takes over from its source's: the front matter, and the text. */
#pragma once

#include "report/front_matter.h"
#include "store/store.h"

/* Appends the source's card with `section` between the two, in place of any that bitmill put there before. Of a card
 * that is too large to hold it takes only the front matter, with a warning. */
bool bm_card_frame(const bm_store *source, const bm_card_facts *facts, const char *section, bm_observer *observer,
                   bm_text *card, bm_error *err);

/* Appends `old`, which bm_card_frame made, with `ending` in place of its section from the line `heading` on. */
void bm_card_replace_ending(const bm_text *old, const char *heading, const char *ending, bm_text *card);
