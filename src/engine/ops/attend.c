/* softmax(q kᵀ · scale) v for one head of one sequence, a band of queries at a time. */
#include "engine/ops/attend.h"

enum { BAND = 64 }; /* queries: few enough that little is computed only to be masked */

typedef struct {
    int64_t first, end;
} range;

static range seen_from(const bm_attention *a, int64_t position, int64_t known) {
    int64_t end = a->block ? bm_min(bm_round_up(position + 1, a->block), known) : position + 1;
    return (range){bm_first_seen(a, position), end};
}

static void fill(float *x, int64_t first, int64_t end, float value) {
    for (int64_t i = first; i < end; i++)
        x[i] = value;
}

/* Masks those of the first `pools` runs of `run` logits that are not picked. `picked` holds a float for each. */
static void keep_picked(float *logits, int64_t pools, int64_t run, bm_view picks, float *picked) {
    if (pools <= picks.cols)
        return;
    fill(picked, 0, pools, 0);
    for (int64_t i = 0; i < picks.cols; i++)
        picked[(int64_t)picks.data[i]] = 1;
    for (int64_t i = 0; i < pools; i++)
        if (picked[i] == 0)
            fill(logits, i * run, (i + 1) * run, -INFINITY);
}

/* `logits` are those of the tokens in `band`, then those of entries. */
static void weigh(const bm_op_args *span, int64_t token, range band, bm_view logits, float *spare) {
    const bm_attention *a = span->settings;
    int64_t position = span->start + token, tokens = band.end - band.first;
    range seen = seen_from(a, position, span->in[KEYS].rows);
    fill(logits.data, 0, seen.first - band.first, -INFINITY);
    fill(logits.data, seen.end - band.first, tokens, -INFINITY);
    int64_t pools = a->pool ? (position + 1) / a->pool : 0;
    if (a->entries.id)
        fill(logits.data, tokens + pools, logits.cols, -INFINITY);
    if (a->picks.id)
        keep_picked(logits.data + (a->entries.id ? tokens : 0), pools, a->entries.id ? 1 : a->pool,
                    bm_view_rows(span->in[PICKS], token, 1), spare);
    bm_softmax(span->kernels, logits.data, logits.cols, a->sinks ? span->constants[0][span->part] : -INFINITY);
}

static bm_view head_of(bm_view all, int64_t head, int64_t heads) {
    return bm_view_cols(all, head * (all.cols / heads), all.cols / heads);
}

/* One head's share of the inputs, or of their gradients, for a band of queries. */
typedef struct {
    range tokens;    /* that any of them sees */
    bm_view q, k, v; /* [queries or tokens][width]; `k` lacks the end that all heads share */
    bm_view shared;  /* [tokens][that end], or empty */
    bm_view entries; /* [finished pools][width], or empty */
} head_band;

static head_band cut_band(const bm_op_args *span, const bm_view in[BM_STEP_INPUTS], int64_t first, int64_t count) {
    const bm_attention *a = span->settings;
    int64_t known = in[KEYS].rows, key_head = span->part / (a->heads / a->key_heads);
    int64_t last = span->start + first + count - 1, pools = a->entries.id ? (last + 1) / a->pool : 0;
    range band = {seen_from(a, span->start + first, known).first, seen_from(a, last, known).end};
    int64_t tokens = band.end - band.first;

    head_band h = {band, .q = head_of(bm_view_rows(in[QUERIES], first, count), span->part, a->heads)};
    bm_view k = head_of(bm_view_rows(in[KEYS], band.first, tokens), key_head, a->key_heads);
    h.k = bm_view_cols(k, 0, h.q.cols - a->shared_keys.width);
    h.v = a->values.id ? head_of(bm_view_rows(in[VALUES], band.first, tokens), key_head, a->key_heads)
                       : bm_view_cols(k, k.cols - a->value_width, a->value_width);
    if (a->shared_keys.id)
        h.shared = bm_view_rows(in[SHARED_KEYS], band.first, tokens);
    if (pools)
        h.entries = bm_pooled_entries(in[ENTRIES], a->pool, pools);
    return h;
}

/* [queries][tokens, then entries], at the start of the scratch. */
static bm_view find_logits(const bm_op_args *span, const head_band *h) {
    const bm_attention *a = span->settings;
    bm_view logits = bm_view_of(span->scratch, h->q.rows, h->k.rows + h->entries.rows);
    bm_view on_tokens = bm_view_cols(logits, 0, h->k.rows);
    bm_multiply(NULL, a->scale, bm_view_cols(h->q, 0, h->k.cols), bm_view_transpose(h->k), 0, on_tokens);
    if (h->shared.cols)
        bm_multiply(NULL, a->scale, bm_view_cols(h->q, h->k.cols, h->shared.cols), bm_view_transpose(h->shared), 1,
                    on_tokens);
    if (h->entries.rows)
        bm_multiply(NULL, a->scale, h->q, bm_view_transpose(h->entries), 0,
                    bm_view_cols(logits, h->k.rows, h->entries.rows));
    bm_soft_cap(logits, a->cap);
    return logits;
}

/* The attention that each query pays, in their place. */
static bm_view find_weights(const bm_op_args *span, const head_band *h, int64_t first) {
    bm_view logits = find_logits(span, h);
    for (int64_t t = 0; t < logits.rows; t++)
        weigh(span, first + t, h->tokens, bm_view_rows(logits, t, 1), span->scratch + logits.rows * logits.cols);
    return logits;
}

