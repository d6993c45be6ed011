#include "tune/job.h"

#include "base/sizes.h"
#include "measure/calibrate.h"
#include "rounding/search.h"
#include "tune/covariance.h"
#include "tune/curvature.h"
#include "tune/head_shift.h"
#include "tune/untuned.h"

enum {
    FILLER_ROWS = 256, /* rows that every expert sees, so that one with no tokens still shows the sizes of its inputs */
    HEAD_TOKENS = 8192, /* the fewest for a tied head, if the text has them */
    BAND_MULTIPLE = 128 /* at which the rows of a matrix can be put in parts */
};

const bm_grid *bm_tuning_grid(const bm_tuning_job *job, const bm_operand *matrix) {
    const bm_grid *grid = bm_tuned_tiles_grid(job->tuned_tiles, matrix->weight, matrix->expert);
    bool in_bands = matrix->first_row || matrix->rows < matrix->weight->module.rows;
    bool is_end = matrix->weight == job->network->embedding->weight || matrix->weight == job->network->head[0]->weight;
    bool aligned = !in_bands || is_end || matrix->rows % BAND_MULTIPLE == 0;
    return grid && bm_search_covers(grid) && aligned ? grid : NULL;
}

bm_pass bm_tuning_pass(const bm_tuning_job *job) {
    return (bm_pass){.ids = job->text->ids,
                     job->text->windows,
                     job->text->length,
                     .streams = 2,
                     .one_routing = true,
                     .in_waves = true,
                     .filler_rows = FILLER_ROWS};
}

static bm_gradient_job gradient_job(const bm_tuning_job *job, const char *path) {
    return (bm_gradient_job){job->network, job->machine, job->text, job->effort, job->gradient_products, .path = path};
}

bool bm_tuning_gradients(const bm_tuning_job *job, bm_gradients *gradients, bm_error *err) {
    bm_gradient_job backward = gradient_job(job, job->output ? bm_output_gradients_path(job->output) : "");
    backward.team = job->machine->team;
    backward.origin = job->output ? bm_output_origin(job->output) : (bm_digest){0};
    backward.output = job->output;
    backward.beside = bm_tuned_tiles_plan(job->tuned_tiles)->file_bytes;
    return bm_take_gradients(&backward, gradients, err);
}

int64_t bm_tied_head_length(const bm_batch *text) {
    return bm_min(text->length, bm_max(text->length / 4, bm_ceil_div(HEAD_TOKENS, text->windows)));
}

static bool embed_slice(const bm_operand *slice, const float *values, const int32_t *ids, const bm_tape *states,
                        bm_error *err) {
    for (int64_t token = 0; token < states->rows; token++) {
        const int64_t row = ids[token] - slice->first_row;
        if (row >= 0 && row < slice->rows && !bm_tape_write(states, token, 1, values + row * slice->cols, err))
            return false;
    }
    return true;
}

bool bm_embed_anew(const bm_pass *pass, int stream, bm_slice_filler *fill, void *context, bm_error *err) {
    const bm_network *network = pass->loader->network;
    bool ok = true;
    for (int64_t i = 0; ok && i < network->head_slices; i++) {
        bm_operand slice = *network->embedding;
        slice.first_row = network->head[i]->first_row;
        slice.rows = network->head[i]->rows;
        slice.matrix = bm_matrix_rows(slice.matrix, slice.first_row, slice.rows, 1);
        float *values = bm_take(pass->loader->space, bm_operand_floats(&slice), err);
        ok = values && fill(context, &slice, values, err) &&
             embed_slice(&slice, values, pass->ids, &pass->state[stream], err);
        bm_give(pass->loader->space, values);
    }
    return ok;
}

/* ---- The cost ---- */

typedef struct {
    const bm_tuning_job *job;
    bm_tuning_cost *cost;
    int64_t tokens;
    int64_t rounding; /* the most bytes that one matrix takes beside the pass's */
} costing;

static int64_t bytes_of(int64_t floats) {
    return floats * (int64_t)sizeof(float);
}

/* Gives the bytes that rounding the matrix's rows against each other takes outside the workspace. An expert's are
 * rounded while the coupling of its layer's down projections is held. */
static int64_t add_gradient_cost(costing *c, const bm_step *step, const bm_operand *matrix, const bm_grid *grid) {
    const bm_effort *effort = c->job->effort;
    const bm_row_cuts cuts = bm_curvature_cuts(effort, step, matrix);
    const bool shared = bm_curvature_is_shared(step, matrix);
    const bm_operand *down = step->experts && !shared ? bm_expert_down(step, 0)->matrix : NULL;
    return bm_coupling_bytes(matrix->rows, cuts.block) + bytes_of(cuts.block * cuts.block) +
           (down ? bm_coupling_bytes(down->rows, bm_curvature_cuts(effort, step, down).block) : 0) +
           bm_two_sided_bytes(grid, matrix->rows, matrix->cols, cuts.block, cuts.turns);
}

