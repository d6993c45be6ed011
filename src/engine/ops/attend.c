/* softmax(q kᵀ · scale) v for one head of one sequence, a band of queries at a time. */
#include "engine/ops/ops.h"

#include <math.h>

enum { QUERIES, KEYS, VALUES, SHARED_KEYS, ENTRIES, PICKS };
enum { BAND = 64 }; /* queries: few enough that little is computed only to be masked */

typedef struct {
    int64_t first, end;
} range;

static range seen_from(const bm_attention *a, int64_t position, int64_t known) {
    int64_t end = a->block ? bm_min(bm_round_up(position + 1, a->block), known) : position + 1;
    return (range){a->window ? bm_max(position + 1 - a->window, 0) : 0, end};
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

static void attend_band(const bm_op_args *span, int64_t first, int64_t count) {
    const bm_attention *a = span->settings;
    int64_t known = span->in[KEYS].rows, key_head = span->part / (a->heads / a->key_heads);
    int64_t last = span->start + first + count - 1;
    range band = {seen_from(a, span->start + first, known).first, seen_from(a, last, known).end};
    int64_t tokens = band.end - band.first, pools = a->entries.id ? (last + 1) / a->pool : 0;

    bm_view q = head_of(bm_view_rows(span->in[QUERIES], first, count), span->part, a->heads);
    bm_view k = head_of(bm_view_rows(span->in[KEYS], band.first, tokens), key_head, a->key_heads);
    bm_view v = a->values.id ? head_of(bm_view_rows(span->in[VALUES], band.first, tokens), key_head, a->key_heads)
                             : bm_view_cols(k, k.cols - a->value_width, a->value_width);
    bm_view out = head_of(bm_view_rows(span->out, first, count), span->part, a->heads);
    bm_view logits = bm_view_of(span->scratch, count, tokens + pools);
    bm_view of_tokens = bm_view_cols(logits, 0, tokens), of_entries = bm_view_cols(logits, tokens, pools);
    bm_view entries = {0};

    int64_t shared = a->shared_keys.width, own = q.cols - shared;
    bm_multiply(NULL, a->scale, bm_view_cols(q, 0, own), bm_view_transpose(bm_view_cols(k, 0, own)), 0, of_tokens);
    if (shared)
        bm_multiply(NULL, a->scale, bm_view_cols(q, own, shared),
                    bm_view_transpose(bm_view_rows(span->in[SHARED_KEYS], band.first, tokens)), 1, of_tokens);
    if (pools) {
        entries = bm_pooled_entries(span->in[ENTRIES], a->pool, pools);
        bm_multiply(NULL, a->scale, q, bm_view_transpose(entries), 0, of_entries);
    }
    for (int64_t t = 0; t < count; t++)
        weigh(span, first + t, band, bm_view_rows(logits, t, 1), span->scratch + count * logits.cols);
    bm_multiply(NULL, 1, of_tokens, v, 0, out);
    if (pools)
        bm_multiply(NULL, 1, of_entries, entries, 1, out);
}

static void attend(const bm_op_args *span) {
    for (int64_t first = 0; first < span->out.rows; first += BAND)
        attend_band(span, first, bm_min(BAND, span->out.rows - first));
}

/* A band's logits, for tokens and for entries, and the marks of one token's picks. */
static bm_op_needs attention_needs(const bm_step *step) {
    const bm_attention *a = step->settings;
    return (bm_op_needs){.parts = a->heads, .scratch_per_position = (a->entries.id ? 2 * BAND : BAND) + 1};
}

const bm_op BM_OP_ATTEND = {"attend", .forward = attend, .needs = attention_needs,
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
