/* What a model card takes over from its source's: the front matter, and the text. */
#pragma once

#include "store/store.h"

/* Appends the source's card with `section` between the two, in place of any that bitmill put there before. If `base` is
 * a name on a hub, the front matter's `base_model` becomes that; all else stays byte for byte. */
bool bm_card_frame(const bm_store *source, const char *base, bool quantized, const char *section, bm_observer *observer,
                   bm_text *card, bm_error *err);
