/* Band steps. Sums run in the CPU's order and nothing is fused, so the same inputs give the CPU's bits.
 *
 * To choose or to sweep, a block of threads takes one row: a thread for each candidate scale, and then a warp for each
 * of the shortlist. The other steps give a row to a warp. */
#include "cuda/kernel.h"
#include "rounding/descent.h"
#include "rounding/gain.h"

enum {
    ROW_WARPS = 4, /* rows of a block of threads, where each has one warp */
    LANE_COLUMNS = BM_SWEEP_COLUMNS / WARP
};
#define WHOLE_WARP 0xFFFFFFFFu
static_assert(BM_MOST_CANDIDATES <= 2 * WARP && BM_SHORTLIST >= 2, "each candidate needs a thread");

/* A group's weights in one row, and how much each column's squared error counts. */
struct group {
    const float *values, *weights;
    int size;
};

struct candidate {
    float scale, step, zero_point, bias, error; /* the step is the scale under the tensor scale */
};

/* ---- Candidates: rounding/proposals.c for one of them ---- */

static __device__ int count_candidates(bm_scheme scheme) {
    if (scheme.super_group)
        return bm_count_sub_scales(scheme);
    return scheme.kind == BM_NVFP4       ? BM_NVFP4_CANDIDATES
           : scheme.kind == BM_MXFP4     ? BM_MXFP4_CANDIDATES
           : scheme.kind == BM_NONLINEAR ? BM_TABLE_CANDIDATES
                                         : BM_MOST_CANDIDATES;
}

static __device__ candidate list_sub_scale(const bm_band &band, int k, float low, float high) {
    const bm_scheme scheme = band.grid.scheme;
    const bm_scale_pair super = bm_band_super(&band, blockIdx.x, band.block.group);
    const bm_window window = bm_window_of(scheme);
    const float most = bm_most_units(scheme), units = bm_usual_scale(scheme, low, high).scale / super.scale;
    candidate c = {};
    if (bm_scheme_has_biases(scheme)) {
        c.scale = super.scale * bm_in_window(units, k / window.other, window.usual, 1, most);
        c.bias = 0 - super.offset * bm_sub_offset(window, most, c.scale * bm_scheme_top(scheme), low, high,
                                                  super.offset, k % window.other);
    } else {
        c.scale = super.scale * bm_signed_sub_scale(window, most, units, bm_usual_sign(low, high), k);
    }
    c.step = c.scale;
    c.zero_point = bm_scheme_middle(scheme);
    return c;
}

static __device__ candidate list_candidate(const bm_band &band, int k, float low, float high) {
    const bm_grid *grid = &band.grid;
    const bm_kind kind = grid->scheme.kind;
    const float least = (float)grid->least_zero_point, top = (float)((1 << grid->scheme.bits) - 1);
    candidate c = {};
    if (kind == BM_NVFP4) {
        const uint8_t first = bm_to_e4m3(bm_first_nvfp4_scale(grid, band.tensor_scale, low, high));
        c.scale = bm_from_e4m3(bm_nvfp4_scale_code(first, k));
    } else if (kind == BM_MXFP4) {
        c.scale = bm_mxfp4_scale(k, low, high);
    } else if (kind == BM_NONLINEAR) {
        c.scale = bm_settle_scale(grid, bm_symmetric_scale(bm_table_ratio(k), true, low, high));
    } else if (kind == BM_INT) {
        c.scale =
            bm_settle_scale(grid, bm_symmetric_scale(bm_symmetric_ratio(grid, k), grid->signed_scales, low, high));
        c.zero_point = (top + 1) / 2;
    } else {
        if (kind == BM_UINT)
            bm_take_in_zero(least, top, &low, &high);
        const bm_trim trim = bm_trim_of(grid->scheme.bits, k);
        const float start = low + (high - low) * trim.start;
        c.scale = bm_settle_scale(grid, (high - low) * trim.scale);
        c.zero_point = kind == BM_UINT ? bm_zero_point_for(start, c.scale, least, top) : 0;
        c.bias = kind == BM_UINT ? 0 : start;
    }
    c.step = kind == BM_NVFP4 ? bm_nvfp4_step(grid, c.scale, band.tensor_scale) : c.scale;
    return c;
}

