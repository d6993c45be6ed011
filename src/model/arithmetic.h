/* Comparing what two layers compute, each given as engine/summary.h has it. */
#pragma once

#include "base/json.h"

/* What RoPE's frequency is divided by for a pair that stands still. */
#define BM_STILL 1e30

/* The next setting after `after`, or with NULL the first, by which they compute differently; or NULL. */
const char *bm_arithmetic_difference(const bm_json *a, const bm_json *b, const char *after);

/* Whether two values agree to about the precision of F32. */
bool bm_arithmetic_agrees(const bm_json *a, const bm_json *b);
