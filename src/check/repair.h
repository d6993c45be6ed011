/* Writing a mended copy of an audited checkpoint. Whatever needs no mending is copied byte for byte. */
#pragma once

#include "check/check.h"

/* The audit has read the values. Appends to `repairs` one {kind, count, message, exact} for each thing that was done.
 */
bool bm_repair(const bm_audit *audit, const char *folder, bool force, bm_json *repairs, bm_error *err);
