#include "jobs/contest.h"

#include "engine/simulation.h"

bool bm_contest_enter(bm_contest *contest, const bm_call *call, const char *path, const char *adapter, bm_error *err) {
    bool ok = bm_runnable_open(&contest->models[contest->count], call, path, adapter, err);
    bm_contest_lend(contest, contest->models[contest->count].network);
    return ok;
}

void bm_contest_lend(bm_contest *contest, bm_network *network) {
    contest->networks[contest->count++] = network;
}

bool bm_contest_run(bm_contest *contest, const bm_call *call, const bm_batch *batch, int64_t *spilled, bm_error *err) {
    return bm_compare(&call->machine, contest->networks, contest->count, batch, contest->qualities, &contest->arena,
                      spilled, err);
}

void bm_contest_describe(const bm_contest *contest, int index, const bm_call *call, const bm_batch *batch,
                         bm_json *entry) {
    const bm_source *source = contest->networks[index]->source;
    const bm_quality *quality = &contest->qualities[index];
    bm_json_put_string(entry, "scored", contest->networks[index]->block ? "masked tokens" : "next tokens");
    bm_json_put_integer(entry, "tokens", batch->count);
    bm_json_put_real(entry, "perplexity", quality->perplexity);
    bm_json_put_boolean(entry, "weights_only", bm_tell_of_simulation(source, call->machine.observer));
    if (!index)
        return;
    bm_json_put_real(entry, "source_perplexity", contest->qualities[0].perplexity);
    bm_json_put_real(entry, "kl", quality->kl);
    bm_json_put_real(entry, "kl_standard_error", quality->kl_standard_error);
    bm_json_put_real(entry, "kl_median", quality->kl_median);
    bm_json_put_real(entry, "kl_p99", quality->kl_p99);
    bm_json_put_real(entry, "top1", quality->top1);
    bm_json *errors = bm_json_put(entry, "layer_errors", bm_json_new_array());
    for (int32_t layer = 0; layer < source->layer_count; layer++)
        bm_json_append(errors, bm_json_new_real(quality->layer_errors[layer]));
}

void bm_contest_free(bm_contest *contest) {
    for (int i = 0; i < contest->count; i++)
        bm_runnable_close(&contest->models[i]);
    bm_arena_free(&contest->arena);
}
