/* `tokenizers` splits text by Unicode 16, and the PCRE2 of long-term releases knows Unicode 14. This is the difference,
 * 10,302 characters, so that a new emoji or ideograph gets the same tokens on every machine. */
#pragma once

#include "base/text.h"

/* Appends, as members of a PCRE2 class, what Unicode 15 and 16 added to a general category ("L", "Lu") or to "Han". */
void bm_append_recent_characters(bm_text *members, const char *property);
