#include "base/sizes.h"
#include "engine/head.h"
#include "engine/sharing.h"

#include <float.h>
#include <stdlib.h>

static const struct {
    bool (*run)(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err);
    int64_t (*floats)(const bm_pass *pass, const bm_step *step, int threads);
} KINDS[] = {
    [BM_STEP_COMPUTE] = {bm_run_compute, bm_compute_floats},
    [BM_STEP_LINEAR] = {bm_run_linear, bm_linear_floats},
    [BM_STEP_EXPERTS] = {bm_run_experts, bm_experts_floats},
    [BM_STEP_LOOK_UP] = {bm_run_look_up, bm_look_up_floats},
};

static int64_t simulation_floats(const bm_pass *pass, int32_t layer, const bm_step *step, int threads) {
    int64_t tokens = pass->sequences * pass->length;
    int64_t floats =
        bm_coarsen_floats(bm_simulated_cache(pass->simulation, layer, step), tokens, step->out.width, threads);
    for (int i = 0; i < bm_step_projections(step); i++) {
        const bm_operand *matrix = step->linears[i].matrix;
        floats = bm_max(
            floats, bm_coarsen_floats(bm_simulated_inputs(pass->simulation, matrix), tokens, matrix->cols, threads));
    }
    return floats;
}

int64_t bm_pass_bytes(const bm_network *network, const bm_machine *machine, const bm_pass *pass) {
    int threads = bm_pool_size(machine->pool);
    int64_t tokens = pass->sequences * pass->length;
    int64_t floats =
        bm_coarsen_floats(bm_simulated_inputs(pass->simulation, network->head[0]), tokens, network->hidden, threads);
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (size_t i = 0; i < stage->steps.count; i++) {
            const bm_step *step = &stage->steps.items[i];
            floats = bm_max(floats, KINDS[step->kind].floats(pass, step, threads) +
                                        simulation_floats(pass, stage->layer, step, threads));
        }
    int64_t head = bm_head_bytes(network, machine, tokens, 1);
    return bm_max(floats * (int64_t)sizeof(float), head) + bm_loader_bytes(network, machine);
}

bool bm_pass_check_length(const bm_network *network, int64_t length, bm_error *err) {
    if (length > network->longest)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: bitmill runs this model on at most %lld tokens at a time, not %lld; ask for fewer",
                       network->source->store->path, (long long)network->longest, (long long)length);
    return true;
}

/* ---- The embedding ---- */

typedef struct {
    const bm_pass *pass;
    const int32_t *ids;
    bm_view out;
} embedding;

static bool embed_token(void *context, int64_t index, int worker, bm_error *err) {
    const embedding *work = context;
    const bm_loader *loader = work->pass->loader;
    return bm_read_values(loader->readers[worker], &loader->network->embedding->matrix, work->ids[index], 1,
                          bm_view_at(work->out, index, 0), NULL, err);
}

static bool embed_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const bm_pass *pass = context;
    embedding work = {pass, pass->ids + first, views[0]};
    return bm_pool_run(pass->loader->space->machine->pool, views[0].rows, embed_token, &work, err);
}

bool bm_pass_begin(bm_pass *pass, bm_error *err) {
    pass->streams = pass->streams ? pass->streams : 1;
    bm_tape *first = &pass->state[0];
    bool ok =
        bm_tape_open(first, pass->loader->space, pass->sequences * pass->length, pass->loader->network->hidden, err) &&
        bm_sweep_run(&(bm_sweep){{first}, .writes = 1}, embed_stretch, pass, err);
    for (int s = 1; ok && s < pass->streams; s++)
        ok = bm_tape_copy(&pass->state[s], first, err);
    return ok;
}

/* ---- The simulation ---- */

/* Ranks that have some of the tokens each must agree on the peak. Floats above 0 are in the order of their bits. */
static bool coarsen(const bm_pass *pass, bm_coarsening how, const bm_tape *in, const bm_tape *out, bm_error *err) {
    if (how.own_peak && pass->share) {
        int32_t bits = 0;
        how.own_peak = false;
        how.peak = FLT_MIN;
        if (!bm_tape_peak(in, &how.peak, err))
            return false;
        memcpy(&bits, &how.peak, sizeof bits);
        int64_t highest = bits;
        if (!bm_team_highest(in->space->machine->team, &highest, err))
            return false;
        memcpy(&how.peak, &(int32_t){(int32_t)highest}, sizeof how.peak);
    }
    return bm_coarsen(&how, in, out, err);
}

