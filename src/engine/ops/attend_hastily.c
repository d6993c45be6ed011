/* Attention for a hasty cache, where the time goes into reading keys and values. A part is a key head, with all its
 * query heads. Its state is its keys, [width][positions], and then its values, [positions][width], both in BF16. */
#include "engine/ops/attend.h"
#include "matrix/halves.h"

/* Of one part, in floats. */
typedef struct {
    int64_t queries, key_width, positions;
    int64_t key_words, value_words;
} sizes;

static sizes sizes_of(const bm_attention *a, int64_t capacity) {
    const int64_t key_width = a->queries.width / a->heads;
    return (sizes){a->heads / a->key_heads, key_width, bm_round_up(capacity, BM_HALVES_LANES),
                   bm_halves_words(key_width, capacity), bm_halves_words(capacity, a->value_width)};
}

/* The width of a row of the scratch, which holds a key, a query or an output. */
static int64_t row_floats(const bm_attention *a, sizes s) {
    return bm_round_up(bm_max(s.key_width, a->value_width), BM_HALVES_LANES);
}

static void remember(const bm_op_args *span, int64_t token, int64_t key_width, bm_halves keys, bm_halves values) {
    const bm_attention *a = span->settings;
    const int64_t given = a->keys.width / a->key_heads, own = key_width - a->shared_keys.width;
    const float *key = bm_view_at(span->in[KEYS], token, span->part * given);
    memcpy(span->scratch, key, (size_t)own * sizeof *key);
    if (a->shared_keys.id)
        memcpy(span->scratch + own, bm_view_at(span->in[SHARED_KEYS], token, 0),
               (size_t)a->shared_keys.width * sizeof *key);
    bm_halves_put_column(keys, span->start + token, span->scratch, key_width);
    bm_halves_put_term(values, span->start + token,
                       a->values.id ? bm_view_at(span->in[VALUES], token, span->part * a->value_width)
                                    : key + given - a->value_width,
                       a->value_width);
}

/* Columns past the position stay zero, as their keys are. */
static void weigh(const bm_op_args *span, int64_t position, bm_view logits) {
    const bm_attention *a = span->settings;
    const int64_t first = bm_first_seen(a, position);
    bm_soft_cap(bm_view_cols(logits, first, position + 1 - first), a->cap);
    for (int64_t row = 0; row < logits.rows; row++) {
        float *x = bm_view_at(logits, row, 0);
        memset(x, 0, (size_t)first * sizeof *x);
        bm_softmax(span->kernels, x + first, position + 1 - first,
                   a->sinks ? span->constants[0][span->part * logits.rows + row] : -INFINITY);
    }
}

static void attend_hastily(const bm_op_args *span) {
    const bm_attention *a = span->settings;
    const sizes s = sizes_of(a, span->capacity);
    const bm_halves keys = bm_halves_by_columns((uint32_t *)span->state, s.key_width);
    const bm_halves values = bm_halves_by_terms(keys.words + s.key_words, a->value_width);
    const bm_view rows = bm_view_of(span->scratch, s.queries, row_floats(a, s));
    const bm_view logits = bm_view_of(rows.data + rows.rows * rows.cols, s.queries, s.positions);
    for (int64_t token = 0; token < span->out.rows; token++) {
        const int64_t known = span->start + token + 1, head = span->part * s.queries;
        remember(span, token, s.key_width, keys, values);
        memset(rows.data, 0, (size_t)(rows.rows * rows.cols) * sizeof(float));
        for (int64_t i = 0; i < s.queries; i++)
            span->kernels->scale(bm_view_at(rows, i, 0), bm_view_at(span->in[QUERIES], token, (head + i) * s.key_width),
                                 a->scale, s.key_width);
        bm_halves_multiply(bm_view_cols(rows, 0, bm_round_up(s.key_width, 2)), keys,
                           bm_view_cols(logits, 0, bm_round_up(known, BM_HALVES_LANES)), values.words);
        weigh(span, known - 1, logits);
        bm_halves_multiply(bm_view_cols(logits, 0, bm_round_up(known, 2)), values,
                           bm_view_cols(rows, 0, bm_round_up(a->value_width, BM_HALVES_LANES)),
                           values.words + s.value_words); /* the next part's keys */
        for (int64_t i = 0; i < s.queries; i++)
            memcpy(bm_view_at(span->out, token, (head + i) * a->value_width), bm_view_at(rows, i, 0),
                   (size_t)a->value_width * sizeof(float));
    }
}

void bm_hasten_attention(bm_step *step, int64_t capacity) {
    static const bm_op HASTY = {"attend", .forward = attend_hastily};
    const bm_attention *a = step->settings;
    if (a->entries.id || a->picks.id || a->block)
        return;
    const sizes s = sizes_of(a, capacity);
    step->op = &HASTY;
    step->needs = (bm_op_needs){a->key_heads, s.key_words + s.value_words,
                                .scratch = s.queries * (row_floats(a, s) + s.positions)};
}
