#include "engine/generate.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "engine/batch.h"
#include "engine/head.h"
#include "engine/packed.h"
#include "engine/pass.h"
#include "engine/random.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum { SAMPLE_TOKENS = 256 }; /* more and shorter samples vary more, and share each reading of the weights */

/* A batch of sequences that grow together. */
typedef struct {
    const bm_network *network;
    int64_t sequences;
    int64_t longest_feed, logit_rows; /* the most tokens of a sequence in one pass, and the most logits wanted of it */
    bm_cache cache;
    bool packs;               /* its matrices, for 8-bit products */
    bm_simulation simulation; /* empty for calibration text, which the unquantized activations serve best */
    bm_workspace space;
    bm_loader loader;
    float *logits; /* [sequences * logit_rows][vocabulary] */
} writer;

static int64_t own_floats(const writer *w) {
    return bm_cache_floats(w->network, w->sequences, &w->cache) + w->sequences * w->logit_rows * w->network->vocabulary;
}

/* More than the activations of one new token a sequence take. They must not lose their room to weights. */
static int64_t activation_bytes(const writer *w) {
    int64_t widest = 0;
    for (int32_t s = 0; s < w->network->stage_count; s++) {
        int64_t width = w->network->hidden;
        for (size_t i = 0; i < w->network->stages[s].steps.count; i++)
            width += w->network->stages[s].steps.items[i].out.width;
        widest = bm_max(widest, width);
    }
    return 2 * widest * w->sequences * w->logit_rows * (int64_t)sizeof(float);
}

static int64_t reserve_of(writer *w, const bm_machine *machine) {
    bm_pass sizes = {
        .sequences = w->sequences, .length = w->longest_feed, .cache = &w->cache, .simulation = &w->simulation};
    return bm_pass_bytes(w->network, machine, &sizes) + own_floats(w) * (int64_t)sizeof(float) +
           (w->packs ? bm_packing_bytes(w->network, w->sequences) : 0);
}

static bool open_writer(writer *w, const bm_machine *machine, bm_error *err) {
    if (!bm_pass_check_length(w->network, w->cache.capacity, err) ||
        !bm_workspace_open(&w->space, machine, reserve_of(w, machine), "running this model", err))
        return false;
    w->space.device =
        bm_cpu_device(machine->pool, machine->kernels); /* a few tokens are not worth sending a matrix to a GPU */
    w->space.products = w->packs ? BM_I8 : BM_F32;
    if (!bm_loader_open(&w->loader, w->network, &w->space, true, err) ||
        !(w->logits = bm_take(&w->space, own_floats(w), err)))
        return false;
    w->loader.left_free = activation_bytes(w);
    w->cache.memory = w->logits + w->sequences * w->logit_rows * w->network->vocabulary;
    return true;
}

static void close_writer(writer *w) {
    bm_give(&w->space, w->logits);
    bm_loader_close(&w->loader);
    bm_workspace_close(&w->space);
    bm_simulation_close(&w->simulation);
}

static bool check_finite(const writer *w, int64_t rows, bm_error *err) {
    return bm_all_within(-FLT_MAX, FLT_MAX, w->logits, (size_t)(rows * w->network->vocabulary)) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: its logits are not finite, so its weights or scales are damaged; try bitmill check",
                   w->network->source->store->path);
}

/* Runs `length` more tokens of each sequence from `position`, and takes the logits of the last `wanted` rows. */
static bool feed(writer *w, const int32_t *ids, int64_t position, int64_t length, int64_t wanted, bm_error *err) {
    w->cache.position = position;
    bm_pass pass = {&w->loader, ids, w->sequences, length, .cache = &w->cache, .simulation = &w->simulation};
    bm_tape last = {0};
    bool ok = bm_pass_run(&pass, err) && bm_tape_tail(&last, pass.state, wanted, err) &&
              (!wanted || bm_head_logits(&w->loader, &last, w->logits, err)) && check_finite(w, wanted, err);
    bm_tape_close(&last);
    bm_pass_end(&pass);
    return ok;
}

/* ---- The likeliest continuation ---- */

static int32_t likeliest(const bm_kernels *kernels, const float *logits, int64_t vocabulary) {
    int32_t best = 0;
    for (float top = kernels->largest(logits, vocabulary); logits[best] != top;)
        best++;
    return best;
}

static bool is_among(int32_t id, const bm_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] == id)
            return true;
    return false;
}

