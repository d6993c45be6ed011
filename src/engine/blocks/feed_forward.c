/* Feed-forward networks, gated (Shazeer, 2020) or not, alone or as a mixture of experts. */
#include "engine/blocks/blocks.h"

#include <math.h>

static const char *const ACTIVATIONS[] = {"silu", "swish", "gelu_pytorch_tanh", "gelu_new", "relu2", "xielu", NULL};
enum { SILU, SWISH, GELU, GELU_NEW, SQUARED_RELU, XIELU }; /* the first two are one function, and so are the next two */

const bm_setting BM_GLU_SETTINGS[] = {BM_SETTING(bm_glu_settings, activation, CHOICE, .choices = ACTIVATIONS),
                                      BM_SETTING(bm_glu_settings, limit, REAL),
                                      BM_SETTING(bm_glu_settings, limit_after, FLAG),
                                      BM_SETTING(bm_glu_settings, sharpness, REAL, .otherwise = 1),
                                      BM_SETTING(bm_glu_settings, shift, REAL),
                                      {0}};

/* How far above the limit a gate stands whose activation reaches it. Activations rise from 0 on. */
static float slack_of(bm_glu glu) {
    float low = 0, high = 64;
    for (int turn = 0; turn < 32; turn++) {
        float middle = (low + high) / 2, g = glu.limit + middle;
        *(g / bm_glu_damping(g, glu) < glu.limit ? &low : &high) = middle;
    }
    return low;
}

static bm_glu glu_of(const bm_glu_settings *s) {
    bm_glu glu = {s->limit > 0 ? (float)s->limit : INFINITY, (float)s->sharpness, (float)s->shift,
                  .squared = s->activation == SQUARED_RELU};
    if (s->activation == GELU || s->activation == GELU_NEW) { /* (1 + tanh(z)) / 2 is sigmoid(2 z) */
        glu.sharpness = (float)(2 * sqrt(2 / M_PI));
        glu.cubic = 0.044715F * glu.sharpness;
    }
    glu.slack = s->limit > 0 && s->limit_after ? slack_of(glu) : 0;
    return glu;
}

static void refuse_activation(bm_builder *b, const char *of_what, const bm_glu_settings *s) {
    if (!b->failed)
        bm_proceed(b, bm_settings_refuse(of_what, ACTIVATIONS[s->activation], b->err));
}

bm_glu bm_glu_for(bm_builder *b, const bm_glu_settings *settings) {
    if (settings->activation >= SQUARED_RELU)
        refuse_activation(b, "a gated MLP's activation", settings);
    return glu_of(settings);
}

/* ---- Dense ---- */

typedef struct {
    int64_t width; /* 0: whatever `gate` has */
    const char *gate, *up, *down;
    bool fused; /* `up` has the gate's rows, and then its own */
    bool ungated;
    bool bias;
    bm_glu_settings glu;
    double gate_scale;
    double sparsity;              /* see bm_sparsify; 0 for none */
    const char *activation_scope; /* of xIELU's tensors */
} mlp;

static const bm_setting MLP_SETTINGS[] = {BM_SETTING(mlp, width, SIZE),
                                          BM_SETTING(mlp, gate, TEXT),
                                          BM_SETTING(mlp, up, TEXT, .required = true),
                                          BM_SETTING(mlp, down, TEXT, .required = true),
                                          BM_SETTING(mlp, fused, FLAG),
                                          BM_SETTING(mlp, ungated, FLAG),
                                          BM_SETTING(mlp, bias, FLAG),
                                          BM_SETTING(mlp, gate_scale, REAL, .otherwise = 1),
                                          BM_SETTING(mlp, sparsity, REAL),
                                          BM_SETTING(mlp, activation_scope, TEXT),
                                          BM_SETTING(mlp, glu, GROUP, .members = BM_GLU_SETTINGS),
                                          {0}};

/* An activation of the gated kind is its GLU with an `up` of 0 and a shift of 1. */
static bm_value activate_alone(bm_builder *b, const mlp *s, bm_value x) {
    if (s->glu.activation == XIELU)
        return bm_xielu(b, x, s->activation_scope);
    bm_glu glu = glu_of(&s->glu);
    glu.shift = 1;
    return bm_activated(b, x, glu.squared ? x : bm_scaled(b, x, 0, 1), glu);
}

