/* Routers: score every expert, choose some for each token, and give each a share. Choosing is a step of its own so
 * that several streams can follow one choice. */
#include "engine/ops/ops.h"

#include <math.h>

enum { SOFTMAX, SIGMOID, ROOT_SOFTPLUS };
static const char *const SCORINGS[] = {"softmax", "sigmoid", "sqrtsoftplus", NULL};

const bm_setting BM_ROUTER_SETTINGS[] = {BM_SETTING(bm_router_settings, matrix, TEXT, .required = true),
                                         BM_SETTING(bm_router_settings, bias, FLAG),
                                         BM_SETTING(bm_router_settings, scoring, CHOICE, .choices = SCORINGS),
                                         BM_SETTING(bm_router_settings, chosen, SIZE, .required = true),
                                         BM_SETTING(bm_router_settings, choice_bias, TEXT),
                                         BM_SETTING(bm_router_settings, table, TEXT),
                                         BM_SETTING(bm_router_settings, groups, COUNT),
                                         BM_SETTING(bm_router_settings, kept_groups, COUNT),
                                         BM_SETTING(bm_router_settings, group_scores, SIZE, .otherwise = 2),
                                         BM_SETTING(bm_router_settings, capacity, COUNT),
                                         BM_SETTING(bm_router_settings, normalised, FLAG, .otherwise = true),
                                         BM_SETTING(bm_router_settings, scale, REAL, .otherwise = 1),
                                         BM_SETTING(bm_router_settings, expert_scales, TEXT),
                                         BM_SETTING(bm_router_settings, norm, TEXT),
                                         BM_SETTING(bm_router_settings, scales_input, FLAG),
                                         BM_SETTING(bm_router_settings, idle, COUNT),
                                         BM_SETTING(bm_router_settings, margin, REAL, .otherwise = NAN),
                                         {0}};

/* What the steps need of those. */
typedef struct {
    int scoring;
    int64_t groups, kept_groups, group_scores;
    int64_t block, capacity;
    bool normalised;
    float factor;
} router;

static void score(const bm_op_args *span) {
    const router *r = span->settings;
    int64_t count = span->out.rows * span->out.cols;
    for (int64_t i = 0; i < count; i++) {
        float x = span->in[0].data[i];
        span->out.data[i] = r->scoring == SOFTMAX   ? x
                            : r->scoring == SIGMOID ? 1 / (1 + expf(-x))
                                                    : sqrtf(bm_softplus(x));
    }
    for (int64_t at = 0; r->scoring == SOFTMAX && at < count; at += span->out.cols)
        bm_softmax(span->kernels, span->out.data + at, span->out.cols, -INFINITY);
}

static void score_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const router *r = span->settings;
    const int64_t experts = of_output.cols;
    for (int64_t at = 0; at < of_output.rows * experts; at += experts) {
        const float *scores = span->out.data + at, *of_scores = of_output.data + at;
        const float mean = span->kernels->dot(scores, of_scores, experts);
        for (int64_t e = 0; e < experts; e++)
            of_inputs[0].data[at + e] += r->scoring == SOFTMAX   ? scores[e] * (of_scores[e] - mean)
                                         : r->scoring == SIGMOID ? of_scores[e] * scores[e] * (1 - scores[e])
                                         : scores[e] > 0
                                             ? of_scores[e] * bm_sigmoid(span->in[0].data[at + e]) / (2 * scores[e])
                                             : 0;
    }
}

const bm_op BM_OP_SCORE_EXPERTS = {"score experts", .forward = score, .backward = score_backward};

/* ---- Choosing ---- */

static void biased_scores(const bm_op_args *span, int64_t t, float *biased) {
    memcpy(biased, bm_view_at(span->in[0], t, 0), (size_t)span->in[0].cols * sizeof(float));
    if (span->constants[0])
        span->kernels->accumulate(biased, span->constants[0], 1, span->in[0].cols);
}

/* The value that the best `wanted` of `x` reach. `spare` holds `wanted` floats. */
static float threshold(const float *x, int64_t count, int64_t wanted, float *spare) {
    bm_choose_largest(x, count, wanted, spare);
    return x[(int64_t)spare[wanted - 1]];
}