static void add_needs(costing *c, const bm_operand *matrix, int64_t reserve, int64_t outside) {
    bm_thread_needs *expert = &c->cost->expert;
    c->rounding = bm_max(c->rounding, reserve);
    c->cost->outside = bm_max(c->cost->outside, outside);
    if (matrix->expert >= 0)
        *expert = (bm_thread_needs){bm_max(expert->reserve, reserve), .outside = bm_max(expert->outside, outside)};
}

/* `step` is NULL for the embedding and the head. */
static void add_cost(costing *c, const bm_step *step, const bm_operand *matrix) {
    const bm_tuning_job *job = c->job;
    const bm_grid *grid = bm_tuned_tiles_grid(job->tuned_tiles, matrix->weight, matrix->expert);
    const int64_t tile = grid ? bm_tile_bytes(grid, matrix->rows, matrix->cols) : 0;
    if (!grid || !bm_tuning_grid(job, matrix)) {
        add_needs(c, matrix, job->effort->whole_damage ? tile : 0, 0);
        return;
    }
    int64_t squares = (matrix->expert < 0 ? 2 : 4) * matrix->cols * matrix->cols;
    int64_t work = bm_covariance_work_floats(c->tokens, matrix->rows, matrix->cols);
    const bm_device device = bm_machine_device(job->machine);
    int64_t outside = bm_tuner_bytes(&device, grid->scheme, job->products != BM_F32, matrix->rows, matrix->cols,
                                     bm_pool_size(job->machine->pool));
    if (step && job->effort->gradients) {
        outside += add_gradient_cost(c, step, matrix, grid);
    }
    work += 5 * c->tokens; /* emphases and weights */
    add_needs(c, matrix, bytes_of(squares + bm_operand_floats(matrix) + work) + tile + outside, outside);
}

static void add_matrices(costing *c) {
    const bm_network *network = c->job->network;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            for (int i = 0; i < bm_step_projections(step); i++)
                add_cost(c, step, step->linears[i].matrix);
    bm_operand embedding = *network->head[0];
    embedding.weight = network->embedding->weight;
    add_cost(c, NULL, &embedding);
    if (!bm_has_tied_head(network))
        add_cost(c, NULL, network->head[0]);
}

/* It has a workspace of its own, before the rounding's. */
static bool add_backward_pass(const bm_tuning_job *job, bm_tuning_cost *cost, bm_error *err) {
    const bm_gradient_job backward = gradient_job(job, "");
    bm_gradient_cost own;
    bool ok = bm_gradient_cost_of(&backward, &own, err);
    cost->file_bytes = own.file_bytes;
    cost->kept_bytes = own.kept_bytes;
    cost->reserve =
        bm_max(cost->reserve + job->network->operand_count * (int64_t)sizeof(bm_curvature_place), own.reserve);
    return ok;
}

bool bm_tuning_cost_of(const bm_tuning_job *job, bm_tuning_cost *cost, bm_error *err) {
    const bm_network *network = job->network;
    bm_simulation simulation = {0};
    bm_pass pass = bm_tuning_pass(job);
    costing c = {job, cost, .tokens = pass.sequences * pass.length};
    *cost = (bm_tuning_cost){0};
    bool ok = !job->effort->whole_damage || bm_simulate_output(&simulation, job->tuned_tiles, NULL, err);
    pass.simulation = &simulation;
    add_matrices(&c);
    cost->reserve =
        bm_pass_bytes(network, job->machine, &pass) + bm_max(c.rounding, bm_gatherer_bytes(network, c.tokens));
    cost->reserve += bm_job_shifts(job) ? bytes_of(network->hidden * network->hidden) : 0;
    if (job->teacher) {
        const bm_pass whole = {.sequences = pass.sequences, .length = pass.length};
        cost->reserve = bm_max(cost->reserve, bm_pass_bytes(job->teacher, job->machine, &whole)) +
                        bm_loader_bytes(job->teacher, job->machine);
    }
    bm_simulation_close(&simulation);
    const int64_t products = bm_products_bytes(job->machine, job->products);
    cost->reserve += products;
    cost->outside += products;
    return ok && (!job->effort->gradients || add_backward_pass(job, cost, err));
}
