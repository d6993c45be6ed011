/* Coordinate descent. With errors e, the pull on a row is e H: moving its values by d lowers the loss by
 * 2 d·pull - d H d. */
#include "rounding/tuner.h"

#include "kernels/numbers.h"
#include "rounding/candidates.h"

/* One row of a block. */
typedef struct piece {
    const bm_band *band;
    const bm_block *block;
    int64_t row;
    float *levels, *pull;
    const float *level_push; /* levels H: how the pull falls as the step grows */
    const float *bias_push;  /* the same for the bias */
} piece;

static float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static float total(const float *a, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i];
    return sum;
}

static void push(float *restrict pull, float amount, const float *restrict direction, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        pull[i] -= amount * direction[i];
}

/* Least squares for the step, and any bias; kept if it still gains once they are rounded to their type. */
static void refit(const piece *p) {
    const bm_tile *tile = &p->band->tile;
    const int64_t size = p->block->size, at = p->row * tile->groups + p->block->group;
    const bool affine = tile->grid->scheme.kind == BM_AFFINE;
    const bm_ladder old = bm_band_ladder(p->band, p->row, p->block->group);
    const float step_pull = dot(p->levels, p->pull, size), step_cost = dot(p->levels, p->level_push, size);
    const float bias_pull = affine ? total(p->pull, size) : 0, bias_cost = affine ? total(p->bias_push, size) : 1;
    const float coupling = affine ? total(p->level_push, size) : 0;
    const float growth = (step_pull - coupling * bias_pull / bias_cost) / (step_cost - coupling * coupling / bias_cost);
    float scale = tile->scales[at] * (1 + growth / old.step);
    if (!isfinite(scale))
        return;
    bm_settle_scales(p->band->kernels, tile->grid, &scale, 1);
    const float grown = bm_grid_step(tile->grid, scale, tile->tensor_scale) - old.step;
    const float bias =
        affine ? bm_snap(old.bias + (bias_pull - coupling * grown) / bias_cost, tile->grid->scale_type) : 0;
    const float moved = bias - old.bias;
    const float gain = grown * (2 * step_pull - grown * step_cost - 2 * moved * coupling) +
                       moved * (2 * bias_pull - moved * bias_cost);
    if (!(gain > 0) || !isfinite(gain))
        return;
    tile->scales[at] = scale;
    push(p->pull, grown, p->level_push, size);
    if (affine) {
        tile->offsets[at] = bias;
        push(p->pull, moved, p->bias_push, size);
    }
}

static void move_levels(const piece *p) {
    const bm_scheme scheme = p->band->tile.grid->scheme;
    const bm_ladder ladder = bm_band_ladder(p->band, p->row, p->block->group);
    const bm_view hessian = bm_tuner_square(p->band->tuner, p->band->tuner->hessian, p->block->first, p->block->size);
    const bool integers = bm_scheme_is_integer(scheme);
    const float lowest = -ladder.zero_point, highest = lowest + (float)((1 << scheme.bits) - 1);
    const float half_gap = fabsf(ladder.step) * (integers ? 0.5f : 0.25f);
    for (int64_t i = p->block->size - 1; i >= 0; i--) {
        const float *line = bm_view_at(hessian, i, 0);
        if (!(fabsf(p->pull[i]) > half_gap * line[i]))
            continue;
        float wanted = p->levels[i] + p->pull[i] / (line[i] * ladder.step);
        float level = integers ? bm_rint(bm_clamp(wanted, lowest, highest)) : bm_from_e2m1(bm_to_e2m1(wanted));
        if (level != p->levels[i]) {
            push(p->pull, (level - p->levels[i]) * ladder.step, line, p->block->size);
            p->levels[i] = level;
        }
    }
}

static void descend_block(const bm_band *band, const bm_block *block) {
    const bm_tuner *tuner = band->tuner;
    const int64_t size = block->size, cols = tuner->cols;
    const bm_view square = bm_tuner_square(tuner, tuner->hessian, block->first, size);
    const bm_view pulls = bm_view_of(band->block[0], band->tile.rows, size);
    const bm_view pushes = bm_view_of(band->block[1], band->tile.rows, size);
    const bm_view levels = bm_view_cols(bm_band_view(band, band->levels), block->first, size);
    const bm_view lines = bm_view_rows(bm_view_of(tuner->hessian, cols, cols), block->first, size);
    bm_multiply(NULL, 1, bm_band_view(band, band->errors), bm_view_transpose(lines), 0, pulls);
    bm_multiply(NULL, 1, levels, square, 0, pushes);
    float bias_push[BM_SWEEP_COLUMNS] = {0};
    for (int64_t i = 0; i < size; i++)
        push(bias_push, -1, bm_view_at(square, i, 0), size);
    for (int64_t row = 0; row < band->tile.rows; row++) {
        const piece p = {
            band,     block, row, bm_view_at(levels, row, 0), bm_view_at(pulls, row, 0), bm_view_at(pushes, row, 0),
            bias_push};
        if (size == block->group_size)
            refit(&p);
        move_levels(&p);
        bm_band_update_errors(band, row, block);
    }
}

void bm_band_descend(const bm_band *band) {
    for (int64_t b = band->tuner->block_count - 1; b >= 0; b--)
        descend_block(band, &band->tuner->blocks[b]);
}
