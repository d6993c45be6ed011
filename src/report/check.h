/* What `check` says. */
#pragma once

#include "base/json.h"

void bm_summarise_check(const bm_json *result, bm_text *out);
