/* The levels that bm_kernels_select chooses from. */
#pragma once

#include "kernels/kernels.h"

/* Each overwrites the entries that it improves. Call one only on a CPU that has its instructions. */
void bm_kernels_add_avx2(bm_kernels *kernels);
void bm_kernels_add_avx512(bm_kernels *kernels); /* after AVX2 */
void bm_kernels_add_neon(bm_kernels *kernels);
