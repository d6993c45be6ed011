#include "engine/batch.h"

#include "engine/pass.h"
#include "engine/random.h"

#include <stdlib.h>

enum { LLADA2_MASK = 156895 }; /* its code has this constant, and its config.json does not */
enum { MASKED_ONE_IN = 4 };

bool bm_mask_token(const bm_network *network, int32_t *token, bm_error *err) {
    int64_t mask = bm_json_get_integer(network->source->text_config, "mask_token_id", LLADA2_MASK);
    if (mask < 0 || mask >= network->vocabulary)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: the mask, token %lld, is not among its %lld tokens; set mask_token_id in config.json",
                       network->source->store->path, (long long)mask, (long long)network->vocabulary);
    *token = (int32_t)mask;
    return true;
}

static void ask(bm_batch *q, int64_t position, int32_t target) {
    q->positions[q->count] = (int32_t)position;
    q->targets[q->count++] = target;
}

/* One token, at random, of every four. */
static void ask_behind_masks(bm_batch *q, int32_t mask) {
    uint64_t seed = 0;
    for (int64_t window = 0; window < q->windows * q->length; window += q->length)
        for (int64_t first = 0; first < q->length; first += MASKED_ONE_IN) {
            int64_t choices = q->length - first < MASKED_ONE_IN ? q->length - first : MASKED_ONE_IN;
            int64_t position = window + first + (int64_t)(bm_random(&seed) * (double)choices);
            ask(q, position, q->ids[position]);
            q->ids[position] = mask;
        }
}

bool bm_batch_make(bm_batch *batch, const bm_network *network, const bm_windows *windows, bm_error *err) {
    int32_t mask = 0;
    int64_t tokens = windows->count * windows->length;
    *batch = (bm_batch){.windows = windows->count, .length = windows->length};
    if (tokens > INT32_MAX)
        return bm_fail(err, BITMILL_ERROR_USAGE, "more than 2^31 tokens cannot be run at once; lower --windows");
    if (!bm_pass_check_length(network, windows->length, err) ||
        (network->block && !bm_mask_token(network, &mask, err)) ||
        !(batch->ids = bm_allocate(3 * tokens, sizeof(int32_t), err)))
        return false;
    memcpy(batch->ids, windows->ids, (size_t)tokens * sizeof(int32_t));
    batch->positions = batch->ids + tokens;
    batch->targets = batch->positions + tokens;
    if (network->block)
        ask_behind_masks(batch, mask);
    for (int64_t i = 0; !network->block && i < tokens; i++)
        if ((i + 1) % windows->length)
            ask(batch, i, windows->ids[i + 1]);
    return true;
}

void bm_batch_free(bm_batch *batch) {
    free(batch->ids);
    *batch = (bm_batch){0};
}