/* A group's merit is the sum of its best scores. */
static void drop_groups(const router *r, float *biased, int64_t experts, float *merits, float *spare) {
    int64_t size = experts / r->groups;
    for (int64_t g = 0; g < r->groups; g++) {
        bm_choose_largest(biased + g * size, size, r->group_scores, spare);
        merits[g] = 0;
        for (int64_t i = 0; i < r->group_scores; i++)
            merits[g] += biased[g * size + (int64_t)spare[i]];
    }
    bm_choose_largest(merits, r->groups, r->groups, spare);
    for (int64_t i = r->kept_groups; i < r->groups; i++)
        for (int64_t e = 0; e < size; e++)
            biased[(int64_t)spare[i] * size + e] = -INFINITY;
}

static void choose(const bm_op_args *span) {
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
static void choose_by_block(const bm_op_args *span) {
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

static void look_up(const bm_op_args *span) {
    for (int64_t t = 0; t < span->out.rows; t++)
        memcpy(bm_view_at(span->out, t, 0), span->constants[0] + span->ids[t] * span->out.cols,
               (size_t)span->out.cols * sizeof(float));
}

static bm_op_needs choice_needs(const bm_step *step) {
    return (bm_op_needs){.scratch = 3 * step->in[0].width};
}

/* Tokens of a block depend on each other, so a sequence is one task. */
static bm_op_needs block_choice_needs(const bm_step *step) {
    return (bm_op_needs){.parts = 1, .scratch = 3 * step->in[0].width};
}

const bm_op BM_OP_CHOOSE_EXPERTS = {"choose experts", .forward = choose, .needs = choice_needs,
                                    .output = BM_CHOSEN_EXPERTS};
const bm_op BM_OP_CHOOSE_BY_BLOCK = {"choose by block", .forward = choose_by_block, .needs = block_choice_needs,
                                     .output = BM_CHOSEN_EXPERTS};
const bm_op BM_OP_LOOK_UP_EXPERTS = {"look up experts", .forward = look_up, .output = BM_CHOSEN_EXPERTS};

static bm_value chosen(bm_builder *b, const bm_router_settings *s, bm_value scores, router *r) {
    int64_t experts = scores.width;
    bm_step step = {.op = &BM_OP_CHOOSE_EXPERTS, .in = {scores}};
    if (s->table) {
        bm_operand *table = bm_constant(b, s->table, b->network->vocabulary * s->chosen);
        if (table)
            table->bound = (int32_t)experts;
        step.constants[0] = table;
        step.op = &BM_OP_LOOK_UP_EXPERTS;
        return bm_emit(b, step, s->chosen, NULL, 0);
    }
    step.constants[0] = bm_constant(b, s->choice_bias, experts);
    r->block = b->network->block;
    r->capacity = r->block ? bm_min(s->capacity, experts) : 0;
    if (r->capacity) {
        bm_insist(b, r->capacity >= s->chosen, "a block's shortlist has fewer experts than one token chooses");
        step.op = &BM_OP_CHOOSE_BY_BLOCK;
    } else if (s->groups > 1) {
        r->groups = s->groups;
        r->kept_groups = s->kept_groups;
        r->group_scores = s->group_scores;
        bm_insist(b, experts % r->groups == 0 && experts >= r->group_scores * r->groups && r->kept_groups > 0,
                  "%lld experts do not make %lld groups, of which to keep %lld", (long long)experts,
                  (long long)r->groups, (long long)r->kept_groups);
    }
    return bm_emit(b, step, s->chosen, r, sizeof *r);
}

/* ---- Shares ---- */

static float expert_scale(const bm_op_args *span, float choice) {
    return span->constants[0] ? span->constants[0][(int64_t)choice] : 1;
}

static void share(const bm_op_args *span) {
    const router *r = span->settings;
    for (int64_t t = 0; t < span->out.rows; t++) {
        float *shares = bm_view_at(span->out, t, 0), sum = 0;
        for (int64_t i = 0; i < span->out.cols; i++)
            sum += shares[i] = *bm_view_at(span->in[0], t, (int64_t)*bm_view_at(span->in[1], t, i));
        span->kernels->scale(shares, shares, r->normalised ? r->factor / (sum + 1e-20F) : r->factor, span->out.cols);
        for (int64_t i = 0; i < span->out.cols; i++)
            shares[i] *= expert_scale(span, *bm_view_at(span->in[1], t, i));
    }
}

static void share_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const router *r = span->settings;
    for (int64_t t = 0; t < of_output.rows; t++) {
        const float *of_shares = bm_view_at(of_output, t, 0), *choices = bm_view_at(span->in[1], t, 0);
        float sum = r->normalised ? 1e-20F : 1;
        for (int64_t i = 0; r->normalised && i < of_output.cols; i++)
            sum += *bm_view_at(span->in[0], t, (int64_t)choices[i]);
        float mean = r->normalised ? span->kernels->dot(of_shares, bm_view_at(span->out, t, 0), of_output.cols) : 0;
        for (int64_t i = 0; i < of_output.cols; i++)
            *bm_view_at(of_inputs[0], t, (int64_t)choices[i]) +=
                (r->factor * expert_scale(span, choices[i]) * of_shares[i] - mean) / sum;
    }
}

const bm_op BM_OP_SHARE_EXPERTS = {"share experts", .forward = share, .discrete_inputs = 1 << 1,
                                   .backward = share_backward};

static void list_router(bm_builder *b, const bm_router_settings *s, int64_t experts) {
    bm_router *listed = BM_PUSH(b->routers, b->err);
    b->failed = !listed;
    if (listed)
        *listed = (bm_router){b->layer,
                              {bm_find_weight(b, s->matrix), bm_find_weight(b, bm_suffixed(s->matrix, ".bias").text),
                               bm_find_weight(b, s->choice_bias), bm_find_weight(b, s->expert_scales)},
                              bm_find_weight(b, s->table),
                              experts,
                              s->chosen,
                              b->network->block ? s->capacity : 0,
                              s->groups,
                              s->kept_groups,
                              s->group_scores,
                              s->idle};
}

/* ---- PhiMoE's SparseMixer, as it runs outside training. A choice's share is its softmax among its rivals: the experts
 * that were not chosen before it, and whose logits are close to its own. ---- */

/* [chosen][experts]: 1 for a rival, and otherwise 0. Choices come best first. Its settings are the margin. */
static void find_rivals(const bm_op_args *span) {
    const int64_t experts = span->in[0].cols;
    const float margin = *(const float *)span->settings;
    for (int64_t t = 0; t < span->out.rows; t++)
        for (int64_t turn = 0; turn < span->in[1].cols; turn++) {
            const float *logits = bm_view_at(span->in[0], t, 0), *choices = bm_view_at(span->in[1], t, 0);
            float *rivals = bm_view_at(span->out, t, turn * experts), top = logits[(int64_t)choices[turn]];
            for (int64_t e = 0; e < experts; e++)
                rivals[e] = top - logits[e] > 2 * margin * fmaxf(fabsf(logits[e]), top) ? 0 : 1;
            for (int64_t i = 0; i <= turn; i++)
                rivals[(int64_t)choices[i]] = i == turn ? 1 : 0;
        }
}

const bm_op BM_OP_FIND_RIVALS = {"find rivals", .forward = find_rivals, .discrete_inputs = 1 << 1, .output = BM_PICKS};

/* Leaves that softmax in the scratch. */
static const float *weigh_rivals(const bm_op_args *span, int64_t t, int64_t turn) {
    const int64_t experts = span->in[0].cols;
    const float *logits = bm_view_at(span->in[0], t, 0), *rivals = bm_view_at(span->in[2], t, turn * experts);
    for (int64_t e = 0; e < experts; e++)
        span->scratch[e] = rivals[e] != 0 ? logits[e] : -INFINITY;
    bm_softmax(span->kernels, span->scratch, experts, -INFINITY);
    return span->scratch;
}

static void share_among_rivals(const bm_op_args *span) {
    for (int64_t t = 0; t < span->out.rows; t++)
        for (int64_t i = 0; i < span->out.cols; i++)
            *bm_view_at(span->out, t, i) = weigh_rivals(span, t, i)[(int64_t)*bm_view_at(span->in[1], t, i)];
}

static void rivals_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    for (int64_t t = 0; t < of_output.rows; t++)
        for (int64_t i = 0; i < of_output.cols; i++) {
            float *of_logits = bm_view_at(of_inputs[0], t, 0);
            const float pull = *bm_view_at(of_output, t, i) * *bm_view_at(span->out, t, i);
            span->kernels->accumulate(of_logits, weigh_rivals(span, t, i), -pull, span->in[0].cols);
            of_logits[(int64_t)*bm_view_at(span->in[1], t, i)] += pull;
        }
}

