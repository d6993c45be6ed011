#include "tune/smoothing.h"

#include "base/sizes.h"
#include "engine/ops/ops.h"
#include "rounding/gptq.h"

#include <math.h>
#include <stdlib.h>

enum { LEAST_POWER = -3, MOST_POWER = 6, BAND = 128 };

/* ---- What can be smoothed ---- */

static bool has_int8_inputs(bm_scheme scheme) {
    return bm_scheme_is_integer(scheme) && scheme.bits == 8 && scheme.activations == BM_ACTIVATIONS_DYNAMIC;
}

bool bm_job_smooths(const bm_tuning_job *job) {
    const bm_plan *plan = bm_tuned_tiles_plan(job->tuned_tiles);
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (job->effort->whole_damage && item->action == BM_ROUND && has_int8_inputs(item->encoding.grid.scheme))
            return true;
    return false;
}

/* The grid of a step that is one product, with such inputs and a whole matrix that is tuned; otherwise NULL. */
static const bm_grid *int8_grid(const bm_tuning_job *job, const bm_step *step) {
    const bm_operand *matrix = step->kind == BM_STEP_LINEAR ? step->linears->matrix : NULL;
    const bm_grid *grid = matrix && matrix->rows == matrix->weight->module.rows ? bm_tuning_grid(job, matrix) : NULL;
    return grid && has_int8_inputs(grid->scheme) && !grid->scheme.decoded ? grid : NULL;
}

static const bm_step *end_of(const bm_stage *stage) {
    return stage->steps.items + stage->steps.count;
}

/* How many inputs of the stage's steps are the value; and in `products`, how many of those a factor can go into. */
static int count_readers(const bm_tuning_job *job, const bm_stage *stage, bm_value value, int *products) {
    int readers = 0;
    *products = 0;
    for (const bm_step *step = stage->steps.items; step < end_of(stage); step++)
        for (int i = 0; i < BM_STEP_INPUTS; i++) {
            readers += step->in[i].id == value.id;
            *products += step->in[i].id == value.id && i == BM_IN_X && int8_grid(job, step);
        }
    return readers;
}

static bool is_used_once(const bm_network *network, const bm_weight *weight) {
    int uses = 0;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < end_of(stage); step++) {
            uses += step->linears && step->linears->matrix->weight == weight;
            for (int i = 0; i < BM_STEP_CONSTANTS; i++)
                uses += step->constants[i] && step->constants[i]->weight == weight;
        }
    return uses == 1;
}

/* A gain that is stored less one would lose its bits. */
static const bm_operand *norm_to_divide(const bm_tuning_job *job, const bm_step *step) {
    const bm_norm *norm = step->settings;
    const bm_operand *weight = step->constants[0];
    return weight && !step->constants[1] && !norm->from_one && bm_operand_floats(weight) == step->out.width &&
                   bm_tuned_tiles_has_vector(job->tuned_tiles, weight->weight, step->out.width)
               ? weight
               : NULL;
}

/* The activation must be in proportion to its rows, whose scales are divided. F16 has too little range for that. */
static const bm_operand *up_to_divide(const bm_tuning_job *job, const bm_stage *stage, const bm_step *step) {
    const bm_glu *glu = step->settings;
    const bm_step *up =
        step->in[1].id > BM_STAGE_INPUT ? &stage->steps.items[step->in[1].id - BM_STAGE_INPUT - 1] : NULL;
    const bm_grid *grid = up ? int8_grid(job, up) : NULL;
    int products = 0;
    return grid && grid->scale_type != BM_F16 && !glu->squared && glu->shift == 0 && isinf(glu->limit) &&
                   !up->linears->bias && !up->in[BM_IN_ONTO].id && count_readers(job, stage, up->out, &products) == 1
               ? up->linears->matrix
               : NULL;
}

/* What makes the step's output and can take its factors, if only such products read it; otherwise NULL. */
static const bm_operand *maker_of(const bm_tuning_job *job, const bm_stage *stage, const bm_step *step) {
    int products = 0;
    if ((step->op != &BM_OP_NORM && step->op != &BM_OP_GLU) || step->cached ||
        count_readers(job, stage, step->out, &products) != products || !products)
        return NULL;
    const bm_operand *maker = step->op == &BM_OP_NORM ? norm_to_divide(job, step) : up_to_divide(job, stage, step);
    return maker && is_used_once(job->network, maker->weight) ? maker : NULL;
}

bool bm_step_is_smoothed(const bm_tuning_job *job, const bm_stage *stage, const bm_step *step) {
    return job->effort->whole_damage && maker_of(job, stage, step);
}

/* ---- The factors ---- */

static bool raise_peaks(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    float *peaks = context;
    for (int64_t row = 0; row < views[0].rows; row++)
        for (int64_t col = 0; col < views[0].cols; col++) {
            const float size = fabsf(views[0].data[row * views[0].cols + col]);
            peaks[col] = size > peaks[col] ? size : peaks[col];
        }
    return true;
}

/* The root of a channel's peak over that of its columns, which shares the range out evenly. `factors` is zeroed, and
 * has room for twice the width. */