static __device__ void score_floats(const bm_grid *grid, group g, candidate &c) {
    for (int col = 0; col < g.size; col++) {
        const float error = g.values[col] - bm_level_near(grid, g.values[col] / c.step, 0) * c.step;
        c.error += g.weights[col] * (error * error);
    }
}

/* Two-level scales are only scored: they were listed as they will be stored. */
static __device__ void refit(const bm_grid *grid, group g, candidate &c) {
    const float inverse = 1 / c.scale;
    bm_sums s = {};
    float total = 0, fitted = 0;
    for (int col = 0; col < g.size; col++) {
        const float steps = (g.values[col] - c.bias) * inverse, weight = g.weights[col];
        const float level = bm_level_near(grid, steps, c.zero_point), residue = steps - level;
        s.r += weight * residue;
        s.l += weight * level;
        s.rr += weight * residue * residue;
        s.rl += weight * residue * level;
        s.ll += weight * level * level;
        total += weight;
    }
    if (grid->scheme.super_group) {
        fitted = c.scale;
        c.error = c.scale * c.scale * s.rr;
    } else if (bm_scheme_has_biases(grid->scheme)) {
        fitted = bm_settle_scale(grid, bm_fitted_affine_scale(c.scale, s, 1 / total));
        const float moved = bm_round_to(bm_fitted_bias(c.scale, c.bias, fitted, s, 1 / total), grid->scale_type);
        c.error = bm_error_at_scale_and_bias(c.scale, fitted, moved - c.bias, s, total);
        c.bias = moved;
    } else {
        fitted = bm_settle_scale(grid, bm_fitted_scale(c.scale, s));
        c.error = bm_error_at_scale(c.scale, fitted, s);
    }
    c.step = c.scale = fitted;
}

/* The first of those with the least error, from `first` on. */
static __device__ int best_of(const candidate *all, int first, int count) {
    int best = first;
    float least = INFINITY;
    for (int k = first; k < count; k++)
        if (all[k].error < least)
            least = all[best = k].error;
    return best;
}

/* Every thread of the block calls it. Leaves the best `wanted` candidates first in `all`, and gives how many it left.
 */
static __device__ int propose(const bm_band &band, group g, int wanted, candidate *all) {
    const int count = count_candidates(band.grid.scheme), k = (int)threadIdx.x;
    if (k < count) {
        float low = g.values[0], high = low;
        for (int col = 1; col < g.size; col++) {
            low = bm_lesser(low, g.values[col]);
            high = bm_greater(high, g.values[col]);
        }
        candidate c = band.supers ? list_sub_scale(band, k, low, high) : list_candidate(band, k, low, high);
        if (bm_scheme_has_byte_scales(band.grid.scheme))
            score_floats(&band.grid, g, c);
        else
            refit(&band.grid, g, c);
        all[k] = c;
    }
    __syncthreads();
    for (int place = 0; k == 0 && wanted < count && place < wanted; place++) {
        const int best = best_of(all, place, count);
        const candidate displaced = all[place];
        all[place] = all[best];
        all[best] = displaced;
    }
    __syncthreads();
    return min(wanted, count);
}

static __device__ void store(const bm_band &band, int64_t row, candidate c) {
    const int64_t at = row * band.groups + band.block.group;
    band.scales[at] = c.scale;
    band.offsets[at] = bm_scheme_has_biases(band.grid.scheme) ? c.bias : c.zero_point;
}

static __global__ void choose(const __grid_constant__ bm_band band) {
    __shared__ candidate all[BM_MOST_CANDIDATES];
    const int64_t row = blockIdx.x, first = band.block.group_first;
    propose(band, {band.targets + row * band.cols + first, band.factors.pivots + first, (int)band.block.group_size}, 1,
            all);
    if (threadIdx.x == 0)
        store(band, row, all[0]);
}

/* ---- The sweep ---- */

/* One warp rounds the block from its last column to its first, and gives the loss. Lane l holds columns l, l + 32, …:
 * their aims, which take up each error as it is made, and in the end their `levels`. */
