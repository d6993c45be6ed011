/* What `ladder` says. */
#pragma once

#include "base/json.h"

/* Gives each of the result's "models" an "upload_command", to a repository named after `base`; null if it is unsound.
 */
void bm_report_uploads(const char *base, bm_json *result);

void bm_summarise_ladder(const bm_json *result, bm_text *out);
