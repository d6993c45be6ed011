/* Feed-forward networks, gated (Shazeer, 2020) or not, alone or as a mixture of experts. */
#include "engine/blocks/blocks.h"

#include <math.h>

/* See bm_glu. */
typedef struct {
    int activation;
    double limit; /* 0 for none */
    double sharpness, shift;
} glu_settings;

static const char *const ACTIVATIONS[] = {"silu", "swish", "gelu_pytorch_tanh", "gelu_new", "relu2", NULL};
enum { SILU, SWISH, GELU, GELU_NEW, SQUARED_RELU }; /* the first two are one function, and so are the next two */

static const bm_setting GLU_SETTINGS[] = {BM_SETTING(glu_settings, activation, CHOICE, .choices = ACTIVATIONS),
                                          BM_SETTING(glu_settings, limit, REAL),
                                          BM_SETTING(glu_settings, sharpness, REAL, .otherwise = 1),
                                          BM_SETTING(glu_settings, shift, REAL),
                                          {0}};

static bm_glu glu_of(const glu_settings *s) {
    bm_glu glu = {s->limit > 0 ? (float)s->limit : INFINITY, (float)s->sharpness, (float)s->shift,
                  .squared = s->activation == SQUARED_RELU};
    if (s->activation == GELU || s->activation == GELU_NEW) { /* (1 + tanh(z)) / 2 is sigmoid(2 z) */
        glu.sharpness = (float)(2 * sqrt(2 / M_PI));
        glu.cubic = 0.044715F * glu.sharpness;
    }
    return glu;
}

/* Only the squared ReLU goes without a gate, and it never has one. */
static bm_glu glu_for(bm_builder *b, const glu_settings *s, bool ungated) {
    bm_glu glu = glu_of(s);
    if (glu.squared != ungated && !b->failed)
        bm_proceed(b, bm_settings_refuse(ungated ? "the activation of an MLP with no gate" : "a gated MLP's activation",
                                         ACTIVATIONS[s->activation], b->err));
    return glu;
}

/* ---- Dense ---- */

typedef struct {
    int64_t width; /* 0: whatever `gate` has */
    const char *gate, *up, *down;
    bool fused; /* `up` has the gate's rows, and then its own */
    bool ungated;
    bool bias;
    glu_settings glu;
} mlp;

static const bm_setting MLP_SETTINGS[] = {BM_SETTING(mlp, width, SIZE),
                                          BM_SETTING(mlp, gate, TEXT),
                                          BM_SETTING(mlp, up, TEXT, .required = true),
                                          BM_SETTING(mlp, down, TEXT, .required = true),
                                          BM_SETTING(mlp, fused, FLAG),
                                          BM_SETTING(mlp, ungated, FLAG),
                                          BM_SETTING(mlp, bias, FLAG),
                                          BM_SETTING(mlp, glu, GROUP, .members = GLU_SETTINGS),
                                          {0}};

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
    return bm_project_onto(b, onto, bm_activated(b, s->ungated ? up : gate, up, glu_for(b, &s->glu, s->ungated)),
                           s->down, s->bias);
}

const bm_block BM_MLP = {"mlp", MLP_SETTINGS, sizeof(mlp), build_mlp};

/* ---- A mixture of experts. The routed ones are found by the family's roles and stacks, however they are stored. ----
 */

/* Experts that every token meets, stored as one MLP of `count` times the width. */
typedef struct {
    int64_t count, width;
    const char *gate, *up, *down;
    bool fused;
    const char *norm_before, *norm_after;
    const char *output_gate; /* [1, hidden]: its sigmoid scales their output */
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
    glu_settings glu;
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
    step.gain = bm_residual_gain(b, onto);
    step.glu = glu_for(b, &s->glu, s->ungated);
    if (!b->failed && !b->listener)
        b->network->active_floats += routing.choices.width * bm_step_projections(&step) * width * x.width;
    return bm_emit(b, step, x.width, NULL, 0);
}

/* The routed experts, with all that stands before and after them. */
static bm_value routed_branch(bm_builder *b, const mixture *s, bm_value x, bm_value onto) {
    const latent_space *latent = &s->latent;
    const bm_value inner_onto = s->routed_norm_after ? (bm_value){0} : onto;
    bm_routing routing = bm_route(b, &s->router, x, s->count);
    x = bm_normed(b, x, s->routed_norm_before);
    if (routing.input_scale.id)
        x = bm_times(b, x, bm_scaled(b, routing.input_scale, 1, x.width));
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
    const mlp dense = {shared->count * shared->width,
                       shared->gate,
                       shared->up,
                       shared->down,
                       shared->fused,
                       s->ungated,
                       s->bias,
                       s->glu};
    x = bm_normed(b, x, shared->norm_before);
    if (!shared->output_gate && !shared->norm_after)
        return build_mlp(b, &dense, x, sum);
    bm_value gates = shared->output_gate ? bm_project(b, x, shared->output_gate, 1) : (bm_value){0};
    x = bm_normed(b, build_mlp(b, &dense, x, (bm_value){0}), shared->norm_after);
    return bm_sum(b, sum, bm_scaled(b, gates.id ? bm_gated(b, x, gates) : x, bm_residual_gain(b, onto), 1));
}

const bm_block BM_EXPERTS = {"experts", MIXTURE_SETTINGS, sizeof(mixture), build_mixture};