static bm_value activate(bm_builder *b, const mlp *s, bm_value gate, bm_value up) {
    gate = bm_scaled(b, gate, (float)s->gate_scale, 1);
    return bm_activated(b, s->sparsity > 0 ? bm_sparsify(b, gate, s->sparsity) : gate, up, bm_glu_for(b, &s->glu));
}

static bm_value build_mlp(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const mlp *s = settings;
    const bm_weight *first = bm_find_weight(b, s->gate);
    first = first ? first : bm_find_weight(b, s->up);
    int64_t width = s->width ? s->width : first ? first->matrix.rows / (s->fused ? 2 : 1) : 1;
    bm_value gate = s->fused || s->ungated ? (bm_value){0} : bm_project_biased(b, x, s->gate, width, s->bias);
    bm_value up = bm_project_biased(b, x, s->up, s->fused ? 2 * width : width, s->bias);
    if (s->fused) {
        gate = bm_slice(b, up, 0, width);
        up = bm_slice(b, up, width, width);
    }
    return bm_project_onto(b, onto, s->ungated ? activate_alone(b, s, up) : activate(b, s, gate, up), s->down, s->bias);
}

const bm_block BM_MLP = {"mlp", MLP_SETTINGS, sizeof(mlp), .build = build_mlp};

/* ---- A mixture of experts. The routed ones are found by the family's roles and stacks, however they are stored. ----
 */

/* Experts that every token meets, stored as one MLP of `count` times the width. */
typedef struct {
    int64_t count, width;
    const char *gate, *up, *down;
    bool fused;
    const char *norm_before, *norm_after;
    const char *output_gate; /* [1, hidden]: its sigmoid scales their output */
    double limit;            /* in place of the routed experts', unless it is NAN */
} shared_experts;

/* Routed experts may work at a width of their own, between two matrices. */
typedef struct {
    int64_t width; /* 0 if they do not */
    const char *down, *up;
} latent_space;

typedef struct {
    int64_t count;
    int64_t width; /* 0: whatever the first has */
    bool ungated, bias;
    bm_glu_settings glu;
    const char *routed_norm_before, *routed_norm_after;
    latent_space latent;
    bm_router_settings router;
    shared_experts shared;
} mixture;

static const bm_setting SHARED_SETTINGS[] = {BM_SETTING(shared_experts, count, COUNT, .required = true),
                                             BM_SETTING(shared_experts, width, SIZE),
                                             BM_SETTING(shared_experts, gate, TEXT),
                                             BM_SETTING(shared_experts, fused, FLAG),
                                             BM_SETTING(shared_experts, norm_before, TEXT),
                                             BM_SETTING(shared_experts, norm_after, TEXT),
                                             BM_SETTING(shared_experts, up, TEXT, .required = true),
                                             BM_SETTING(shared_experts, down, TEXT, .required = true),
                                             BM_SETTING(shared_experts, output_gate, TEXT),
                                             BM_SETTING(shared_experts, limit, REAL, .otherwise = NAN),
                                             {0}};

static const bm_setting LATENT_SETTINGS[] = {BM_SETTING(latent_space, width, SIZE),
                                             BM_SETTING(latent_space, down, TEXT, .required = true),
                                             BM_SETTING(latent_space, up, TEXT, .required = true),
                                             {0}};