static bool find_factors(const bm_smoother *s, const bm_step *step, const bm_tape *out, float *factors, bm_error *err) {
    const int64_t width = out->width;
    float *peaks = factors + width;
    bool ok = bm_sweep_run(&(bm_sweep){.tapes = {out}}, raise_peaks, factors, err);
    for (const bm_step *reader = step + 1; ok && reader < end_of(s->stage); reader++) {
        const bm_operand *matrix = reader->in[BM_IN_X].id == step->out.id ? reader->linears->matrix : NULL;
        float *values = NULL;
        ok = !matrix || (bm_load(s->loader, matrix, &values, err) &&
                         raise_peaks(peaks, 0, (bm_view[]){bm_view_of(values, matrix->rows, width)}, err));
        bm_unload(s->loader, matrix, values);
    }
    for (int64_t i = 0; i < width; i++)
        peaks[i] = factors[i] = peaks[i] > 0 && isfinite(factors[i] / peaks[i]) ? sqrtf(factors[i] / peaks[i]) : 0;
    const float median = bm_positive_median(peaks, width);
    for (int64_t i = 0; i < width; i++)
        factors[i] =
            factors[i] > 0 ? exp2f(fminf(fmaxf(rintf(log2f(factors[i] / median)), LEAST_POWER), MOST_POWER)) : 1;
    return ok;
}

static bool divide_columns(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    const float *factors = context;
    for (int64_t row = 0; row < views[0].rows; row++)
        for (int64_t col = 0; col < views[0].cols; col++)
            views[0].data[row * views[0].cols + col] /= factors[col];
    return true;
}

/* ---- Into the output ---- */

static bool divide_norm(const bm_smoother *s, const bm_operand *weight, float *factors, bm_error *err) {
    const int64_t count = bm_operand_floats(weight);
    float *values = NULL;
    bool ok = bm_load(s->loader, weight, &values, err) &&
              divide_columns(factors, 0, (bm_view[]){bm_view_of(values, 1, count)}, err) &&
              bm_tuned_tiles_put_vector(s->job->tuned_tiles, weight->weight, values, count, err);
    bm_unload(s->loader, weight, values);
    return ok;
}

static bool divide_rows(const bm_smoother *s, const bm_operand *up, const float *factors, bm_error *err) {
    const bm_grid *grid = bm_tuning_grid(s->job, up);
    bm_buffer buffer = {0};
    float *memory = bm_take(s->loader->space,
                            bm_ceil_div(bm_tile_bytes(grid, bm_min(BAND, up->rows), up->cols), sizeof(float)), err);
    bool ok = memory != NULL;
    for (int64_t first = 0; ok && first < up->rows; first += BAND) {
        bm_tile tile = bm_tile_at(memory, grid, bm_min(BAND, up->rows - first), up->cols);
        ok = bm_tuned_tiles_get(s->job->tuned_tiles, up->weight, up->expert, first, &tile, &buffer, err);
        for (int64_t i = 0; ok && i < tile.rows * tile.groups; i++)
            tile.scales[i] /= factors[first + i / tile.groups];
        ok = ok && bm_tuned_tiles_put(s->job->tuned_tiles, up->weight, up->expert, first, &tile, err);
    }
    bm_give(s->loader->space, memory);
    free(buffer.data);
    return ok;
}

void bm_smoother_end(bm_smoother *smoother) {
    for (size_t id = 0; smoother->factors && id <= BM_STAGE_INPUT + smoother->stage->steps.count; id++)
        free(smoother->factors[id]);
    free(smoother->factors);
    smoother->factors = NULL;
    smoother->stage = NULL;
}

/* An up projection that is replayed was read back with its rows divided, so the second stream is smooth already. */
bool bm_smooth_output(bm_smoother *smoother, const bm_stage *stage, const bm_step *step, const bm_tape *out,
                      bool replaying, bm_error *err) {
    const bm_operand *maker = smoother->job->effort->whole_damage ? maker_of(smoother->job, stage, step) : NULL;
    if (!maker)
        return true;
    if (smoother->stage != stage) {
        bm_smoother_end(smoother);
        if (!(smoother->factors =
                  bm_allocate_zeroed(BM_STAGE_INPUT + (int64_t)stage->steps.count + 1, sizeof(float *), err)))
            return false;
        smoother->stage = stage;
    }
    const bool is_norm = step->op == &BM_OP_NORM;
    float *factors = smoother->factors[step->out.id] = bm_allocate_zeroed(2 * out->width, sizeof *factors, err);
    bool ok = factors && find_factors(smoother, step, &out[0], factors, err);
    for (int stream = 0; ok && stream < (replaying && !is_norm ? 1 : 2); stream++)
        ok = bm_sweep_run(&(bm_sweep){{&out[stream]}, .updates = 1}, divide_columns, factors, err);
    if (is_norm)
        bm_tuned_tiles_claim_vector(smoother->job->tuned_tiles, maker->weight);
    return ok && (replaying ||
                  (is_norm ? divide_norm(smoother, maker, factors, err) : divide_rows(smoother, maker, factors, err)));
}

void bm_smooth_matrix(const bm_smoother *smoother, const bm_stage *stage, const bm_product *product, float *values) {
    const float *factors = smoother->stage == stage ? smoother->factors[product->step->in[BM_IN_X].id] : NULL;
    for (int64_t row = 0; factors && row < product->matrix->rows; row++)
        for (int64_t col = 0; col < product->matrix->cols; col++)
            values[row * product->matrix->cols + col] *= factors[col];
}
