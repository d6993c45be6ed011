/* Routers: score every expert, choose some for each token, and give each a share. Choosing is a step of its own so
 * that several streams can follow one choice. */
#include "engine/blocks/blocks.h"

#include <math.h>

typedef enum { SOFTMAX, SIGMOID, ROOT_SOFTPLUS } scoring;
static const char *const SCORINGS[] = {"softmax", "sigmoid", "sqrtsoftplus"};

typedef struct {
    scoring scoring;
    int64_t groups, kept_groups; /* DeepSeek-V3: only the best groups of experts stand */
    int64_t block, capacity;     /* LLaDA2.2: only a shortlist for each block of tokens stands */
    bool normalised;
    float factor;
} router;

static void score(const bm_passage *span) {
    const router *r = span->settings;
    int64_t count = span->out.rows * span->out.cols;
    for (int64_t i = 0; i < count; i++) {
        float x = span->in[0].data[i];
        span->out.data[i] = r->scoring == SOFTMAX   ? x
                            : r->scoring == SIGMOID ? 1 / (1 + expf(-x))
                                                    : sqrtf(x > 20 ? x : log1pf(expf(x)));
    }
    for (int64_t at = 0; r->scoring == SOFTMAX && at < count; at += span->out.cols)
        bm_softmax(span->out.data + at, span->out.cols, -INFINITY);
}

/* ---- Choosing ---- */

static void biased_scores(const bm_passage *span, int64_t t, float *biased) {
    memcpy(biased, bm_view_at(span->in[0], t, 0), (size_t)span->in[0].cols * sizeof(float));
    if (span->constants[0])
        bm_accumulate(biased, span->constants[0], 1, span->in[0].cols);
}

/* The value that the best `wanted` of `x` reach. `spare` holds `wanted` floats. */
static float threshold(const float *x, int64_t count, int64_t wanted, float *spare) {
    bm_choose_largest(x, count, wanted, spare);
    return x[(int64_t)spare[wanted - 1]];
}

/* A group's merit is the sum of its two best scores. */
static void drop_groups(const router *r, float *biased, int64_t experts, float *merits, float *spare) {
    int64_t size = experts / r->groups;
    for (int64_t g = 0; g < r->groups; g++)
        merits[g] = bm_largest(biased + g * size, size) + threshold(biased + g * size, size, 2, spare);
    bm_choose_largest(merits, r->groups, r->groups, spare);
    for (int64_t i = r->kept_groups; i < r->groups; i++)
        for (int64_t e = 0; e < size; e++)
            biased[(int64_t)spare[i] * size + e] = -INFINITY;
}

static void choose(const bm_passage *span) {
    const router *r = span->settings;
    int64_t experts = span->in[0].cols;
    float *biased = span->scratch;
    for (int64_t t = 0; t < span->out.rows; t++) {
        biased_scores(span, t, biased);
        if (r->kept_groups < r->groups)
            drop_groups(r, biased, experts, biased + experts, biased + 2 * experts);
        bm_choose_largest(biased, experts, span->out.cols, bm_view_at(span->out, t, 0));
    }
}

/* An expert's merit is its best score in the block. */
static void choose_by_block(const bm_passage *span) {
    const router *r = span->settings;
    int64_t experts = span->in[0].cols;
    float *biased = span->scratch, *merits = biased + experts;
    for (int64_t first = 0; first < span->out.rows; first += r->block) {
        int64_t end = bm_min(first + r->block, span->out.rows);
        biased_scores(span, first, merits);
        for (int64_t t = first + 1; t < end; t++) {
            biased_scores(span, t, biased);
            for (int64_t e = 0; e < experts; e++)
                merits[e] = fmaxf(merits[e], biased[e]);
        }
        float least = threshold(merits, experts, r->capacity, merits + experts);
        for (int64_t t = first; t < end; t++) {
            biased_scores(span, t, biased);
            for (int64_t e = 0; e < experts; e++)
                biased[e] = merits[e] < least ? -INFINITY : biased[e];
            bm_choose_largest(biased, experts, span->out.cols, bm_view_at(span->out, t, 0));
        }
    }
}