static const bm_setting MIXTURE_SETTINGS[] = {
    BM_SETTING(mixture, count, SIZE, .required = true),
    BM_SETTING(mixture, width, SIZE),
    BM_SETTING(mixture, ungated, FLAG),
    BM_SETTING(mixture, bias, FLAG),
    BM_SETTING(mixture, routed_norm_before, TEXT),
    BM_SETTING(mixture, routed_norm_after, TEXT),
    BM_SETTING(mixture, latent, GROUP, .members = LATENT_SETTINGS),
    BM_SETTING(mixture, glu, GROUP, .members = BM_GLU_SETTINGS),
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

/* A step's `linears`. One expert past those that the source has is enough to show that some are missing. */
static bm_linear *expert_linears(bm_builder *b, const mixture *s, int64_t width, int64_t hidden) {
    int64_t experts = bm_min(s->count, b->network->source->expert_count + 1);
    int32_t each = BM_PROJECTION_COUNT - s->ungated;
    bm_linear *linears = bm_builder_allocate(b, experts * each, sizeof *linears);
    for (int32_t i = 0; !b->failed && i < experts * each; i++) {
        int32_t expert = i / each;
        bm_projection projection = i % each + s->ungated;
        int64_t rows = projection == BM_DOWN ? hidden : width, cols = projection == BM_DOWN ? width : hidden;
        linears[i].matrix = expert_operand(b, expert, projection, rows, cols);
        linears[i].bias = s->bias ? expert_operand(b, expert, projection, rows, 0) : NULL;
    }
    return linears;
}

/* transformers saves a gate and an up projection even for experts that have no weights. */
static void pass_over_idle(bm_builder *b, const mixture *s) {
    const bm_source *source = b->network->source;
    for (int64_t expert = s->count; expert < bm_min(s->count + s->router.idle, source->expert_count); expert++)
        for (bm_projection projection = BM_GATE; projection < BM_DOWN; projection++)
            bm_pass_over(
                b, bm_name_of("experts.%lld.%s", (long long)expert, source->family->expert_leaves[projection]).text);
}

static bm_value routed(bm_builder *b, const mixture *s, bm_routing routing, bm_value x, bm_value onto) {
    bm_matrix first = {.rows = 1};
    const bm_weight *stack =
        bm_source_expert(b->network->source, b->layer, 0, s->ungated ? BM_UP : BM_GATE, false, &first);
    if (stack && stack->module.stack > s->count)
        bm_report_mismatch(b, BM_TENSOR_MISSHAPEN, stack->module.name, "holds %d experts, where %lld were expected",
                           stack->module.stack, (long long)s->count);
    int64_t width = s->width ? s->width : first.rows;
    bm_step step = {BM_STEP_EXPERTS, .in = {x, onto, routing.choices, routing.shares}, .experts = (int32_t)s->count};
    step.linears = expert_linears(b, s, width, x.width);
    pass_over_idle(b, s);
    step.gain = bm_residual_gain(b, onto);
    step.glu = s->ungated ? glu_of(&s->glu) : bm_glu_for(b, &s->glu);
    if (s->ungated && !step.glu.squared)
        refuse_activation(b, "the activation of experts with no gate", &s->glu);
    if (!b->failed && !b->listener)
        b->network->active_floats += routing.choices.width * bm_step_projections(&step) * width * x.width;
    return bm_emit(b, step, x.width, NULL, 0);
}

/* The routed experts, with all that stands before and after them. */
static bm_value routed_branch(bm_builder *b, const mixture *s, bm_value x, bm_value onto) {
    const latent_space *latent = &s->latent;
    bm_value inner_onto = s->routed_norm_after ? (bm_value){0} : onto;
    bm_routing routing = bm_route(b, &s->router, x, s->count);
    x = bm_normed(b, x, s->routed_norm_before);
    if (routing.input_scale.id)
        x = bm_times(b, x, bm_scaled(b, routing.input_scale, 1, x.width));
    if (routing.idle_share.id) {
        bm_insist(b, inner_onto.id,
                  "its family gives experts with no weights where they are not added to the residual");
        inner_onto = bm_added_onto(b, inner_onto, bm_mix(b, x, routing.idle_share, x.width));
    }
    if (latent->width) {
        x = routed(b, s, routing, bm_project(b, x, latent->down, latent->width), (bm_value){0});
        x = bm_project_onto(b, inner_onto, x, latent->up, false);
    } else {
        x = routed(b, s, routing, x, inner_onto);
    }
    return s->routed_norm_after ? bm_added_onto(b, onto, bm_normed(b, x, s->routed_norm_after)) : x;
}

static bm_value build_mixture(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const mixture *s = settings;
    bm_value sum = routed_branch(b, s, x, onto);
    const shared_experts *shared = &s->shared;
    if (!shared->count)
        return sum;
    mlp dense = {shared->count * shared->width,
                 shared->gate,
                 shared->up,
                 shared->down,
                 shared->fused,
                 s->ungated,
                 s->bias,
                 s->glu,
                 .gate_scale = 1};
    dense.glu.limit = isnan(shared->limit) ? s->glu.limit : shared->limit;
    x = bm_normed(b, x, shared->norm_before);
    if (!shared->output_gate && !shared->norm_after)
        return build_mlp(b, &dense, x, sum);
    bm_value gates = shared->output_gate ? bm_project(b, x, shared->output_gate, 1) : (bm_value){0};
    x = bm_normed(b, build_mlp(b, &dense, x, (bm_value){0}), shared->norm_after);
    return bm_sum(b, sum, bm_scaled(b, gates.id ? bm_gated(b, x, gates) : x, bm_residual_gain(b, onto), 1));
}

const bm_block BM_EXPERTS = {"experts", MIXTURE_SETTINGS, sizeof(mixture), .build = build_mixture};
