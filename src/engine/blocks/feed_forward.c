/* Gated feed-forward networks (Shazeer, 2020), alone or as a mixture of experts. */
#include "engine/blocks/blocks.h"

#include <math.h>

/* See bm_glu. */
typedef struct {
    int activation;
    double limit; /* 0 for none */
    double sharpness, shift;
} glu_settings;

static const char *const ACTIVATIONS[] = {"silu", "swish", NULL}; /* two names for one function */

static const bm_setting GLU_SETTINGS[] = {BM_SETTING(glu_settings, activation, CHOICE, .choices = ACTIVATIONS),
                                          BM_SETTING(glu_settings, limit, REAL),
                                          BM_SETTING(glu_settings, sharpness, REAL, .otherwise = 1),
                                          BM_SETTING(glu_settings, shift, REAL),
                                          {0}};

static bm_glu glu_of(const glu_settings *s) {
    return (bm_glu){s->limit > 0 ? (float)s->limit : INFINITY, (float)s->sharpness, (float)s->shift};
}

/* ---- Dense ---- */

typedef struct {
    int64_t width; /* 0: whatever `gate` has */
    const char *gate, *up, *down;
    bool bias;
    glu_settings glu;
} mlp;

static const bm_setting MLP_SETTINGS[] = {BM_SETTING(mlp, width, SIZE),
                                          BM_SETTING(mlp, gate, TEXT, .required = true),
                                          BM_SETTING(mlp, up, TEXT, .required = true),
                                          BM_SETTING(mlp, down, TEXT, .required = true),
                                          BM_SETTING(mlp, bias, FLAG),
                                          BM_SETTING(mlp, glu, GROUP, .members = GLU_SETTINGS),
                                          {0}};

static bm_value build_mlp(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const mlp *s = settings;
    const bm_weight *first = bm_find_weight(b, s->gate);
    first = first ? first : bm_find_weight(b, s->up);
    int64_t width = s->width ? s->width : first ? first->matrix.rows : 1;
    bm_value gate = bm_project_biased(b, x, s->gate, width, s->bias);
    bm_value up = bm_project_biased(b, x, s->up, width, s->bias);
    return bm_project_onto(b, onto, bm_activated(b, gate, up, glu_of(&s->glu)), s->down, s->bias);
}

const bm_block BM_MLP = {"mlp", MLP_SETTINGS, sizeof(mlp), build_mlp};

/* ---- A mixture of experts. The routed ones are found by the family's roles and stacks, however they are stored. ----
 */

/* Experts that every token meets, stored as one MLP of `count` times the width. */
typedef struct {
    int64_t count, width;
    const char *gate, *up, *down;
    const char *output_gate; /* [1, hidden]: its sigmoid scales their output */
} shared_experts;

typedef struct {
    int64_t count;
    int64_t width; /* 0: whatever the first has */
    bool bias;
    glu_settings glu;
    bm_router_settings router;
    shared_experts shared;
} mixture;

static const bm_setting SHARED_SETTINGS[] = {BM_SETTING(shared_experts, count, COUNT, .required = true),
                                             BM_SETTING(shared_experts, width, SIZE),
                                             BM_SETTING(shared_experts, gate, TEXT, .required = true),
                                             BM_SETTING(shared_experts, up, TEXT, .required = true),
                                             BM_SETTING(shared_experts, down, TEXT, .required = true),
                                             BM_SETTING(shared_experts, output_gate, TEXT),
                                             {0}};

static const bm_setting MIXTURE_SETTINGS[] = {
    BM_SETTING(mixture, count, SIZE, .required = true),
    BM_SETTING(mixture, width, SIZE),
    BM_SETTING(mixture, bias, FLAG),
    BM_SETTING(mixture, glu, GROUP, .members = GLU_SETTINGS),
    BM_SETTING(mixture, router, GROUP, .required = true, .members = BM_ROUTER_SETTINGS),
    BM_SETTING(mixture, shared, GROUP, .members = SHARED_SETTINGS),
    {0}};

/* `cols` is 0 for a bias. */
static const bm_operand *expert_operand(bm_builder *b, int32_t expert, bm_projection projection, int64_t rows,
                                        int64_t cols) {
    const bm_source *source = b->network->source;
    bm_matrix matrix;
    const bm_weight *weight = bm_source_expert(source, b->layer, expert, projection, !cols, &matrix);
    if (!weight) {
        bm_name name =
            bm_name_of("experts.%d.%s%s", expert, source->family->expert_leaves[projection], cols ? "" : ".bias");
        bm_report_mismatch(b, BM_EXPERT_MISSING, bm_full_name(b, name.text).text, "is missing");
        return NULL;
    }
    bm_operand *operand = bm_operand_of(b, weight, matrix, rows, cols);
    if (operand)
        operand->expert = expert;
    return operand;
}

/* [experts][BM_PROJECTION_COUNT]. One expert past those that the source has is enough to show that some are missing. */
static bm_linear *expert_linears(bm_builder *b, const mixture *s, int64_t width, int64_t hidden) {
    int64_t experts = bm_min(s->count, b->network->source->expert_count + 1);
    bm_linear *linears = bm_builder_allocate(b, experts, BM_PROJECTION_COUNT * sizeof *linears);
    for (int32_t i = 0; !b->failed && i < experts * BM_PROJECTION_COUNT; i++) {
        int32_t expert = i / BM_PROJECTION_COUNT;
        bm_projection projection = i % BM_PROJECTION_COUNT;
        int64_t rows = projection == BM_DOWN ? hidden : width, cols = projection == BM_DOWN ? width : hidden;
        linears[i].matrix = expert_operand(b, expert, projection, rows, cols);
        linears[i].bias = s->bias ? expert_operand(b, expert, projection, rows, 0) : NULL;
    }
    return linears;
}

static bm_value routed(bm_builder *b, const mixture *s, bm_value x, bm_value onto) {
    bm_matrix first = {.rows = 1};
    const bm_weight *stack = bm_source_expert(b->network->source, b->layer, 0, BM_GATE, false, &first);
    if (stack && stack->module.stack > s->count)
        bm_report_mismatch(b, BM_TENSOR_MISSHAPEN, stack->module.name, "holds %d experts, where %lld were expected",
                           stack->module.stack, (long long)s->count);
    int64_t width = s->width ? s->width : first.rows;
    bm_routing routing = bm_route(b, &s->router, x, s->count);
    bm_step step = {BM_STEP_EXPERTS, .in = {x, onto, routing.choices, routing.shares}, .experts = (int32_t)s->count};
    step.linears = expert_linears(b, s, width, x.width);
    step.gain = bm_residual_gain(b, onto);
    step.glu = glu_of(&s->glu);
    if (!b->failed && !b->listener)
        b->network->active_floats += routing.choices.width * BM_PROJECTION_COUNT * width * x.width;
    return bm_emit(b, step, x.width, NULL, 0);
}

static bm_value build_mixture(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const mixture *s = settings;
    bm_value sum = routed(b, s, x, onto);
    const shared_experts *shared = &s->shared;
    if (!shared->count)
        return sum;
    const mlp dense = {shared->count * shared->width, shared->gate, shared->up, shared->down, s->bias, s->glu};
    if (!shared->output_gate)
        return build_mlp(b, &dense, x, sum);
    bm_value gates = bm_project(b, x, shared->output_gate, 1);
    return bm_sum(b, sum, bm_gated(b, build_mlp(b, &dense, x, (bm_value){0}), gates));
}

const bm_block BM_EXPERTS = {"experts", MIXTURE_SETTINGS, sizeof(mixture), build_mixture};
