#include "engine/simulation.h"
#include "jobs/forward.h"
#include "jobs/reporting.h"
#include "measure/compare.h"
#include "report/forward.h"

#include <stdlib.h>

enum { WINDOWS = 16 };

/* Models that are run side by side. With --source, that is the first. */
typedef struct {
    bm_runnable models[BM_MAX_COMPARED];
    bm_network *networks[BM_MAX_COMPARED];
    bm_quality qualities[BM_MAX_COMPARED];
    int count;
    bm_batch batch;
    bm_arena arena;
} contest;

static bool enter(contest *c, const bm_call *call, const char *path, bm_error *err) {
    const char *adapter = c->count ? NULL : call->options->adapter; /* for the source, or else each model in turn */
    bool ok = bm_runnable_open(&c->models[c->count], call, path, adapter, err);
    c->networks[c->count] = c->models[c->count].network;
    c->count++;
    return ok;
}

static bool read_batch(contest *c, const bm_call *call, bm_error *err) {
    const bm_network *network = c->networks[0];
    bm_corpus corpus;
    int64_t count = call->options->windows ? call->options->windows : WINDOWS;
    int64_t needed = bm_compare_bytes(network, &call->machine, count, bm_window_length(call), c->count);
    if (!bm_call_corpus(call, network, needed, "evaluating this model", &corpus, err))
        return false;
    bm_windows windows = {0};
    bool ok = bm_corpus_first(&corpus, count, bm_window_length(call), &windows, err) &&
              bm_batch_make(&c->batch, network, &windows, err);
    free(windows.ids);
    bm_corpus_free(&corpus);
    return ok;
}

static void describe(const contest *c, int index, const bm_call *call, bm_json *entry) {
    const bm_source *source = c->models[index].source;
    const bm_quality *quality = &c->qualities[index];
    bm_json_put_string(entry, "model", source->store->path);
    bm_json_put_string(entry, "format", source->format);
    bm_json_put_integer(entry, "file_bytes", bm_store_bytes(source->store));
    bm_json_put_string(entry, "scored", c->networks[index]->block ? "masked tokens" : "next tokens");
    bm_json_put_integer(entry, "tokens", c->batch.count);
    bm_json_put_real(entry, "perplexity", quality->perplexity);
    bm_json_put_boolean(entry, "weights_only", bm_tell_of_simulation(source, call->machine.observer));
    if (!call->options->source)
        return;
    bm_json_put_real(entry, "source_perplexity", c->qualities[0].perplexity);
    bm_json_put_real(entry, "kl", quality->kl);
    bm_json_put_real(entry, "kl_standard_error", quality->kl_standard_error);
    bm_json_put_real(entry, "kl_median", quality->kl_median);
    bm_json_put_real(entry, "kl_p99", quality->kl_p99);
    bm_json_put_real(entry, "top1", quality->top1);
    bm_json *errors = bm_json_put(entry, "layer_errors", bm_json_new_array());
    for (int32_t layer = 0; layer < source->layer_count; layer++)
        bm_json_append(errors, bm_json_new_real(quality->layer_errors[layer]));
}

/* Appends an entry for each of `paths`. */
static bool hold_contest(const bm_call *call, const char *const *paths, size_t count, bm_json *entries, bm_json *page,
                         int64_t *spilled, bm_error *err) {
    contest c = {0};
    bool ok = !call->options->source || enter(&c, call, call->options->source, err);
    int first = c.count;
    if (ok && first && paths == call->models)
        bm_tell_of_simulation(c.models[0].source, call->machine.observer);
    for (size_t i = 0; ok && i < count; i++)
        ok = enter(&c, call, paths[i], err);
    ok = ok && read_batch(&c, call, err) &&
         bm_compare(&call->machine, c.networks, c.count, &c.batch, c.qualities, &c.arena, spilled, err);
    for (int i = first; ok && i < c.count; i++) {
        bm_json *entry = bm_json_append(entries, bm_json_new_object());
        describe(&c, i, call, entry);
        ok = bm_reporting_add(call, page, c.models[i].source, first ? c.models[0].source : NULL, &c.qualities[i], entry,
                              err);
    }
    for (int i = 0; i < c.count; i++)
        bm_runnable_close(&c.models[i]);
    bm_batch_free(&c.batch);
    bm_arena_free(&c.arena);
    return ok;
}

static bool evaluate(bm_call *call, bm_error *err) {
    if (!call->options->text)
        return bm_fail(err, BITMILL_ERROR_USAGE, "eval needs text to score: --text FILE");
    bm_json *entries = bm_json_put(call->result, "models", bm_json_new_array());
    int64_t spilled = 0;
    /* With no source, each model reads the text with its own tokenizer. */
    size_t together = call->options->source ? BM_MAX_COMPARED - 1 : 1;
    bm_json *page = NULL;
    bool ok = bm_reporting_begin(call, &page, err);
    for (size_t i = 0; ok && i < call->model_count; i += together) {
        size_t left = call->model_count - i;
        ok = hold_contest(call, call->models + i, left < together ? left : together, entries, page, &spilled, err);
    }
    ok = ok && bm_reporting_finish(call, page, err);
    bm_json_free(page);
    if (!ok)
        return false;
    for (bm_json_member m = bm_json_first(bm_json_at(entries, 0)); call->model_count == 1 && m.key; m = bm_json_next(m))
        bm_json_put_copy(call->result, m.key, m.value);
    bm_json_put_string(call->result, "source", call->options->source);
    bm_json_put_integer(call->result, "spilled_bytes", spilled);
    bm_json_put_string(call->result, "blas", bm_algebra_name());
    return true;
}

bitmill_status bitmill_evaluate(bitmill_job *job, const char *const *models, size_t count) {
    static const bm_command COMMAND = {
        .name = "eval", .forward_pass = true, .run = evaluate, .summarise = bm_report_evaluation};
    return bm_job_run(job, &COMMAND, models, models ? count : 0, NULL);
}
