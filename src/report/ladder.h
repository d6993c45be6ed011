/* What `ladder` says. */
#pragma once

#include "base/json.h"
#include "store/store.h"

/* Gives each of the result's "models" an "upload_command", or null if it is unsound. The repository is named after
 * `base`, and after any adapter and pruning of `source`, so as not to replace the plain model's. */
void bm_report_uploads(const char *base, const bm_store *source, bm_json *result);

void bm_summarise_ladder(const bm_json *result, bm_text *out);