static __device__ float sweep_with(const bm_band &band, group g, candidate c, float (&levels)[LANE_COLUMNS]) {
    const int lane = (int)threadIdx.x % WARP;
    const float *feedback = band.factors.feedback + band.block.first * (band.cols + 1), inverse = 1 / c.step;
    float aims[LANE_COLUMNS], loss = 0;
#pragma unroll
    for (int part = 0; part < LANE_COLUMNS; part++)
        aims[part] = part * WARP + lane < g.size ? g.values[part * WARP + lane] : 0;
#pragma unroll
    for (int part = LANE_COLUMNS - 1; part >= 0; part--) {
        for (int owner = min(WARP, g.size - part * WARP) - 1; owner >= 0; owner--) {
            const int col = part * WARP + owner;
            const float aim = __shfl_sync(WHOLE_WARP, aims[part], owner);
            const float level = bm_level_near(&band.grid, (aim - c.bias) * inverse, c.zero_point);
            const float value = level * c.step + c.bias, left = g.values[col] - value;
            loss += g.weights[col] * ((aim - value) * (aim - value));
            if (lane == owner)
                levels[part] = level + 0.0f;
#pragma unroll
            for (int earlier = 0; earlier <= part; earlier++)
                if (earlier * WARP + lane < col)
                    aims[earlier] += feedback[col * band.cols + earlier * WARP + lane] * left;
        }
    }
    return loss;
}

static __global__ void sweep(const __grid_constant__ bm_band band) {
    __shared__ candidate all[BM_MOST_CANDIDATES];
    __shared__ float aims[BM_SWEEP_COLUMNS], pivots[BM_SWEEP_COLUMNS];
    const int64_t row = blockIdx.x;
    const int warp = (int)threadIdx.x / WARP, lane = (int)threadIdx.x % WARP;
    const group g = {aims, pivots, (int)band.block.size};
    const bool whole_group = band.block.size == band.block.group_size;
    for (int col = (int)threadIdx.x; col < g.size; col += (int)blockDim.x) {
        aims[col] = band.aims[row * g.size + col];
        pivots[col] = band.factors.pivots[band.block.first + col];
    }
    if (!whole_group && threadIdx.x == 0) {
        const bm_group_params params = bm_band_params(&band, row, band.block.group);
        all[0] = {params.step, params.step, params.zero_point, params.bias, 0};
    }
    __syncthreads();
    const int count = whole_group ? propose(band, g, BM_SHORTLIST, all) : 1;
    float levels[LANE_COLUMNS] = {};
    const float loss = warp < count ? sweep_with(band, g, all[warp], levels) : 0;
    __syncwarp();
    if (warp < count && lane == 0)
        all[warp].error = loss;
    __syncthreads();
    if (warp != best_of(all, 0, count))
        return;
    if (whole_group && lane == 0)
        store(band, row, all[warp]);
#pragma unroll
    for (int part = 0; part < LANE_COLUMNS; part++)
        if (part * WARP + lane < g.size)
            band.levels[row * band.cols + band.block.first + part * WARP + lane] = levels[part];
    __syncwarp();
    bm_update_errors({&band, row, lane, WARP});
}

/* ---- The steps that the CPU shares ---- */

template <void (*STEP)(bm_band_row)> static __global__ void each_row(const __grid_constant__ bm_band band) {
    const int64_t row = (int64_t)blockIdx.x * ROW_WARPS + threadIdx.x / WARP;
    if (row < band.rows)
        STEP({&band, row, threadIdx.x % WARP, WARP});
}

cudaError_t bm_launch_band_step(cudaStream_t stream, int step, const bm_band *band) {
    const unsigned rows = (unsigned)band->rows, row_blocks = (rows - 1) / ROW_WARPS + 1;
    const bool whole_group = band->block.size == band->block.group_size;
    switch ((bm_band_step)step) {
    case BM_BAND_CHOOSE:
        return launch(choose, rows, 2 * WARP, stream, *band);
    case BM_BAND_SWEEP:
        return launch(sweep, rows, (whole_group ? BM_SHORTLIST : 1) * WARP, stream, *band);
    case BM_BAND_DESCEND:
        return launch(each_row<bm_descend_row>, row_blocks, ROW_WARPS * WARP, stream, *band);
    case BM_BAND_ENCODE:
        return launch(each_row<bm_encode_row>, row_blocks, ROW_WARPS * WARP, stream, *band);
    case BM_BAND_CHOOSE_SUPERS:
        return launch(each_row<bm_choose_row_supers>, row_blocks, ROW_WARPS * WARP, stream, *band);
    case BM_BAND_RESTORE:
        return launch(each_row<bm_restore_gain>, row_blocks, ROW_WARPS * WARP, stream, *band);
    }
    return cudaErrorInvalidValue;
}
