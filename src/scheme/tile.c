#include "scheme/tile.h"

#include "base/sizes.h"
#include "kernels/numbers.h"

#include <float.h>

enum { LINE = 64, STRIP_WEIGHTS = 4096 };

static int64_t code_bytes(int64_t rows, int64_t cols) {
    return bm_round_up(rows * cols, LINE);
}

static int64_t scale_bytes(const bm_grid *grid, int64_t rows, int64_t cols) {
    return bm_round_up(rows * bm_scheme_groups(grid->scheme, cols) * (int64_t)sizeof(float), LINE);
}

static int64_t super_bytes(const bm_grid *grid, int64_t rows, int64_t cols) {
    return bm_round_up(rows * bm_scheme_supers(grid->scheme, cols) * (int64_t)sizeof(float), LINE);
}

/* In memory: codes | scales | offsets | super-scales | super-offsets | scratch.
 * Packing's scratch is two floats a group, and the codes again with rows and columns padded to whole words.
 * A search's is a panel, and a float a column. */
int64_t bm_tile_bytes(const bm_grid *grid, int64_t rows, int64_t cols) {
    int64_t packing = 2 * scale_bytes(grid, rows, cols) + code_bytes(rows + 4, cols + 4);
    int64_t searching = (BM_PANEL_ROWS * bm_grid_group_size(grid, cols) + cols) * (int64_t)sizeof(float);
    return code_bytes(rows, cols) + 2 * (scale_bytes(grid, rows, cols) + super_bytes(grid, rows, cols)) +
           bm_round_up(bm_max(packing, searching), LINE);
}

bm_tile bm_tile_at(void *memory, const bm_grid *grid, int64_t rows, int64_t cols) {
    uint8_t *scales = (uint8_t *)memory + code_bytes(rows, cols);
    int64_t bytes = scale_bytes(grid, rows, cols), supers = super_bytes(grid, rows, cols);
    return (bm_tile){.grid = grid,
                     .rows = rows,
                     .cols = cols,
                     .groups = bm_scheme_groups(grid->scheme, cols),
                     .supers = bm_scheme_supers(grid->scheme, cols),
                     .codes = memory,
                     .scales = (float *)scales,
                     .offsets = (float *)(scales + bytes),
                     .super_scales = (float *)(scales + 2 * bytes),
                     .super_offsets = (float *)(scales + 2 * bytes + supers),
                     .tensor_scale = 1,
                     .input_scale = 1,
                     .scratch = scales + 2 * (bytes + supers)};
}

bm_tile bm_tile_rows(const bm_tile *tile, int64_t first, int64_t count) {
    bm_tile part = *tile;
    part.rows = count;
    part.codes += first * tile->cols;
    part.scales += first * tile->groups;
    part.offsets += first * tile->groups;
    part.super_scales += first * tile->supers;
    part.super_offsets += first * tile->supers;
    return part;
}

void bm_tile_copy_row(const bm_tile *to, int64_t to_row, const bm_tile *from, int64_t from_row) {
    const bm_tile target = bm_tile_rows(to, to_row, 1), source = bm_tile_rows(from, from_row, 1);
    memcpy(target.codes, source.codes, (size_t)source.cols);
    memcpy(target.scales, source.scales, (size_t)source.groups * sizeof(float));
    memcpy(target.offsets, source.offsets, (size_t)source.groups * sizeof(float));
    memcpy(target.super_scales, source.super_scales, (size_t)source.supers * sizeof(float));
    memcpy(target.super_offsets, source.super_offsets, (size_t)source.supers * sizeof(float));
}

bool bm_tile_next_strip(const bm_tile *tile, bm_strip *strip) {
    strip->group += (int64_t)strip->groups;
    strip->weight += (int64_t)(strip->groups * strip->size);
    if (strip->weight >= tile->rows * tile->cols)
        return false;
    int64_t size = bm_grid_group_size(tile->grid, tile->cols);
    int64_t alike = tile->rows * tile->groups - strip->group;
    if (tile->groups * size != tile->cols) { /* each row ends in a short group */
        int64_t rest_of_row = tile->cols - strip->weight % tile->cols;
        size = bm_min(size, rest_of_row);
        alike = rest_of_row / size;
    }
    strip->size = (size_t)size;
    strip->groups = (size_t)bm_min(bm_min(alike, BM_STRIP_GROUPS), bm_round_up(bm_ceil_div(STRIP_WEIGHTS, size), 16));
    return true;
}

/* Each group's scale under the tensor scale, with `if_vanished` for a zero unless that is 0 too. */
static void find_steps(const bm_tile *tile, bm_strip strip, float if_vanished, float *restrict steps) {
    const bm_grid grid = *tile->grid;
    const float *scales = tile->scales + strip.group, tensor_scale = grid.tensor_scale ? tile->tensor_scale : 1;
    for (size_t g = 0; g < strip.groups; g++) {
        const float step = bm_grid_step(&grid, scales[g], tensor_scale);
        steps[g] = step == 0 && if_vanished != 0 ? if_vanished : step;
    }
}

