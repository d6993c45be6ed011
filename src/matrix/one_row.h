/* Products of one short row, as a single query's with its keys and values, where a BLAS takes longer to start than to
 * multiply. They round otherwise than the BLAS. */
#pragma once

#include "matrix/algebra.h"

/* out = alpha a b. It gives false, and does nothing, unless the CPU and the shapes suit it. */
bool bm_multiply_one_row(float alpha, bm_view a, bm_view b, bm_view out);
