/* Runs a model on token ids and writes its logits, for tests against other implementations.
 *
 *     logits_tool MODEL IDS LENGTH LOGITS [whole | spilled | cached | hasty | packed]
 *
 * IDS holds I32 [sequences][LENGTH], and LOGITS gets F32 [sequences][LENGTH][vocabulary]. `spilled` keeps every
 * activation on disk. `cached` feeds a few tokens and then one at a time, or a diffusion model's blocks. `hasty` does
 * that with a hasty cache, and `packed` also with 8-bit products. */
#include "pass_tool.h"

#include "base/sizes.h"
#include "engine/head.h"
#include "engine/pass.h"
#include "matrix/int8.h"

#include <stdio.h>
#include <stdlib.h>

enum { PROMPT_TOKENS = 7 };

/* Runs `count` positions from `first` of every sequence, and puts their logits in place. */
static bool run_positions(bm_pass whole, int64_t first, int64_t count, float *logits, bm_error *err) {
    int64_t vocabulary = whole.loader->network->vocabulary;
    int32_t *ids = bm_allocate(whole.sequences * count, sizeof *ids, err);
    float *part = ids ? bm_allocate(whole.sequences * count * vocabulary, sizeof *part, err) : NULL;
    for (int64_t s = 0; part && s < whole.sequences; s++)
        memcpy(ids + s * count, whole.ids + s * whole.length + first, (size_t)count * sizeof *ids);
    bm_pass pass = whole;
    pass.ids = ids;
    pass.length = count;
    if (pass.cache)
        pass.cache->position = first;
    bool ok = part && bm_pass_run(&pass, err) && bm_head_logits(pass.loader, pass.state, part, err);
    for (int64_t s = 0; ok && s < whole.sequences; s++)
        memcpy(logits + (s * whole.length + first) * vocabulary, part + s * count * vocabulary,
               (size_t)(count * vocabulary) * sizeof *part);
    bm_pass_end(&pass);
    free(ids);
    free(part);
    return ok;
}

static bool run_cached(bm_pass pass, float *logits, bm_error *err) {
    const bm_network *network = pass.loader->network;
    pass.cache->memory = bm_allocate(bm_cache_floats(network, pass.sequences, pass.cache), sizeof(float), err);
    bool ok = pass.cache->memory != NULL;
    for (int64_t first = 0, count = 0; ok && first < pass.length; first += count) {
        count = bm_min(network->block ? network->block : first ? 1 : PROMPT_TOKENS, pass.length - first);
        ok = run_positions(pass, first, count, logits, err);
    }
    free(pass.cache->memory);
    return ok;
}

static bool run(const bm_network *network, const bm_machine *machine, bm_pass pass, const char *mode, const char *path,
                bm_error *err) {
    const bool packed = bm_equal(mode, "packed");
    bm_cache cache = {.capacity = pass.length, .hasty = packed || bm_equal(mode, "hasty")};
    if (cache.hasty && bm_int8_best() == BM_INT8_NONE)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "this CPU has no 8-bit products");
    int64_t floats = pass.sequences * pass.length * network->vocabulary;
    float *logits = bm_allocate(floats, sizeof *logits, err);
    bm_workspace space = {0};
    bm_loader loader = {0};
    pass.loader = &loader;
    const bool cached = cache.hasty || bm_equal(mode, "cached");
    pass.cache = cached ? &cache : NULL;
    bool ok = logits && bm_pass_check_length(network, pass.length, err) &&
              bm_workspace_open(&space, machine, bm_pass_bytes(network, machine, &pass), "this", err) &&
              bm_loader_open(&loader, network, &space, cached, err);
    if (packed)
        space.products = BM_I8;
    if (bm_equal(mode, "spilled"))
        space.spare = 0;
    ok = ok && (cached ? run_cached(pass, logits, err) : run_positions(pass, 0, pass.length, logits, err)) &&
         bm_replace_file(path, logits, (size_t)floats * sizeof *logits, err);
    bm_loader_close(&loader);
    bm_workspace_close(&space);
    free(logits);
    return ok;
}

/* Whatever walks BM_OPS must meet every operation that a family uses. */
static bool are_ops_listed(const bm_network *network, bm_error *err) {
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (size_t i = 0; i < stage->steps.count; i++) {
            const bm_op *op = stage->steps.items[i].op, *const *listed = BM_OPS;
            while (*listed && *listed != op)
                listed++;
            if (*listed != op)
                return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "BM_OPS lacks \"%s\"", op->name);
        }
    return true;
}

static bool check_and_run(const bm_network *network, const bm_machine *machine, bm_pass pass, char **words,
                          bm_error *err) {
    return are_ops_listed(network, err) && run(network, machine, pass, words[1], words[0], err);
}

int main(int argc, char **argv) {
    int64_t length = argc >= 5 ? strtol(argv[3], NULL, 10) : 0;
    if (length < 1) {
        fputs("usage: logits_tool MODEL IDS LENGTH LOGITS [whole | spilled | cached | hasty | packed]\n", stderr);
        return 2;
    }
    return run_pass_tool(argv, length, check_and_run);
}
