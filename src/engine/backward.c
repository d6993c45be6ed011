#include "engine/backward.h"

#include "base/sizes.h"
#include "engine/head_gradient.h"
#include "engine/sharing.h"

#include <stdlib.h>

static const struct {
    bm_step_backward *run;
    int64_t (*floats)(const bm_pass *pass, const bm_step *step, int threads);
} KINDS[] = {
    [BM_STEP_COMPUTE] = {bm_compute_backward, bm_compute_backward_floats},
    [BM_STEP_LINEAR] = {bm_linear_backward, bm_linear_floats},
    [BM_STEP_EXPERTS] = {bm_experts_backward, bm_experts_backward_floats},
    [BM_STEP_LOOK_UP] = {NULL, bm_look_up_floats},
};

int64_t bm_backward_bytes(const bm_network *network, const bm_machine *machine, const bm_pass *pass) {
    const int64_t tokens = pass->sequences * pass->length;
    int64_t floats = bm_head_gradient_floats(network, tokens);
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++) {
            floats = bm_max(floats, KINDS[step->kind].floats(pass, step, bm_pool_size(machine->pool)));
            floats = bm_max(floats, bm_sweep_floats(tokens, 2 * step->in[BM_IN_ONTO].width, 0));
        }
    return bm_max(floats * (int64_t)sizeof(float) + bm_loader_bytes(network, machine),
                  bm_pass_bytes(network, machine, pass));
}

/* ---- Forward ---- */

/* What the widest stage's activations take when all are retained, and half as much for their gradients. */
static int64_t stage_bytes(const bm_network *network, int64_t tokens) {
    int64_t most = 0;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++) {
        int64_t bytes = 0;
        for (size_t i = 0; i < stage->steps.count; i++)
            bytes += bm_claim_bytes(tokens * stage->steps.items[i].out.width);
        most = bm_max(most, bytes + bytes / 2);
    }
    return most;
}

int64_t bm_stage_input_width(const bm_network *network, int32_t stage) {
    while (stage && !network->stages[stage - 1].steps.count)
        stage--;
    const bm_stage *before = stage ? &network->stages[stage - 1] : NULL;
    return before ? before->steps.items[before->steps.count - 1].out.width : network->hidden;
}

/* A kept input is read once, so it takes no memory that a stage's own activations could use. */
static bool keep_input(bm_backward *backward, bm_error *err) {
    const bm_tape *input = backward->pass.state;
    if (backward->keeper.put)
        return backward->keeper.put(backward->keeper.context, backward->stage, input, err);
    bm_tape *kept = &backward->inputs[backward->stage];
    bool roomy = input->space->spare >=
                 stage_bytes(backward->pass.loader->network, input->rows) + bm_claim_bytes(input->rows * input->width);
    return (roomy ? bm_tape_open : bm_tape_open_on_disk)(kept, input->space, input->rows, input->width, err) &&
           bm_tape_assign(kept, input, err);
}

/* Filler rows would only cost time on the way forward. */
static bool run_forward(bm_pass *pass, const bm_stage *stage, size_t steps, bm_tape *values, bm_error *err) {
    bm_pass retaining = *pass;
    retaining.filler_rows = 0;
    retaining.retains = true;
    return bm_run_steps(&retaining, stage, steps, values, err);
}

bool bm_backward_begin(bm_backward *backward, int32_t stages, bm_error *err) {
    bm_pass *pass = &backward->pass;
    const bm_network *network = pass->loader->network;
    const int64_t filler_rows = pass->filler_rows;
    pass->filler_rows = 0;
    bool ok = (backward->inputs = bm_allocate_zeroed(network->stage_count, sizeof(bm_tape), err)) &&
              (pass->state->space || bm_pass_begin(pass, err));
    for (backward->stage = pass->stage; ok && backward->stage < stages; backward->stage++)
        ok = keep_input(backward, err) && bm_pass_run_stage(pass, err) &&
             bm_progress_add(pass->loader->space->machine->observer, network->stages[backward->stage].layer >= 0, err);
    pass->filler_rows = filler_rows;
    return ok;
}