static void attend(const bm_op_args *span) {
    const bm_attention *a = span->settings;
    for (int64_t first = 0; first < span->out.rows; first += BAND) {
        head_band h = cut_band(span, span->in, first, bm_min(BAND, span->out.rows - first));
        bm_view weights = find_weights(span, &h, first);
        bm_view out = head_of(bm_view_rows(span->out, first, h.q.rows), span->part, a->heads);
        bm_multiply(NULL, 1, bm_view_cols(weights, 0, h.k.rows), h.v, 0, out);
        if (h.entries.rows)
            bm_multiply(NULL, 1, bm_view_cols(weights, h.k.rows, h.entries.rows), h.entries, 1, out);
    }
}

/* ---- Backward. The weights are found again, a band at a time. ---- */

/* For out = weights values: sets the gradient of the weights, and adds to that of the values. */
static void mix_backward(bm_view of_out, bm_view weights, bm_view values, bm_view of_weights, bm_view of_values) {
    bm_multiply(NULL, 1, of_out, bm_view_transpose(values), 0, of_weights);
    bm_multiply(NULL, 1, bm_view_transpose(weights), of_out, 1, of_values);
}

/* For logits = scale q kᵀ, with the columns of the queries from `first`: adds to the gradients of both. */
static void match_backward(float scale, bm_view of_logits, const head_band *h, const head_band *of, int64_t first,
                           bm_view k, bm_view of_k) {
    bm_multiply(NULL, scale, of_logits, k, 1, bm_view_cols(of->q, first, k.cols));
    bm_multiply(NULL, scale, bm_view_transpose(of_logits), bm_view_cols(h->q, first, k.cols), 1, of_k);
}

/* The logits take the weights' place once more. */
static void cap_backward(const bm_op_args *span, const head_band *h, bm_view of_logits) {
    const bm_attention *a = span->settings;
    const float *capped = find_logits(span, h).data;
    for (int64_t i = 0; i < of_logits.rows * of_logits.cols; i++)
        of_logits.data[i] *= bm_soft_cap_slope(capped[i], a->cap);
}

static void attend_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_attention *a = span->settings;
    for (int64_t first = 0; first < of_output.rows; first += BAND) {
        int64_t count = bm_min(BAND, of_output.rows - first);
        head_band h = cut_band(span, span->in, first, count), of = cut_band(span, of_inputs, first, count);
        int64_t tokens = h.k.rows, pools = h.entries.rows;
        bm_view of_out = head_of(bm_view_rows(of_output, first, count), span->part, a->heads);
        bm_view weights = find_weights(span, &h, first);
        bm_view of_logits = bm_view_of(weights.data + count * weights.cols, count, weights.cols);
        bm_view of_tokens = bm_view_cols(of_logits, 0, tokens), of_pools = bm_view_cols(of_logits, tokens, pools);

        mix_backward(of_out, bm_view_cols(weights, 0, tokens), h.v, of_tokens, of.v);
        if (pools)
            mix_backward(of_out, bm_view_cols(weights, tokens, pools), h.entries, of_pools, of.entries);
        for (int64_t t = 0; t < count; t++) /* a sink has no value, and so adds nothing */
            bm_softmax_backward(span->kernels, bm_view_at(weights, t, 0), bm_view_at(of_logits, t, 0), weights.cols);
        if (a->cap != 0)
            cap_backward(span, &h, of_logits);
        match_backward(a->scale, of_tokens, &h, &of, 0, h.k, of.k);
        if (h.shared.cols)
            match_backward(a->scale, of_tokens, &h, &of, h.k.cols, h.shared, of.shared);
        if (pools)
            match_backward(a->scale, of_pools, &h, &of, 0, h.entries, of.entries);
    }
}

/* A band's logits, for tokens and for entries, and the marks of one token's picks; backward, their gradient too. */
static bm_op_needs attention_needs(const bm_step *step) {
    const bm_attention *a = step->settings;
    int64_t logits = a->entries.id ? 2 * BAND : BAND;
    return (bm_op_needs){.parts = a->heads,
                         .scratch_per_position = logits + 1,
                         .separate_runs = a->shared_keys.id || a->entries.id ? 1 : a->key_heads,
                         .backward_scratch_per_position = logits};
}

const bm_op BM_OP_ATTEND = {"attend",
                            .forward = attend,
                            .backward = attend_backward,
                            .needs = attention_needs,
                            .hasten = bm_hasten_attention,
                            .history = 1 << KEYS | 1 << VALUES | 1 << SHARED_KEYS | 1 << ENTRIES,
                            .discrete_inputs = 1 << PICKS};

float bm_usual_scale(int64_t head_width) {
    return 1 / sqrtf((float)head_width);
}

bm_value bm_attend(bm_builder *b, bm_attention attention) {
    const bm_attention *a = &attention;
    bm_insist(b, a->heads % a->key_heads == 0, "%lld query heads cannot share %lld key heads", (long long)a->heads,
              (long long)a->key_heads);
    bm_step step = {.op = &BM_OP_ATTEND,
                    .in = {a->queries, a->keys, a->values, a->shared_keys, a->entries, a->picks},
                    .constants = {a->sinks}};
    return bm_emit(b, step, a->heads * a->value_width, a, sizeof *a);
}