const bm_op BM_OP_SHARE_AMONG_RIVALS = {"share among rivals", .forward = share_among_rivals, .needs = choice_needs,
                                        .discrete_inputs = 1 << 1 | 1 << 2, .backward = rivals_backward};

static bm_value shares_by_margin(bm_builder *b, bm_value logits, bm_value choices, float margin) {
    bm_step step = {.op = &BM_OP_FIND_RIVALS, .in = {logits, choices}};
    bm_value rivals = bm_emit(b, step, choices.width * logits.width, &margin, sizeof margin);
    step = (bm_step){.op = &BM_OP_SHARE_AMONG_RIVALS, .in = {logits, choices, rivals}};
    return bm_emit(b, step, choices.width, NULL, 0);
}

/* ---- The shares of experts with no weights. Its settings are the number of the first. ---- */

static bool is_idle(const bm_op_args *span, int64_t t, int64_t i) {
    return (int64_t)*bm_view_at(span->in[1], t, i) >= *(const int64_t *)span->settings;
}

static void sum_idle(const bm_op_args *span) {
    for (int64_t t = 0; t < span->out.rows; t++) {
        span->out.data[t] = 0;
        for (int64_t i = 0; i < span->in[0].cols; i++)
            span->out.data[t] += is_idle(span, t, i) ? *bm_view_at(span->in[0], t, i) : 0;
    }
}