/* ---- Backward ---- */

bool bm_run_step_backward(bm_pass *pass, const bm_step *step, bm_tape *values, bm_tape *gradients, bm_error *err) {
    if (step->op ? !step->op->backward : !KINDS[step->kind].run) /* choices that are carried on, or no input */
        return true;
    bm_step_tapes tapes = {.out = values + step->out.id}, of = {.out = gradients + step->out.id};
    for (int i = 0; i < BM_STEP_INPUTS; i++) {
        tapes.in[i] = values + step->in[i].id;
        of.in[i] = gradients + step->in[i].id;
    }
    const bm_hook *hook = &pass->hook;
    if ((step->op && hook->operation_gradient &&
         !hook->operation_gradient(hook->context, step, tapes.out, of.out, err)) ||
        !(pass->share && step->experts ? bm_share_experts_backward : KINDS[step->kind].run)(pass, step, &tapes, &of,
                                                                                            err))
        return false;
    if (step->op || !step->in[BM_IN_ONTO].id)
        return true;
    if (of.in[BM_IN_ONTO]->space)
        return bm_tape_add(of.in[BM_IN_ONTO], of.out, err);
    *of.in[BM_IN_ONTO] = bm_tape_move(of.out);
    return true;
}

static bool take_input(bm_backward *backward, bm_tape *input, bm_error *err) {
    const bm_pass *pass = &backward->pass;
    *input = bm_tape_move(&backward->inputs[backward->stage]);
    return !backward->keeper.get || (bm_tape_open(input, pass->loader->space, pass->sequences * pass->length,
                                                  bm_stage_input_width(pass->loader->network, backward->stage), err) &&
                                     backward->keeper.get(backward->keeper.context, backward->stage, input, err));
}

/* What only leads to a discrete choice never gets a gradient, and is passed over. A last product is not run again,
 * since nothing reads it. */
bool bm_stage_backward(bm_pass *pass, int32_t number, bm_tape *input, bm_tape *gradient, bm_error *err) {
    const bm_stage *stage = &pass->loader->network->stages[number];
    const size_t steps = stage->steps.count, count = BM_STAGE_INPUT + steps + 1;
    bm_tape *values = bm_allocate_zeroed(2 * (int64_t)count, sizeof *values, err);
    if (!values)
        return false;
    bm_tape *gradients = values + count;
    pass->loader->backward = true;
    gradients[count - 1] = bm_tape_move(gradient);
    values[BM_STAGE_INPUT] = bm_tape_move(input);
    bool ok = run_forward(pass, stage, steps - (steps && !stage->steps.items[steps - 1].op), values, err);
    for (size_t at = steps; ok && at-- > 0;) {
        const bm_step *step = &stage->steps.items[at];
        ok = !gradients[step->out.id].space || bm_run_step_backward(pass, step, values, gradients, err);
        bm_tape_close(&values[step->out.id]);
        bm_tape_close(&gradients[step->out.id]);
    }
    *gradient = bm_tape_move(&gradients[BM_STAGE_INPUT]);
    for (size_t i = 0; i < 2 * count; i++)
        bm_tape_close(&values[i]);
    free(values);
    pass->loader->backward = false;
    return ok;
}

bool bm_backward_run_stage(bm_backward *backward, bm_error *err) {
    bm_pass *pass = &backward->pass;
    bm_tape input = {0};
    bm_tape_close(pass->state);
    backward->stage--;
    bool ok = take_input(backward, &input, err) && (pass->team ? bm_share_stage_backward : bm_stage_backward)(
                                                       pass, backward->stage, &input, &backward->gradient, err);
    bm_tape_close(&input);
    return ok;
}

void bm_backward_end(bm_backward *backward) {
    for (int32_t i = 0; backward->inputs && i < backward->pass.loader->network->stage_count; i++)
        bm_tape_close(&backward->inputs[i]);
    free(backward->inputs);
    backward->inputs = NULL;
    bm_tape_close(&backward->gradient);
    bm_pass_end(&backward->pass);
}