/* Settles the open place of the block about which the model is surest. `open` has an item for each. */
static void settle_surest(writer *w, int32_t *block, bool *open, int32_t mask) {
    const bm_kernels *kernels = w->space.machine->kernels;
    int64_t vocabulary = w->network->vocabulary, surest = -1;
    int32_t token = 0;
    float least_sum = INFINITY;
    for (int64_t i = 0; i < w->network->block; i++) {
        float *logits = w->logits + i * vocabulary;
        if (!open[i])
            continue;
        logits[mask] = -INFINITY;
        int32_t best = likeliest(kernels, logits, vocabulary);
        float sum = kernels->exponentiate(logits, logits, logits[best], vocabulary);
        if (surest < 0 || sum < least_sum)
            surest = i, token = best, least_sum = sum;
    }
    if (surest >= 0) {
        block[surest] = token;
        open[surest] = false;
    }
}

/* Fills the rest of the block in which position `known` lies. The cache holds the tokens before `*cached`. */
static bool fill_block(writer *w, int32_t *ids, int64_t known, int64_t *cached, int32_t mask, bm_error *err) {
    int64_t size = w->network->block, first = bm_round_down(known, size);
    bool *open = bm_allocate_zeroed(size, sizeof *open, err);
    bool ok = open && (*cached == first || feed(w, ids + *cached, *cached, first - *cached, 0, err));
    *cached = first;
    for (int64_t i = known; ok && i < first + size; i++) {
        ids[i] = mask;
        open[i - first] = true;
    }
    for (int64_t i = known; ok && i < first + size; i++)
        if ((ok = feed(w, ids + first, first, size, size, err)))
            settle_surest(w, ids + first, open, mask);
    free(open);
    return ok;
}

static bool extend(writer *w, int32_t *ids, bm_tokens *tokens, int64_t end, const bm_tokens *stops, bm_error *err) {
    bm_observer *observer = w->space.machine->observer;
    int64_t size = w->network->block, cached = 0, filled = (int64_t)tokens->count;
    int32_t mask = 0;
    if (size && !bm_mask_token(w->network, &mask, err))
        return false;
    bm_progress_start(observer, "writing", "tokens", end - filled);
    for (int64_t at = filled; at < end; at++) {
        if (at == filled && size) {
            if (!fill_block(w, ids, at, &cached, mask, err))
                return false;
            filled = cached + size;
        } else if (at == filled) {
            if (!feed(w, ids + cached, cached, at - cached, 1, err))
                return false;
            cached = at;
            ids[filled++] = likeliest(w->space.machine->kernels, w->logits, w->network->vocabulary);
        }
        if (!bm_tokens_append(tokens, ids[at], err) || !bm_progress_add(observer, 1, err))
            return false;
        if (is_among(ids[at], stops))
            break;
    }
    return true;
}

bool bm_continue(const bm_network *network, const bm_machine *machine, bm_tokens *tokens, int64_t most,
                 const bm_tokens *stops, bm_error *err) {
    int64_t prompt = (int64_t)tokens->count, size = bm_max(network->block, 1);
    writer w = {network, 1, bm_max(prompt, size), size, .cache.capacity = bm_round_up(prompt + most, size)};
    int32_t *ids = bm_allocate(w.cache.capacity, sizeof *ids, err);
    if (ids)
        memcpy(ids, tokens->items, (size_t)prompt * sizeof *ids);
    bool ok = ids && bm_simulation_open(&w.simulation, network->source, machine->kernels, err) &&
              open_writer(&w, machine, err) && extend(&w, ids, tokens, prompt + most, stops, err);
    close_writer(&w);
    free(ids);
    return ok;
}

/* ---- Samples ---- */

typedef struct {
    writer *writer;
    int32_t *latest; /* [sequences] */
    int64_t position;
} drawing;

static uint64_t seed_of(int64_t sequence, int64_t position) {
    return (uint64_t)sequence << 32 | (uint64_t)position;
}

static bool draw(void *context, int64_t sequence, int worker, bm_error *err) {
    (void)worker, (void)err;
    const drawing *work = context;
    const bm_kernels *kernels = work->writer->space.machine->kernels;
    int64_t vocabulary = work->writer->network->vocabulary;
    float *masses = work->writer->logits + sequence * vocabulary;
    int32_t drawn = likeliest(kernels, masses, vocabulary); /* stands if rounding lets the walk below run off the end */
    uint64_t seed = seed_of(sequence, work->position);
    double left = bm_random(&seed) * kernels->exponentiate(masses, masses, masses[drawn], vocabulary);
    for (int32_t id = 0; id < vocabulary && left >= 0; id++)
        if ((left -= masses[id]) < 0)
            drawn = id;
    work->latest[sequence] = drawn;
    return true;
}

static int32_t first_token(int64_t sequence, int64_t vocabulary, const bm_tokenizer *tokenizer) {
    uint64_t seed = seed_of(sequence, 0);
    int32_t id = 0;
    for (int tries = 0; !tries || (tokenizer && bm_tokenizer_is_special(tokenizer, id) && tries < 100); tries++)
        id = (int32_t)(bm_random(&seed) * (double)vocabulary);
    return id;
}