static void look_up(const bm_passage *span) {
    for (int64_t t = 0; t < span->out.rows; t++)
        memcpy(bm_view_at(span->out, t, 0), span->constants[0] + span->ids[t] * span->out.cols,
               (size_t)span->out.cols * sizeof(float));
}

static bm_value chosen(bm_builder *b, bm_value scores, router *r, int64_t count) {
    int64_t experts = scores.width;
    bm_step step = {.in = {scores}, .compute = choose, .scratch = 3 * experts, .chooses_experts = true};
    if (bm_has(b, "gate.tid2eid")) {
        bm_operand *table = bm_constant(b, "gate.tid2eid", b->network->vocabulary * count);
        if (table)
            table->bound = (int32_t)experts;
        step.constants[0] = table;
        step.compute = look_up;
        return bm_emit(b, step, count, NULL, 0);
    }
    if (b->traits & BM_CHOICE_BIAS && bm_flag_or(b, "moe_router_enable_expert_bias", true))
        step.constants[0] =
            bm_constant(b, "gate.e_score_correction_bias|gate.expert_bias|expert_bias|gate.bias", experts);
    r->block = b->network->block;
    r->capacity = r->block ? bm_min(bm_size_or(b, "expert_capacity", 0), experts) : 0;
    if (r->capacity) {
        bm_insist(b, r->capacity >= count, "expert_capacity is below num_experts_per_tok");
        step.compute = choose_by_block;
        step.parts = 1;
    } else if ((r->groups = bm_size_or(b, "num_expert_group|n_group", 0)) > 1) {
        r->kept_groups = bm_size(b, "topk_group");
        bm_insist(b, experts % r->groups == 0 && experts >= 2 * r->groups, "%lld experts do not make %lld groups",
                  (long long)experts, (long long)r->groups);
    } else {
        r->groups = 0;
    }
    return bm_emit(b, step, count, r, sizeof *r);
}

/* ---- Shares ---- */

static void share(const bm_passage *span) {
    const router *r = span->settings;
    for (int64_t t = 0; t < span->out.rows; t++) {
        float *shares = bm_view_at(span->out, t, 0), sum = 0;
        for (int64_t i = 0; i < span->out.cols; i++)
            sum += shares[i] = *bm_view_at(span->in[0], t, (int64_t)*bm_view_at(span->in[1], t, i));
        bm_scale(shares, shares, r->normalised ? r->factor / (sum + 1e-20F) : r->factor, span->out.cols);
    }
}

bm_routing bm_route(bm_builder *b, bm_value x, int64_t experts) {
    router r = {.normalised = bm_flag_or(b, "route_norm|moe_renormalize|norm_topk_prob", true)};
    r.factor = bm_real_or(b, "route_scale|routed_scaling_factor", 1);
    const char *name = bm_word(b, "score_func|score_function|scoring_func");
    while (name && r.scoring < ROOT_SOFTPLUS && !bm_equal(name, SCORINGS[r.scoring]))
        r.scoring++;
    if (name && !bm_equal(name, SCORINGS[r.scoring]))
        bm_refuse(b, "scoring_func", name);
    int64_t count = bm_size(b, "num_experts_per_tok|num_experts_per_token");
    bm_insist(b, count <= experts, "a token cannot choose %lld of %lld experts", (long long)count, (long long)experts);

    bm_value logits = bm_project(b, x, "gate|router|router.gate|router.layer", experts);
    bm_value scores = bm_emit(b, (bm_step){.in = {logits}, .compute = score}, experts, &r, sizeof r);
    bm_value choices = chosen(b, scores, &r, count);
    return (bm_routing){choices, bm_emit(b, (bm_step){.in = {scores, choices}, .compute = share}, count, &r, sizeof r)};
}
