/* What `convert` says besides what `quantize` does. */
#pragma once

#include "mill/piece.h"

/* "exact", "fidelity" and "labels". `losses` has this run's findings for each item, and `worst` those of all runs. */
void bm_report_fidelity(const bm_plan *plan, const atomic_char *losses, bm_fidelity worst, bm_json *result);

void bm_summarise_conversion(const bm_json *result, bm_text *out);
