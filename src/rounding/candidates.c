#include "rounding/candidates.h"

#include "kernels/wide.h"

enum { ROWS = BM_PANEL_ROWS };

void bm_settle_scales(const bm_kernels *kernels, const bm_grid *grid, float *scales, size_t count) {
    const float least = bm_least_scale(grid->scale_type);
    const bool may_be_negative = bm_scales_may_be_negative(grid);
    for (size_t i = 0; i < count; i++)
        scales[i] = bm_away_from_zero(scales[i], least, may_be_negative);
    if (bm_scales_pass_through_bf16(grid))
        kernels->round_to[BM_BF16](scales, count);
    kernels->round_to[grid->scale_type](scales, count);
}

void bm_candidates_prepare_tile(bm_tile *tile, float peak) {
    tile->tensor_scale = bm_grid_tensor_scale(tile->grid, peak * (BM_E4M3_MAX / 256));
    tile->group_of = NULL;
}

void bm_candidates_start(bm_candidates *candidates, const bm_kernels *kernels, const bm_tile *tile) {
    const bm_grid *grid = tile->grid;
    const float middle = bm_scheme_middle(grid->scheme);
    candidates->kernels = kernels;
    candidates->grid = grid;
    candidates->tensor_scale = tile->tensor_scale;
    candidates->trials = (bm_trials){.scales = grid->scale_type == BM_F8_E4M3 ? candidates->steps : candidates->scales,
                                     .zero_points = candidates->zero_points,
                                     .biases = candidates->biases,
                                     .bottom = (float)grid->least_code,
                                     .top = bm_scheme_top(grid->scheme)};
    for (size_t i = 0; i < BM_CANDIDATE_LANES; i++) {
        candidates->zero_points[i] = middle;
        candidates->biases[i] = 0;
    }
}

void bm_fill_panel(const bm_kernels *kernels, const float *values, int64_t stride, int64_t rows, int64_t size,
                   float *panel) {
    if (rows < ROWS)
        memset(panel, 0, (size_t)size * ROWS * sizeof *panel);
    kernels->transpose_words(values, (size_t)stride, panel, ROWS, (size_t)rows, (size_t)size);
}

static void find_ranges(bm_candidates *candidates, const float *panel, size_t size) {
    float lows[ROWS], highs[ROWS];
    memcpy(lows, panel, sizeof lows);
    memcpy(highs, panel, sizeof highs);
    for (size_t col = 1; col < size; col++) {
#pragma GCC unroll 1 /* so that this loop is the one vectorised */
        for (size_t row = 0; row < ROWS; row++) {
            lows[row] = bm_lesser(lows[row], panel[col * ROWS + row]);
            highs[row] = bm_greater(highs[row], panel[col * ROWS + row]);
        }
    }
    memcpy(candidates->lows, lows, sizeof lows);
    memcpy(candidates->highs, highs, sizeof highs);
}

BM_WIDEN(find_ranges, (bm_candidates * candidates, const float *panel, size_t size), (candidates, panel, size))

void bm_candidates_take(bm_candidates *candidates, const float *panel, const float *weights, size_t size) {
    BM_WIDEST(candidates->kernels, find_ranges)(candidates, panel, size);
    candidates->trials.panel = panel;
    candidates->trials.weights = weights;
    candidates->trials.size = size;
}

void bm_candidates_take_supers(bm_candidates *candidates, const bm_tile *tile, int64_t first_row, int64_t rows,
                               int64_t group) {
    const int64_t super = group * tile->supers / tile->groups;
    for (int64_t row = 0; tile->supers && row < ROWS; row++) {
        const int64_t at = (first_row + (row < rows ? row : 0)) * tile->supers + super;
        candidates->super_scales[row] = tile->super_scales[at];
        candidates->super_offsets[row] = tile->super_offsets[at];
    }
}

static void swap(float *values, int32_t a, int32_t b) {
    float held = values[a];
    values[a] = values[b];
    values[b] = held;
}

/* Moves each row's best of the candidates from lane `first` on to that lane. */
static void bring_forward(bm_candidates *c, int32_t first) {
    float least[ROWS];
    int32_t best[ROWS];
    for (size_t row = 0; row < ROWS; row++) {
        least[row] = INFINITY;
        best[row] = first;
    }
    for (int32_t at = first; at < (int32_t)c->trials.count * ROWS; at += ROWS) {
#pragma GCC unroll 1
        for (int32_t row = 0; row < ROWS; row++) {
            /* As a choice, this becomes a masked store behind a branch that is seldom predicted. */
            best[row] += (at - best[row]) & -(int32_t)(c->errors[at + row] < least[row]);
            least[row] = bm_lesser(c->errors[at + row], least[row]);
        }
    }
    for (int32_t row = 0; row < ROWS; row++) {
        swap(c->errors, first + row, best[row] + row);
        swap(c->scales, first + row, best[row] + row);
        swap(c->zero_points, first + row, best[row] + row);
        swap(c->biases, first + row, best[row] + row);
        if (c->trials.scales == c->steps)
            swap(c->steps, first + row, best[row] + row);
    }
}

BM_WIDEN(bring_forward, (bm_candidates * c, int32_t first), (c, first))

void bm_candidates_keep_best(bm_candidates *candidates, size_t count) {
    if (count >= candidates->trials.count)
        return;
    for (size_t k = 0; k < count; k++)
        BM_WIDEST(candidates->kernels, bring_forward)(candidates, (int32_t)k * ROWS);
    candidates->trials.count = count;
}

bool bm_candidates_store(const bm_candidates *candidates, int64_t first_row, int64_t rows, int64_t group,
                         bm_tile *tile) {
    const float *offsets = bm_scheme_has_biases(tile->grid->scheme) ? candidates->biases : candidates->zero_points;
    bool finite = true;
    for (int64_t row = 0, at = first_row * tile->groups + group; row < rows; row++, at += tile->groups) {
        tile->scales[at] = candidates->scales[row];
        tile->offsets[at] = offsets[row];
        finite = finite && isfinite(candidates->scales[row]) && isfinite(offsets[row]);
    }
    return finite;
}

void bm_candidates_recall(bm_candidates *candidates, const bm_tile *tile, int64_t first_row, int64_t rows,
                          int64_t group) {
    float *offsets = bm_scheme_has_biases(tile->grid->scheme) ? candidates->biases : candidates->zero_points;
    for (int64_t row = 0; row < ROWS; row++) {
        int64_t at = (first_row + (row < rows ? row : 0)) * tile->groups + group;
        candidates->scales[row] = tile->scales[at];
        offsets[row] = tile->offsets[at];
    }
    candidates->trials.count = 1;
}