static void sum_idle_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    for (int64_t t = 0; t < of_output.rows; t++)
        for (int64_t i = 0; i < span->in[0].cols; i++)
            *bm_view_at(of_inputs[0], t, i) += is_idle(span, t, i) ? of_output.data[t] : 0;
}

const bm_op BM_OP_SUM_IDLE_SHARES = {"sum idle shares", .forward = sum_idle, .discrete_inputs = 1 << 1,
                                     .backward = sum_idle_backward};

/* ---- The whole ---- */

bm_routing bm_route(bm_builder *b, const bm_router_settings *settings, bm_value x, int64_t experts) {
    const int64_t first_idle = experts;
    experts += settings->idle;
    router r = {.scoring = settings->scoring, .normalised = settings->normalised, .factor = (float)settings->scale};
    int64_t count = settings->chosen;
    bm_insist(b, count <= experts, "a token cannot choose %lld of %lld experts", (long long)count, (long long)experts);
    if (b->routers && !b->failed)
        list_router(b, settings, first_idle);

    if (settings->norm)
        x = bm_scaled(b, bm_normed(b, x, settings->norm), bm_usual_scale(x.width), 1);
    bm_value logits = bm_project_biased(b, x, settings->matrix, experts, settings->bias);
    bm_value scores = bm_emit(b, (bm_step){.op = &BM_OP_SCORE_EXPERTS, .in = {logits}}, experts, &r, sizeof r);
    bm_routing routing = {.choices = chosen(b, settings, scores, &r)};
    bm_step step = {.op = &BM_OP_SHARE_EXPERTS, .in = {scores, routing.choices}};
    step.constants[0] = bm_constant(b, settings->expert_scales, experts);
    routing.shares = isnan(settings->margin)
                         ? bm_emit(b, step, count, &r, sizeof r)
                         : shares_by_margin(b, logits, routing.choices, (float)fmax(settings->margin, 0));
    if (settings->idle)
        routing.idle_share =
            bm_emit(b, (bm_step){.op = &BM_OP_SUM_IDLE_SHARES, .in = {routing.shares, routing.choices}}, 1, &first_idle,
                    sizeof first_idle);
    if (!settings->scales_input)
        return routing;
    if (count > 1 && !b->failed)
        bm_proceed(b, bm_settings_refuse("the experts for each token", "more than 1", b->err));
    routing.input_scale = routing.shares;
    step.constants[0] = NULL;
    routing.shares = bm_emit(b, step, count, &(router){.normalised = true, .factor = 1}, sizeof r);
    return routing;
}
