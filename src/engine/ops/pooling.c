/* Pooling tokens into entries, and the lightning indexer that picks among them (DeepSeek-V3.2 and V4). */
#include "engine/ops/ops.h"

#include <math.h>

typedef struct {
    int64_t pool;
    bool overlap;
} pooling;

/* The first token of the entry whose pool ends before position `end`, and where token `t` holds its channel `c`. */
static int64_t first_member(const pooling *p, int64_t end) {
    return end - (p->overlap && end > p->pool ? 2 : 1) * p->pool;
}

static int64_t column_of(const bm_op_args *span, int64_t end, int64_t t, int64_t c) {
    const pooling *p = span->settings;
    return p->overlap && t >= end - p->pool ? span->out.cols + c : c;
}

/* One channel of that entry. It leaves the members' weights at the start of the scratch. */
static float pool_channel(const bm_op_args *span, int64_t end, int64_t c) {
    const pooling *p = span->settings;
    bm_view values = span->in[0], gates = span->in[1];
    int64_t first = first_member(p, end);
    float *weights = span->scratch, *members = weights + 2 * p->pool;
    for (int64_t t = first; t < end; t++) {
        int64_t column = column_of(span, end, t, c);
        weights[t - first] = *bm_view_at(gates, t, column) + span->constants[0][t % p->pool * gates.cols + column];
        members[t - first] = *bm_view_at(values, t, column);
    }
    bm_softmax(span->kernels, weights, end - first, -INFINITY);
    return span->kernels->dot(weights, members, end - first);
}

static void pool_tokens(const bm_op_args *span) {
    const pooling *p = span->settings;
    memset(span->out.data, 0, (size_t)(span->out.rows * span->out.cols) * sizeof(float));
    for (int64_t t = 0; t < span->out.rows; t++)
        for (int64_t c = 0; (span->start + t + 1) % p->pool == 0 && c < span->out.cols; c++)
            *bm_view_at(span->out, t, c) = pool_channel(span, span->start + t + 1, c);
}

static bm_op_needs pooling_needs(const bm_step *step) {
    const pooling *p = step->settings;
    return (bm_op_needs){.scratch = 4 * p->pool};
}

static void pool_tokens_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const pooling *p = span->settings;
    for (int64_t end = p->pool; end <= of_output.rows; end += p->pool)
        for (int64_t c = 0, first = first_member(p, end); c < of_output.cols; c++) {
            float entry = pool_channel(span, end, c);
            for (int64_t t = first; t < end; t++) {
                int64_t column = column_of(span, end, t, c);
                float pull = span->scratch[t - first] * *bm_view_at(of_output, end - 1, c);
                *bm_view_at(of_inputs[0], t, column) += pull;
                *bm_view_at(of_inputs[1], t, column) += pull * (*bm_view_at(span->in[0], t, column) - entry);
            }
        }
}

const bm_op BM_OP_POOL_TOKENS = {"pool tokens", .forward = pool_tokens, .needs = pooling_needs,
                                 .history = 1 << 0 | 1 << 1, .backward = pool_tokens_backward};

bm_value bm_pool_tokens(bm_builder *b, bm_value values, bm_value gates, const char *position_bias, int64_t pool,
                        bool overlap) {
    bm_step step = {.op = &BM_OP_POOL_TOKENS,
                    .in = {values, gates},
                    .constants = {bm_constant(b, position_bias, pool * gates.width)}};
    const int64_t width = overlap ? values.width / 2 : values.width;
    bm_hold(b, (bm_cache_part){BM_CACHE_ENTRIES, {1, width}, .pool = pool});
    bm_hold(b, (bm_cache_part){BM_CACHE_INPUTS, {1, pool * (values.width + gates.width)}, .pool = pool});
    return bm_emit(b, step, width, &(pooling){pool, overlap}, sizeof(pooling));
}

static void pick_pools(const bm_op_args *span) {
    const pooling *p = span->settings;
    bm_view queries = span->in[0], weights = span->in[1], entries = span->in[2];
    int64_t heads = weights.cols, wanted = span->out.cols;
    for (int64_t t = 0; t < span->out.rows; t++) {
        int64_t pools = (span->start + t + 1) / p->pool;
        float *picks = bm_view_at(span->out, t, 0);
        if (pools <= wanted) {
            for (int64_t i = 0; i < wanted; i++)
                picks[i] = i < pools ? (float)i : -1;
            continue;
        }
        bm_view matches = bm_view_of(span->scratch, heads, pools);
        bm_view scores = bm_view_of(span->scratch + heads * pools, 1, pools);
        bm_multiply(NULL, 1, bm_view_of(bm_view_at(queries, t, 0), heads, entries.cols),
                    bm_view_transpose(bm_pooled_entries(entries, p->pool, pools)), 0, matches);
        for (int64_t i = 0; i < heads * pools; i++)
            matches.data[i] = matches.data[i] < 0 ? 0 : matches.data[i];
        bm_multiply(NULL, 1, bm_view_rows(weights, t, 1), matches, 0, scores);
        bm_choose_largest(scores.data, pools, wanted, picks);
    }
}

/* For each pool, a match for each head and a score. */
static bm_op_needs picking_needs(const bm_step *step) {
    const pooling *p = step->settings;
    return (bm_op_needs){.scratch_per_position = bm_ceil_div(step->in[1].width + 1, p->pool)};
}

const bm_op BM_OP_PICK_POOLS = {"pick pools", .forward = pick_pools, .needs = picking_needs, .history = 1 << 2,
                                .output = BM_PICKS};

bm_value bm_pick_pools(bm_builder *b, bm_value queries, bm_value weights, bm_value entries, int64_t pool,
                       int64_t count) {
    bm_step step = {.op = &BM_OP_PICK_POOLS, .in = {queries, weights, entries}};
    return bm_emit(b, step, count, &(pooling){.pool = pool}, sizeof(pooling));
}
