/* The entries of BM_PORTABLE that work on panels. */
#pragma once

#include "kernels/kernels.h"

void bm_integer_errors(const bm_trials *trials, float *errors);
void bm_integer_moments(const bm_trials *trials, const bm_moments *sums);
void bm_integer_losses(const bm_trials *trials, float *errors);
void bm_integer_sweep(const bm_trials *trials, const float *feedback, float *errors, float *levels);
void bm_e2m1_errors(const bm_trials *trials, float *errors);
void bm_e2m1_moments(const bm_trials *trials, const bm_moments *sums);
void bm_e2m1_losses(const bm_trials *trials, float *errors);
void bm_e2m1_sweep(const bm_trials *trials, const float *feedback, float *errors, float *levels);
void bm_table_errors(const bm_trials *trials, float *errors);
void bm_table_moments(const bm_trials *trials, const bm_moments *sums);
void bm_table_losses(const bm_trials *trials, float *errors);
void bm_table_sweep(const bm_trials *trials, const float *feedback, float *errors, float *levels);
