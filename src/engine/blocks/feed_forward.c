/* Gated feed-forward networks (Shazeer, 2020), alone or as a mixture of experts. */
#include "engine/blocks/blocks.h"

#include <math.h>

/* Ling's clamps, which follow the activation where the others precede it. */
static const char *const LATE_CLAMPS[] = {"expert_swiglu_limit_list", "share_expert_swiglu_limit_list"};

static bm_glu glu_of(bm_builder *b) {
    const char *activation = bm_word(b, "hidden_act");
    if (activation && !bm_has_word("silu swish", activation))
        bm_refuse(b, "hidden_act", activation);
    for (size_t i = 0; i < BM_COUNT(LATE_CLAMPS); i++)
        if (bm_json_real(bm_json_at(bm_setting(b, LATE_CLAMPS[i]), (size_t)b->layer), 0) != 0)
            bm_refuse(b, LATE_CLAMPS[i], "a clamp");
    bm_glu glu = {.limit = bm_real_or(b, "swiglu_limit", 0)};
    glu.limit = glu.limit > 0 ? glu.limit : INFINITY;
    glu.sharpness = bm_real_or(b, "swiglu_alpha", 1);
    glu.shift = bm_real_or(b, "swiglu_shift", 0);
    return glu;
}

/* With `gates`, they scale the output. */
static bm_value dense(bm_builder *b, bm_value x, bm_value onto, bm_value gates) {
    int64_t width = bm_rows_of(b, "gate_proj|w1");
    bm_value gate = bm_project(b, x, "gate_proj|w1", width);
    bm_value up = bm_project(b, x, "up_proj|w3", width);
    bm_value inner = bm_glu_of(b, gate, up, glu_of(b));
    if (!gates.id)
        return bm_project_onto(b, onto, inner, "down_proj|w2");
    return bm_sum(b, onto, bm_gated(b, bm_project(b, inner, "down_proj|w2", x.width), gates));
}

static const bm_operand *expert_operand(bm_builder *b, int32_t expert, bm_projection projection, int64_t rows,
                                        int64_t cols) {
    bm_matrix matrix;
    const bm_weight *weight = bm_source_expert(b->network->source, b->layer, expert, projection, !cols, &matrix);
    bm_insist(b, weight || !cols, "expert %d of layer %d lacks one of its three matrices", expert, b->layer);
    bm_operand *operand = weight ? bm_operand_of(b, weight, matrix, rows, cols) : NULL;
    if (operand)
        operand->expert = expert;
    return operand;
}

static bm_value routed(bm_builder *b, bm_value x, bm_value onto, int64_t width) {
    int32_t experts = (int32_t)bm_size(b, "n_routed_experts|num_experts|num_local_experts");
    bm_routing routing = bm_route(b, x, experts);
    if (b->failed)
        return x;
    bm_linear *linears = bm_arena_allocate(&b->network->arena, experts, BM_PROJECTION_COUNT * sizeof *linears, b->err);
    b->failed = !linears;
    for (int32_t i = 0; !b->failed && i < experts * BM_PROJECTION_COUNT; i++) {
        int32_t expert = i / BM_PROJECTION_COUNT;
        bm_projection projection = i % BM_PROJECTION_COUNT;
        int64_t rows = projection == BM_DOWN ? x.width : width, cols = projection == BM_DOWN ? width : x.width;
        linears[i].matrix = expert_operand(b, expert, projection, rows, cols);
        linears[i].bias = expert_operand(b, expert, projection, rows, 0);
    }
    if (b->failed)
        return x;
    b->network->active_floats += routing.choices.width * BM_PROJECTION_COUNT * width * x.width;
    bm_step step = {BM_STEP_EXPERTS, .in = {x, onto, routing.choices, routing.shares}, .linears = linears,
                    .experts = experts};
    step.gain = bm_residual_gain(b, onto);
    step.glu = glu_of(b);
    return bm_emit(b, step, x.width, NULL, 0);
}

bm_value bm_feed_forward(bm_builder *b, bm_value x, bm_value onto) {
    bm_matrix first;
    if (!bm_source_expert(b->network->source, b->layer, 0, BM_GATE, false, &first))
        return dense(b, x, onto, (bm_value){0});
    bm_value sum = routed(b, x, onto, first.rows);
    bool gated = b->traits & BM_SHARED_EXPERT_GATE;
    if (!gated && !bm_size_or(b, "num_shared_experts|n_shared_experts", 0))
        return sum;
    bm_value gates = gated ? bm_project(b, x, "shared_expert_gate", 1) : (bm_value){0};
    size_t outer = bm_enter(b, gated ? "shared_expert" : "shared_experts");
    sum = dense(b, x, sum, gates);
    bm_leave(b, outer);
    return sum;
}
