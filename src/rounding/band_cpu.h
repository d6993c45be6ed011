/* Band steps on one thread of the CPU. */
#pragma once

#include "rounding/band.h"

int64_t bm_sweep_scratch_floats(int64_t cols);

void bm_band_run_on_cpu(bm_band_step step, const bm_band *band);