/* Where a sequence stands in a prompt. Past its end, the model is answering. */
typedef struct {
    size_t prompt, token;
} cue;

/* Of every two sequences one answers prompts, the next whenever an answer has ended. `cues` has an item for each two.
 */
static void put_prompts(const drawing *work, const bm_prompts *prompts, const int32_t *ids, cue *cues) {
    const size_t answering = (size_t)bm_ceil_div(work->writer->sequences, 2);
    for (size_t i = 0; prompts->list.count && i < answering; i++) {
        cue *at = &cues[i];
        if (!work->position)
            *at = (cue){i % prompts->list.count, 0};
        else if (at->token > prompts->list.items[at->prompt].count &&
                 is_among(ids[2 * (int64_t)i * work->writer->cache.capacity + work->position - 1], &prompts->stops))
            *at = (cue){(at->prompt + answering) % prompts->list.count, 0};
        const bm_tokens *prompt = &prompts->list.items[at->prompt];
        if (at->token++ < prompt->count)
            work->latest[2 * i] = prompt->items[at->token - 1];
    }
}

/* `ids` is [sequences][capacity], and then room for one more token of each. */
static bool write_samples(writer *w, const bm_tokenizer *tokenizer, const bm_prompts *prompts, cue *cues, int32_t *ids,
                          bm_error *err) {
    const bm_machine *machine = w->space.machine;
    int64_t length = w->cache.capacity;
    drawing work = {w, ids + w->sequences * length, 0};
    for (int64_t s = 0; s < w->sequences; s++)
        work.latest[s] = first_token(s, w->network->vocabulary, tokenizer);
    bm_progress_start(machine->observer, "writing calibration text", "tokens", w->sequences * length);
    if (!bm_preload_factors(&w->loader, err))
        return false;
    for (; work.position < length; work.position++) {
        if (work.position && (!feed(w, work.latest, work.position - 1, 1, w->sequences, err) ||
                              !bm_pool_run(machine->pool, w->sequences, draw, &work, err)))
            return false;
        put_prompts(&work, prompts, ids, cues);
        for (int64_t s = 0; s < w->sequences; s++)
            ids[s * length + work.position] = work.latest[s];
        if (!bm_progress_add(machine->observer, w->sequences, err))
            return false;
    }
    return true;
}

int64_t bm_sample_length(int64_t window) {
    return bm_ceil_div(window, bm_ceil_div(window, SAMPLE_TOKENS));
}

static writer sample_writer(const bm_network *network, bm_sampling sampling) {
    int64_t sample = bm_sample_length(sampling.length),
            sequences = bm_ceil_div(sampling.count * sampling.length, sample);
    return (writer){
        network, sequences, 1, 1, .cache = {.capacity = sample, .hasty = !sampling.exact}, .packs = !sampling.exact};
}

bool bm_check_sampling(const bm_network *network, const bm_machine *machine, bm_sampling sampling, int64_t afterwards,
                       bm_error *err) {
    const char *path = network->source->store->path;
    if (network->block)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: a diffusion model is too slow at writing its own calibration text; pass --text FILE", path);
    writer w = sample_writer(network, sampling);
    int64_t weights = w.packs ? bm_packed_network_bytes(network) : network->floats * (int64_t)sizeof(float);
    int64_t needed =
        bm_max(bm_workspace_bytes(machine, reserve_of(&w, machine) + weights + activation_bytes(&w)), afterwards);
    if (needed > bm_machine_room(machine))
        return bm_fail(err, BITMILL_ERROR_MEMORY,
                       "%s: to write its own calibration text at a useful speed it must be whole in memory, which "
                       "takes about %s; pass --text FILE with about %s tokens of varied text, or raise --memory",
                       path, bm_show_memory(needed + machine->memory - bm_machine_room(machine) + 16 * BM_MIB).text,
                       bm_show_count(sampling.count * sampling.length).text);
    return true;
}

bool bm_sample_windows(const bm_network *network, const bm_machine *machine, const bm_tokenizer *tokenizer,
                       const bm_prompts *prompts, bm_sampling sampling, bm_windows *windows, bm_error *err) {
    if (!bm_check_sampling(network, machine, sampling, 0, err))
        return false;
    writer w = sample_writer(network, sampling);
    *windows = (bm_windows){bm_allocate(w.sequences * (w.cache.capacity + 1), sizeof(int32_t), err), sampling.count,
                            sampling.length};
    cue *cues = windows->ids ? bm_allocate(w.sequences, sizeof *cues, err) : NULL;
    bool ok = cues && open_writer(&w, machine, err) && write_samples(&w, tokenizer, prompts, cues, windows->ids, err);
    free(cues);
    close_writer(&w);
    if (!ok) {
        free(windows->ids);
        *windows = (bm_windows){0};
    }
    return ok;
}