bool bm_pass_coarsen(const bm_pass *pass, const bm_coarsening *how, const bm_tape *tapes, bm_error *err) {
    const bm_tape *last = &tapes[pass->streams - 1];
    return !how || coarsen(pass, *how, last, last, err);
}

static bool run_as_it_is(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err) {
    return (pass->share && step->experts ? bm_share_experts : KINDS[step->kind].run)(pass, step, tapes, err);
}

/* Other steps may want `x` as it is, so a matrix gets a quantized copy. All of a layer's experts read the same one. */
static bool run_step(bm_pass *pass, const bm_step *step, bm_step_tapes tapes, bm_error *err) {
    const bm_coarsening *how = step->linears ? bm_simulated_inputs(pass->simulation, step->linears->matrix) : NULL;
    if (!how)
        return run_as_it_is(pass, step, &tapes, err);
    bm_tape *owned = tapes.in[BM_IN_X], x[BM_MAX_STREAMS], *copy = &x[pass->streams - 1];
    const bm_tape *exact = &owned[pass->streams - 1];
    const size_t lent = (size_t)(pass->streams - 1) * sizeof *x;
    memcpy(x, owned, lent);
    tapes.in[BM_IN_X] = x;
    bool ok = bm_tape_open(copy, exact->space, exact->rows, exact->width, err) &&
              coarsen(pass, *how, exact, copy, err) && run_as_it_is(pass, step, &tapes, err);
    bm_tape_close(copy);
    memcpy(owned, x, lent); /* the step may have sent them to an accelerator */
    return ok;
}

/* ---- Stages ---- */

static void close_all(bm_tape *tapes, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        bm_tape_close(&tapes[i]);
}

bool bm_run_steps(bm_pass *pass, const bm_stage *stage, size_t count, bm_tape *values, bm_error *err) {
    int32_t last_x = 0;
    for (size_t at = 0; at < count; at++) {
        const bm_step *step = &stage->steps.items[at];
        bm_step_tapes tapes = {.out = values + step->out.id * pass->streams};
        for (int i = 0; i < BM_STEP_INPUTS; i++)
            tapes.in[i] = values + step->in[i].id * pass->streams;
        tapes.same_inputs = step->in[BM_IN_X].id == last_x;
        if (step->kind != BM_STEP_COMPUTE)
            last_x = step->kind == BM_STEP_LINEAR ? step->in[BM_IN_X].id : 0;
        if (!run_step(pass, step, tapes, err) ||
            !bm_pass_coarsen(pass, bm_simulated_cache(pass->simulation, stage->layer, step), tapes.out, err))
            return false;
        for (unsigned i = 0; i < BM_STEP_INPUTS; i++)
            if (step->last_reader >> i & 1 && !pass->retains)
                close_all(tapes.in[i], pass->streams);
        if (pass->hook.output && !pass->hook.output(pass->hook.context, stage->layer, step, tapes.out, err))
            return false;
    }
    return true;
}

bool bm_pass_run_stage(bm_pass *pass, bm_error *err) {
    if (pass->team)
        return bm_share_stage(pass, err);
    const bm_stage *stage = &pass->loader->network->stages[pass->stage++];
    int64_t last = BM_STAGE_INPUT + (int64_t)stage->steps.count, count = (last + 1) * pass->streams;
    bm_tape *values = bm_allocate_zeroed(count, sizeof *values, err);
    if (!values)
        return false;
    for (int s = 0; s < pass->streams; s++)
        values[BM_STAGE_INPUT * pass->streams + s] = bm_tape_move(&pass->state[s]);
    bool ok = bm_run_steps(pass, stage, stage->steps.count, values, err);
    for (int s = 0; s < pass->streams; s++)
        pass->state[s] = bm_tape_move(&values[last * pass->streams + s]);
    close_all(values, count);
    free(values);
    return ok &&
           (!bm_pass_done(pass) || bm_pass_coarsen_inputs(pass, pass->loader->network->head[0], pass->state, err));
}

bool bm_pass_run(bm_pass *pass, bm_error *err) {
    bool ok = bm_pass_begin(pass, err);
    while (ok && !bm_pass_done(pass)) {
        bool counts = !pass->cache && pass->loader->network->stages[pass->stage].layer >= 0;
        ok = bm_pass_run_stage(pass, err) && bm_progress_add(pass->loader->space->machine->observer, counts, err);
    }
    return ok;
}

void bm_pass_end(bm_pass *pass) {
    close_all(pass->state, BM_MAX_STREAMS);
    pass->stage = 0;
    pass->cache_used = 0;
}
