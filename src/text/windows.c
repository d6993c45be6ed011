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

/* ---- Shares ---- */

enum { CALIBRATION, HELD, FURTHER, SETS };

/* The slots of the grid whose middle lies in one part of the corpus, and how many of them each set takes. */
typedef struct share {
    int64_t first, slots, spare;
    int64_t counts[SETS];
} share;

static bool account_for_parts(const bm_corpus *corpus, const share *shares, int64_t count, int64_t length,
                              bm_error *err) {
    const bool all = count == bm_corpus_capacity(corpus, length);
    int64_t start = 0;
    if (corpus->used)
        corpus->used->count = 0;
    for (size_t i = 0; i < corpus->parts.count; start = corpus->parts.items[i++].end) {
        const bm_corpus_part *part = &corpus->parts.items[i];
        if (part->end == start)
            continue;
        if (!shares[i].counts[CALIBRATION] && !(all && start < count * length))
            bm_warn(corpus->observer, "%s gives none of the windows: %s", part->path,
                    shares[i].slots ? "there are fewer --windows than texts" : "it is shorter than one");
        else if (corpus->used && !bm_names_add(corpus->used, part->path, err))
            return false;
    }
    return true;
}

/* Each set in turn goes round the parts that have slots left. The corpus has enough for all. Release with free(). */
static share *share_out(const bm_corpus *corpus, const int64_t counts[SETS], int64_t length, bm_error *err) {
    const size_t parts = corpus->parts.count;
    share *shares = bm_allocate_zeroed((int64_t)parts, sizeof *shares, err);
    int64_t first = 0;
    for (size_t i = 0; shares && i < parts; first += shares[i++].slots) {
        const int64_t end =
            bm_min((corpus->parts.items[i].end + length / 2) / length, bm_corpus_capacity(corpus, length));
        shares[i] = (share){first, end - first, end - first, {0}};
    }
    for (int set = 0; shares && set < SETS; set++)
        for (int64_t left = counts[set], i = 0; left > 0; i = i + 1 < (int64_t)parts ? i + 1 : 0) {
            const bool gives = shares[i].spare > 0;
            shares[i].counts[set] += gives;
            shares[i].spare -= gives;
            left -= gives;
        }
    return shares;
}

bool bm_corpus_first(const bm_corpus *corpus, int64_t count, int64_t length, bm_windows *windows, bm_error *err) {
    share *shares =
        require(corpus, count, 0, length, err) ? share_out(corpus, (int64_t[SETS]){count}, length, err) : NULL;
    const bool ok =
        shares && account_for_parts(corpus, shares, count, length, err) && allocate(windows, count, length, err);
    for (size_t i = 0; ok && i < corpus->parts.count; i++)
        for (int64_t slot = 0; slot < shares[i].counts[CALIBRATION]; slot++)
            take(windows, corpus, shares[i].first + slot);
    free(shares);
    return ok;
}

/* Each set is spread over the slots that those before it leave. One that is NULL only takes up its slots. */
static void deal_share(const bm_corpus *corpus, const share *part, bm_windows *const sets[SETS]) {
    const int64_t *counts = part->counts;
    int64_t dealt[SETS] = {0};
    for (int64_t slot = 0; slot < part->slots; slot++) {
        int64_t place = slot, left = part->slots;
        for (int set = 0; set < SETS; place -= dealt[set], left -= counts[set++]) {
            const int64_t halves = 2 * dealt[set] + (set != CALIBRATION); /* of its stride, up to its next window */
            if (dealt[set] == counts[set] || place != halves * left / (2 * counts[set]))
                continue;
            if (sets[set])
                take(sets[set], corpus, part->first + slot);
            dealt[set]++;
            break;
        }
    }
}

/* On failure, no set has anything to free. */
static bool deal(const bm_corpus *corpus, const int64_t counts[SETS], int64_t length, bm_windows *const sets[SETS],
                 bm_error *err) {
    share *shares = share_out(corpus, counts, length, err);
    const bool ok =
        shares && (!sets[CALIBRATION] || account_for_parts(corpus, shares, counts[CALIBRATION], length, err));
    int made = 0;
    while (ok && made < SETS && (!sets[made] || allocate(sets[made], counts[made], length, err)))
        made++;
    for (size_t i = 0; made == SETS && i < corpus->parts.count; i++)
        deal_share(corpus, &shares[i], sets);
    for (int set = 0; made < SETS && set < made; set++)
        if (sets[set]) {
            free(sets[set]->ids);
            sets[set]->ids = NULL;
        }
    free(shares);
    return made == SETS;
}

bool bm_corpus_spread(const bm_corpus *corpus, int64_t count, int64_t held_count, int64_t length, bm_windows *windows,
                      bm_windows *held, bm_error *err) {
    return require(corpus, count, held_count, length, err) &&
           deal(corpus, (int64_t[SETS]){count, held_count}, length, (bm_windows *[SETS]){windows, held}, err);
}

bool bm_corpus_further(const bm_corpus *corpus, int64_t count, int64_t held_count, int64_t length, bm_windows *further,
                       bm_error *err) {
    const int64_t further_count = bm_min(held_count, bm_corpus_capacity(corpus, length) - count - held_count);
    return deal(corpus, (int64_t[SETS]){count, held_count, further_count}, length,
                (bm_windows *[SETS]){[FURTHER] = further}, err);
}
