#include "jobs/forward.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "engine/generate.h"
#include "engine/tape.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW = 512, WINDOWS = 64, HELD_WINDOWS = 8, EXPERT_TOKENS = 1024 };

bool bm_runnable_open(bm_runnable *model, const bm_call *call, const char *path, bm_error *err) {
    *model = (bm_runnable){bm_call_open(call, path, err), NULL};
    return model->source && (model->network = bm_network_build(model->source, err));
}

void bm_runnable_close(bm_runnable *model) {
    bm_network_free(model->network);
    bm_source_close(model->source);
    *model = (bm_runnable){0};
}

bool bm_note_unsimulated(const bm_source *source, bm_observer *observer) {
    const bm_declared *declared = source->declaration ? bm_declaration_facts(source->declaration) : NULL;
    bool cache = declared && declared->fp8_kv_cache;
    bool inputs = declared && declared->base.activations != BM_ACTIVATIONS_FLOAT;
    for (size_t i = 0; i < source->stored.count; i++)
        inputs |= source->stored.items[i].encoding.grid.scheme.activations != BM_ACTIVATIONS_FLOAT;
    if (inputs || cache)
        bm_note(observer,
                "%s: runtimes also quantize its %s, which is not simulated: only the weights' damage shows here",
                source->store->path,
                !cache   ? "activations"
                : inputs ? "activations and its KV cache"
                         : "KV cache");
    return inputs || cache;
}

/* ---- Calibration text ---- */

int64_t bm_window_length(const bm_call *call) {
    return call->options->window ? call->options->window : WINDOW;
}

int64_t bm_calibration_count(const bm_call *call, const bm_network *network) {
    int64_t chosen = bm_json_get_integer(network->source->text_config, "num_experts_per_tok", 1);
    int64_t tokens = EXPERT_TOKENS * (int64_t)network->source->expert_count / bm_max(chosen, 1);
    return call->options->windows ? call->options->windows
                                  : bm_max(WINDOWS, bm_ceil_div(tokens, bm_window_length(call)));
}

static bool cut_text(const bm_call *call, const bm_network *network, int64_t count, int64_t held_count,
                     bm_windows *windows, bm_windows *held, bm_error *err) {
    bm_corpus corpus;
    if (!bm_corpus_read(&corpus, call->options->text, network->source->store, network->vocabulary,
                        bm_machine_room(&call->machine), err))
        return false;
    int64_t length = bm_window_length(call), capacity = bm_corpus_capacity(&corpus, length);
    if (!call->options->windows) /* what the experts ask for beyond the usual number is only a wish */
        count = bm_max(WINDOWS, bm_min(count, capacity - held_count));
    bool ok =
        bm_corpus_spread(&corpus, count, bm_max(bm_min(held_count, capacity - count), 0), length, windows, held, err);
    bm_corpus_free(&corpus);
    return ok;
}

static bool sample_text(const bm_call *call, const bm_network *network, int64_t count, int64_t held_count,
                        bm_windows *windows, bm_windows *held, bm_error *err) {
    const bm_store *store = network->source->store;
    bm_error unread; /* it only keeps special tokens from starting a sample */
    bm_tokenizer *tokenizer = bm_tokenizer_load(store, &unread);
    int64_t length = bm_window_length(call);
    bm_note(call->machine.observer, "with no --text, the model writes its own: %s tokens",
            bm_show_count((count + held_count) * length).text);
    bool ok = bm_sample_windows(network, &call->machine, tokenizer, count + held_count, length, windows, err);
    bm_tokenizer_free(tokenizer);
    if (!ok)
        return false;
    windows->count = count;
    *held = (bm_windows){bm_allocate(held_count * length, sizeof(int32_t), err), held_count, length};
    return held->ids &&
           memcpy(held->ids, windows->ids + count * length, (size_t)(held_count * length) * sizeof(int32_t));
}

bool bm_calibration_text(const bm_call *call, const bm_network *network, bm_questions *questions, bm_questions *held,
                         bm_error *err) {
    int64_t count = bm_calibration_count(call, network), held_count = held ? bm_min(HELD_WINDOWS, count) : 0;
    bm_windows windows = {0}, spare = {0};
    bool ok = (call->options->text ? cut_text : sample_text)(call, network, count, held_count, &windows, &spare, err) &&
              bm_questions_make(questions, network, &windows, call->machine.observer, err) &&
              (!held || !spare.count || bm_questions_make(held, network, &spare, NULL, err));
    free(windows.ids);
    free(spare.ids);
    return ok;
}

/* ---- Statistics ---- */

void bm_report_expert_use(const bm_expert_use *use, bm_observer *observer, bm_json *result) {
    if (!use->experts)
        return;
    if (use->idle || use->starved)
        bm_warn(observer,
                "of %s routed experts, %s saw no token and %s fewer than %d (expert %d of layer %d saw %s); they lean "
                "on their layer's statistics. More --windows or more varied text would help",
                bm_show_count(use->experts).text, bm_show_count(use->idle).text, bm_show_count(use->starved).text,
                BM_FEW_TOKENS, use->least_expert, use->least_layer, bm_show_count(use->least).text);
    if (!result)
        return;
    bm_json *experts = bm_json_put(result, "experts", bm_json_new_object());
    bm_json_put_integer(experts, "count", use->experts);
    bm_json_put_integer(experts, "with_no_tokens", use->idle);
    bm_json_put_integer(experts, "with_few_tokens", use->starved);
    bm_json_put_integer(experts, "least_tokens", use->least);
    bm_json_put_integer(experts, "most_tokens", use->most);
}

/* The open file outlives its name. */
static bm_statistics *gather_statistics(const bm_call *call, const bm_network *network, const bm_questions *questions,
                                        bm_error *err) {
    char folder[4096], path[sizeof folder + 32];
    snprintf(folder, sizeof folder, "%s/bitmill-XXXXXX", bm_temporary_folder());
    if (!mkdtemp(folder)) {
        bm_error_set_system(err, errno, "cannot keep statistics in %s (set TMPDIR)", bm_temporary_folder());
        return NULL;
    }
    snprintf(path, sizeof path, "%s/statistics.safetensors", folder);
    bm_expert_use use;
    bm_statistics *statistics = NULL;
    if (bm_calibrate(network, &call->machine, questions, path, &use, err)) {
        bm_report_expert_use(&use, call->machine.observer, NULL);
        statistics = bm_statistics_open(path, network->source, call->machine.observer, err);
    }
    unlink(path);
    rmdir(folder);
    return statistics;
}

bm_statistics *bm_call_statistics(const bm_call *call, const bm_source *source, bm_error *err) {
    if (call->options->stats)
        return bm_statistics_open(call->options->stats, source, call->machine.observer, err);
    bm_network *network = bm_network_build(source, err);
    bm_questions questions = {0};
    bm_statistics *statistics = network && bm_calibration_text(call, network, &questions, NULL, err)
                                    ? gather_statistics(call, network, &questions, err)
                                    : NULL;
    bm_questions_free(&questions);
    bm_network_free(network);
    return statistics;
}