static bm_coding coding_of(const bm_tile *tile, bm_strip strip, float if_vanished, float *steps) {
    const bm_grid grid = *tile->grid;
    const float *scales = tile->scales + strip.group, *offsets = tile->offsets + strip.group;
    if (grid.tensor_scale != BM_NO_TENSOR_SCALE || if_vanished != 0) {
        find_steps(tile, strip, if_vanished, steps);
        scales = steps;
    }
    return (bm_coding){.groups = strip.groups,
                       .size = strip.size,
                       .scales = scales,
                       .zero_points = bm_scheme_has_zero_points(grid.scheme) ? offsets : NULL,
                       .biases = bm_scheme_has_biases(grid.scheme) ? offsets : NULL,
                       .middle = bm_scheme_has_biases(grid.scheme) ? 0 : (float)(1 << (grid.scheme.bits - 1)),
                       .bottom = (float)grid.least_code,
                       .top = bm_scheme_top(grid.scheme),
                       .working_type = BM_F32};
}

bm_coding bm_tile_coding_to_encode(const bm_tile *tile, bm_strip strip, float *steps) {
    const bool may_vanish = tile->grid->scale_type == BM_F8_E4M3 || tile->grid->rule == BM_RULE_GGML;
    return coding_of(tile, strip, may_vanish ? INFINITY : 0, steps);
}

/* Only integers come with their columns out of group order. */
static float decode_scattered(const bm_tile *tile, float *values) {
    float peak = 0;
    const bm_offset_kind offset = bm_traits_of(tile->grid->scheme.kind)->offset;
    const float middle = bm_scheme_middle(tile->grid->scheme);
    for (int64_t row = 0; row < tile->rows; row++) {
        for (int64_t col = 0, at = row * tile->cols; col < tile->cols; col++, at++) {
            int64_t g = row * tile->groups + tile->group_of[col];
            float level = (float)tile->codes[at] - (offset == BM_ZERO_POINT ? tile->offsets[g] : middle);
            values[at] = level * tile->scales[g] + (offset == BM_BIAS ? tile->offsets[g] : 0);
            peak = bm_raise_peak(peak, values[at]);
        }
    }
    return peak;
}

float bm_tile_decode(const bm_kernels *kernels, const bm_tile *tile, float *values) {
    if (tile->group_of)
        return decode_scattered(tile, values);
    bm_element element = bm_grid_element(tile->grid);
    float peak = 0, steps[BM_STRIP_GROUPS];
    for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);) {
        bm_coding coding = coding_of(tile, strip, 0, steps);
        peak =
            bm_raise_peak(peak, kernels->decode[element](&coding, tile->codes + strip.weight, values + strip.weight));
    }
    return peak;
}

float bm_tile_peak(const bm_kernels *kernels, const bm_tile *tile, float *scratch) {
    if (bm_grid_element(tile->grid) != BM_E4M3)
        return bm_tile_decode(kernels, tile, scratch);
    float peak = 0, steps[BM_STRIP_GROUPS];
    for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);) {
        bm_coding coding = coding_of(tile, strip, 0, steps);
        peak = bm_raise_peak(peak, kernels->e4m3_peak(&coding, tile->codes + strip.weight));
    }
    return peak;
}

bool bm_all_within(float least, float most, const float *values, size_t count) {
    int within = 1; /* without an early exit, the loop is vectorised */
    for (size_t i = 0; i < count; i++)
        within &= (values[i] >= least) & (values[i] <= most);
    return within;
}

static bool within_limits(const bm_grid *grid, const float *before, const float *scales, const float *offsets,
                          size_t count) {
    float least_offset = bm_scheme_has_zero_points(grid->scheme) ? (float)grid->least_zero_point : -FLT_MAX;
    return bm_all_within(grid->signed_scales ? -FLT_MAX : 0, FLT_MAX, scales, count) &&
           (!bm_scheme_has_offsets(grid->scheme) || bm_all_within(least_offset, FLT_MAX, offsets, count)) &&
           (grid->scale_type != BM_F8_E8M0 || !memcmp(scales, before, count * sizeof *scales));
}

bool bm_tile_regrid(const bm_kernels *kernels, bm_tile *tile, const bm_grid *grid) {
    if (grid->least_code && memchr(tile->codes, 0, (size_t)(tile->rows * tile->cols)))
        return false;
    if (grid->scheme.super_group) { /* only one format has such scales */
        tile->grid = grid;
        return true;
    }
    size_t count = (size_t)(tile->rows * tile->groups);
    float *scales = tile->scratch, *offsets = scales + count;
    bool folds = grid->tensor_scale == BM_NO_TENSOR_SCALE && tile->grid->tensor_scale != BM_NO_TENSOR_SCALE;
    for (size_t i = 0; i < count; i++)
        scales[i] = folds ? bm_grid_step(tile->grid, tile->scales[i], tile->tensor_scale) : tile->scales[i];
    memcpy(offsets, tile->offsets, count * sizeof *offsets);
    kernels->round_to[grid->scale_type](scales, count);
    if (bm_scheme_has_biases(grid->scheme))
        kernels->round_to[grid->scale_type](offsets, count);
    if (!within_limits(grid, tile->scales, scales, offsets, count))
        return false;
    memcpy(tile->scales, scales, count * sizeof *scales);
    memcpy(tile->offsets, offsets, count * sizeof *offsets);
    if ((grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES) != (tile->grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES)) {
        tile->tensor_scale = 1 / tile->tensor_scale;
        tile->input_scale = 1 / tile->input_scale;
    }
    if (folds)
        tile->tensor_scale = 1;
    tile->grid = grid;
    return true;
}
