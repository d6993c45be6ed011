/* The patterns in a tokenizer.json are written for Oniguruma. PCRE2 compiles most of them, but reads some otherwise. */
#pragma once

#include "base/json_cursor.h"

/* Appends the PCRE2 pattern that means the same. A construct with no sure equivalent is refused by name. */
bool bm_translate_pattern(bm_span pattern, bm_text *out, bm_error *err);
