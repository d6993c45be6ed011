/* What training may change of a tile, whose codes stay. A *cell* is a group, or with two levels a super-group, whose
 * groups keep their integers. Each row has these parameters, all zero at first:
 *
 *     [1] r, for the row;  [cells] s;  and where groups have biases, [cells] b.
 *
 * A cell's scale is multiplied by exp(pace (r + s)), and its bias by exp(pace (r + s + b / 2)). The pace is the
 * scheme's usual error over its weights' size, so that one step means as much at any width. */
#pragma once

#include "scheme/tile.h"

/* The parameters of one row; 0 if the grid's scales are not stored, or are single bytes, whose steps of 6% and more
 * exceed what training would move them by. */
int64_t bm_scaling_floats(const bm_grid *grid, int64_t cols);
float bm_scaling_pace(bm_scheme scheme);

/* What a parameter multiplies by. It is bounded, so nothing runs away. */
float bm_scaling_factor(float pace, float parameter);

/* Replaces a row's parameters by the scales and biases that they give, as they will be stored. */
void bm_scaling_settle(const bm_tile *row, float *parameters);

/* Puts those into the row. Doing so again changes nothing. */
void bm_scaling_set(const bm_tile *row, const float *settled);

/* Fills the gradient of a row's parameters, from its decoded `values` and their gradient. */
void bm_scaling_backward(const bm_kernels *kernels, const bm_tile *row, const float *values, const float *of_values,
                         float *of_parameters);
