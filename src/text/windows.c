/* Cutting a corpus into windows. They lie on a grid of whole windows, so two either coincide or share nothing. */
#include "base/quantity.h"
#include "base/sizes.h"
#include "text/corpus.h"

#include <stdlib.h>

enum { TYPICAL_TOKEN_BYTES = 4 };

int64_t bm_corpus_capacity(const bm_corpus *corpus, int64_t length) {
    return (int64_t)corpus->tokens.count / length;
}

static bool require(const bm_corpus *corpus, int64_t count, int64_t held_count, int64_t length, bm_error *err) {
    int64_t capacity = bm_corpus_capacity(corpus, length), tokens = (int64_t)corpus->tokens.count, needed = 0;
    if (count <= capacity - held_count)
        return true;
    if (!bm_checked_add(count, held_count, &needed) || !bm_checked_multiply(needed, length, &needed))
        needed = INT64_MAX;
    bm_text message = {0};
    bm_text_format(&message, "%s: too little text: it has %s tokens, and %s are needed for %s window%s of %s",
                   corpus->path, bm_show_count(tokens).text, bm_show_count(needed).text, bm_show_count(count).text,
                   count == 1 ? "" : "s", bm_show_count(length).text);
    if (held_count)
        bm_text_format(&message, " and %s more to check the result on", bm_show_count(held_count).text);
    bm_text_format(&message, "; add about %s of text",
                   bm_show_size(bm_min(needed - tokens, INT64_MAX / TYPICAL_TOKEN_BYTES) * TYPICAL_TOKEN_BYTES).text);
    if (capacity > held_count)
        bm_text_format(&message, ", or pass --windows %lld", (long long)(capacity - held_count));
    else if (tokens / (held_count + 1) >= 2)
        bm_text_format(&message, ", or pass --windows 1 --window %lld", (long long)(tokens / (held_count + 1)));
    if (bm_text_check(&message, err))
        bm_error_set(err, BITMILL_ERROR_INPUT, "%s", message.data);
    bm_text_free(&message);
    return false;
}

static bool allocate(bm_windows *windows, int64_t count, int64_t length, bm_error *err) {
    *windows = (bm_windows){bm_allocate(count * length, sizeof *windows->ids, err), 0, length};
    return windows->ids != NULL;
}

static void take(bm_windows *windows, const bm_corpus *corpus, int64_t slot) {
    memcpy(windows->ids + windows->count++ * windows->length, corpus->tokens.items + slot * windows->length,
           (size_t)windows->length * sizeof *windows->ids);
}

bool bm_corpus_first(const bm_corpus *corpus, int64_t count, int64_t length, bm_windows *windows, bm_error *err) {
    if (!require(corpus, count, 0, length, err) || !allocate(windows, count, length, err))
        return false;
    for (int64_t slot = 0; slot < count; slot++)
        take(windows, corpus, slot);
    return true;
}

enum { CALIBRATION, HELD, FURTHER, SETS };

/* Each set is spread over the slots that those before it leave. One that is NULL only takes up its slots. */
static void deal(const bm_corpus *corpus, const int64_t counts[SETS], int64_t length, bm_windows *const sets[SETS]) {
    const int64_t slots = bm_corpus_capacity(corpus, length);
    int64_t dealt[SETS] = {0};
    for (int64_t slot = 0; slot < slots; slot++) {
        int64_t place = slot, left = slots;
        for (int set = 0; set < SETS; place -= dealt[set], left -= counts[set++]) {
            const int64_t halves = 2 * dealt[set] + (set != CALIBRATION); /* of its stride, up to its next window */
            if (dealt[set] == counts[set] || place != halves * left / (2 * counts[set]))
                continue;
            if (sets[set])
                take(sets[set], corpus, slot);
            dealt[set]++;
            break;
        }
    }
}

bool bm_corpus_spread(const bm_corpus *corpus, int64_t count, int64_t held_count, int64_t length, bm_windows *windows,
                      bm_windows *held, bm_error *err) {
    if (!require(corpus, count, held_count, length, err) || !allocate(windows, count, length, err))
        return false;
    if (held && !allocate(held, held_count, length, err)) {
        free(windows->ids);
        windows->ids = NULL;
        return false;
    }
    deal(corpus, (int64_t[SETS]){count, held_count}, length, (bm_windows *[SETS]){windows, held});
    return true;
}

bool bm_corpus_further(const bm_corpus *corpus, int64_t count, int64_t held_count, int64_t length, bm_windows *further,
                       bm_error *err) {
    const int64_t further_count = bm_min(held_count, bm_corpus_capacity(corpus, length) - count - held_count);
    if (!allocate(further, further_count, length, err))
        return false;
    deal(corpus, (int64_t[SETS]){count, held_count, further_count}, length, (bm_windows *[SETS]){[FURTHER] = further});
    return true;
}
