/* With w and q a token's row of the head before and after rounding, each times the norm's gain, S is the ridge
 * regression of w - q on q over the text's tokens: Σ (w - q) qᵀ (Σ q qᵀ + λ)⁻¹. */
#include "tune/head_shift.h"

#include "engine/ops/ops.h"
#include "rounding/gptq.h"
#include "tune/covariance.h"

#define RIDGE 0.3F /* λ, in medians of the diagonal. It stands for the tokens that the text lacks */

static const bm_step *last_norm(const bm_network *network) {
    const bm_stage *last = &network->stages[network->stage_count - 1];
    const bm_step *step = last->steps.items;
    if (!last->steps.count || step->op != &BM_OP_NORM || !step->constants[0])
        return NULL;
    for (size_t i = 1; i < last->steps.count; i++)
        if (step[i].op != &BM_OP_SCALE)
            return NULL;
    const bm_norm *norm = step->settings;
    return !norm->centred && norm->width == network->hidden && step->out.width == network->hidden ? step : NULL;
}

/* With routed experts, the shift does more harm than good. */
static bool is_dense_and_ends_in_a_sum(const bm_stage *stage) {
    const bm_step *last = NULL;
    for (size_t i = 0; i < stage->steps.count; i++) {
        last = &stage->steps.items[i];
        if (last->experts)
            return false;
    }
    return last && last->linears && last->in[BM_IN_ONTO].id;
}

/* A tied source may store its head as well. If the output keeps that, it has errors of its own. */
static bool keeps_stored_head(const bm_plan *plan) {
    return plan->source->head && !bm_plan_choice(plan, plan->source->head)->dropped;
}

bool bm_job_shifts(const bm_tuning_job *job) {
    const bm_network *network = job->network;
    return job->effort->whole_damage && bm_has_tied_head(network) && bm_tuning_grid(job, network->embedding) &&
           !keeps_stored_head(bm_tuned_tiles_plan(job->tuned_tiles)) && last_norm(network) &&
           network->stage_count > 2 && is_dense_and_ends_in_a_sum(&network->stages[network->stage_count - 2]);
}

bool bm_step_closes_stage(const bm_stage *stage, const bm_step *step) {
    const bm_step *at = stage->steps.items + stage->steps.count - 1;
    while (at != step && at->linears && at->in[BM_IN_ONTO].id > BM_STAGE_INPUT)
        at = &stage->steps.items[at->in[BM_IN_ONTO].id - BM_STAGE_INPUT - 1];
    return at == step;
}

static bool recall_slice(void *tiles, const bm_operand *slice, float *values, bm_error *err) {
    return bm_tuned_tiles_recall(tiles, slice->weight, -1, slice->first_row, slice->rows, values, err);
}

/* Σ q qᵀ and Σ (w - q) qᵀ, as yet without the gain. */
static bool sum_rows(const bm_tuning_job *job, bm_loader *loader, bm_view square, bm_view cross, bm_error *err) {
    const bm_device *device = &loader->space->device;
    const int64_t bytes = square.rows * square.cols * (int64_t)sizeof(float);
    bm_pass pass = {loader, job->text->ids, job->text->windows, job->text->length, .streams = 2};
    bm_covariance sums = {0};
    bool ok = bm_pass_begin(&pass, err) && bm_embed_anew(&pass, 1, recall_slice, job->tuned_tiles, err) &&
              bm_covariance_of_inputs(&sums, pass.state, pass.state->rows, NULL, err) &&
              bm_device_download(device, square.data, sums.hessian, bytes, err) &&
              bm_device_download(device, cross.data, sums.cross, bytes, err);
    bm_covariance_free(&sums, loader->space);
    bm_pass_end(&pass);
    return ok;
}

/* `gains` are spoiled. Rows that are not finite leave no shift, and are reported where they are multiplied. */
static bool regress(const bm_tuning_job *job, float *gains, bm_view square, bm_view shift, bm_error *err) {
    const bm_device cpu = bm_cpu_device(job->machine->pool, job->machine->kernels);
    const int64_t side = square.rows;
    for (int64_t i = 0; i < side; i++)
        for (int64_t j = 0; j < side; j++) {
            *bm_view_at(square, i, j) *= gains[i] * gains[j];
            *bm_view_at(shift, i, j) *= gains[i] * gains[j];
        }
    for (int64_t i = 0; i < side; i++)
        gains[i] = *bm_view_at(square, i, i);
    const float ridge =
        RIDGE * bm_doubt(side, job->text->windows * job->text->length) * bm_positive_median(gains, side);
    for (int64_t i = 0; i < side; i++)
        *bm_view_at(square, i, i) += ridge;
    bool positive = false;
    if (!bm_device_cholesky(&cpu, square, &positive, err))
        return false;
    return positive ? bm_device_solve(&cpu, square, bm_view_transpose(shift), err) &&
                          bm_device_solve(&cpu, bm_view_transpose(square), bm_view_transpose(shift), err)
                    : bm_device_fill(&cpu, shift, 0, err);
}

bool bm_find_head_shift(const bm_tuning_job *job, bm_loader *loader, float *shift, bm_error *err) {
    const bm_step *step = last_norm(job->network);
    const bm_norm *norm = step->settings;
    const int64_t side = norm->width;
    float *gains = bm_take(loader->space, (1 + side) * side, err);
    if (!gains)
        return false;
    const bm_view square = bm_view_of(gains + side, side, side), cross = bm_view_of(shift, side, side);
    bool ok = sum_rows(job, loader, square, cross, err) && bm_load_into(loader, step->constants[0], gains, err);
    for (int64_t i = 0; ok && norm->from_one && i < side; i++)
        gains[i] += 1;
    ok = ok && regress(job, gains, square, cross, err);
    bm_give(loader->space, gains);
    return ok;
}
