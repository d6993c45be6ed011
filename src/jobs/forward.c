#include "jobs/forward.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"
#include "engine/generate.h"
#include "engine/tape.h"
#include "jobs/estimate.h"
#include "jobs/groundwork.h"
#include "output/digest.h"
#include "source/tie.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW = 512, WINDOWS = 64, SCALE_WINDOWS = 16, EXPERT_TOKENS = 1024 };

bool bm_runnable_open(bm_runnable *model, const bm_call *call, const char *path, const char *adapter, bm_error *err) {
    *model = (bm_runnable){bm_call_open(call, path, adapter, err), NULL};
    return model->source && bm_source_untie(model->source, &call->machine, err) &&
           (model->network = bm_network_build(model->source, err));
}

void bm_runnable_close(bm_runnable *model) {
    bm_network_free(model->network);
    bm_source_close(model->source);
    *model = (bm_runnable){0};
}

/* ---- Calibration text ---- */

int bm_call_edition(const bm_call *call) {
    const int begun = call->command->writes_model ? bm_output_edition(call->output) : 0;
    return begun ? begun : BM_EDITION;
}

bool bm_call_corpus(const bm_call *call, const bm_network *network, int64_t pass_bytes, const char *what,
                    bm_corpus *corpus, bm_error *err) {
    const bm_options *options = call->options;
    bm_corpus_request request = {options->text, options->more_text, options->column, bm_machine_room(&call->machine),
                                 call->machine.observer};
    if (bm_corpus_read(corpus, &request, network->source->store, network->vocabulary, err)) {
        corpus->used = call->texts;
        return true;
    }
    if (err->status == BITMILL_ERROR_MEMORY && bm_algebra_load(err))
        bm_machine_require(&call->machine, pass_bytes + bm_timing_bytes(&call->machine, BM_F32), what, err);
    return false;
}

int64_t bm_window_length(const bm_call *call) {
    return call->options->window ? call->options->window : WINDOW;
}

int64_t bm_calibration_count(const bm_call *call, const bm_network *network) {
    int64_t chosen = bm_source_setting(network->source, "num_experts_per_tok num_experts_per_token", 1);
    int64_t tokens = EXPERT_TOKENS * (int64_t)network->source->expert_count / bm_max(chosen, 1);
    return call->options->windows ? call->options->windows
                                  : bm_max(WINDOWS, bm_ceil_div(tokens, bm_window_length(call)));
}

static int64_t gathering_bytes(const bm_network *network, const bm_machine *machine, int64_t count, int64_t length) {
    int64_t pass = bm_pass_bytes(network, machine, &(bm_pass){.sequences = count, .length = length});
    return bm_workspace_bytes(machine, pass + bm_gatherer_bytes(network, count * length));
}

/* The windows that a model writes where only static scales need them. */
static int64_t scale_windows(const bm_call *call) {
    return call->options->windows ? call->options->windows : SCALE_WINDOWS;
}

bool bm_check_own_peaks(const bm_call *call, const bm_network *network, bm_error *err) {
    bm_machine machine = call->machine;
    machine.memory = bm_call_forward_memory(call);
    int64_t count = scale_windows(call), length = bm_window_length(call);
    return bm_check_sampling(network, &machine, (bm_sampling){count, length, bm_own_text_is_exact(call)},
                             gathering_bytes(network, &machine, count, length) + bm_timing_bytes(&machine, BM_F32),
                             err);
}

static bool cut_text(const bm_call *call, const bm_network *network, int64_t count, int64_t held_count,
                     bm_windows *windows, bm_windows *held, bm_error *err) {
    bm_corpus corpus;
    int64_t length = bm_window_length(call);
    if (!bm_call_corpus(call, network, gathering_bytes(network, &call->machine, count, length),
                        "calibrating this model", &corpus, err))
        return false;
    int64_t capacity = bm_corpus_capacity(&corpus, length);
    if (!call->options->windows) /* what the experts ask for beyond the usual number is only a wish */
        count = bm_max(WINDOWS, bm_min(count, capacity - held_count));
    const bool scored = held_count && call->groundwork->shared;
    if (scored && capacity <= count) /* the refusal then advises a count that leaves some to score on */
        held_count = bm_min(held_count, bm_max(capacity / BM_HELD_WINDOWS, 1));
    else
        held_count = bm_max(bm_min(held_count, capacity - count), 0);
    bool ok = bm_corpus_spread(&corpus, count, held_count, length, windows, held, err) &&
              (!scored || bm_corpus_further(&corpus, count, held_count, length, &call->groundwork->further, err));
    bm_corpus_free(&corpus);
    return ok;
}

static bool sample_text(const bm_call *call, const bm_network *network, int64_t count, int64_t held_count,
                        bm_windows *windows, bm_windows *held, bm_own_text *kept, bm_error *err) {
    const int64_t length = bm_window_length(call);
    if (!bm_own_text_get(call, network, count + held_count, kept, windows, err))
        return false;
    windows->count = count;
    *held = (bm_windows){bm_allocate(held_count * length, sizeof(int32_t), err), held_count, length};
    return held->ids &&
           memcpy(held->ids, windows->ids + count * length, (size_t)(held_count * length) * sizeof(int32_t));
}

bool bm_calibration_text(const bm_call *call, const bm_network *network, bm_batch *batch, bm_batch *held,
                         bm_error *err) {
    int64_t count = bm_calibration_count(call, network), held_count = held ? bm_min(BM_HELD_WINDOWS, count) : 0;
    bm_windows windows = {0}, spare = {0};
    bm_own_text *kept = call->groundwork && batch == &call->groundwork->text ? &call->groundwork->own_text : NULL;
    bool ok = (call->options->text ? cut_text(call, network, count, held_count, &windows, &spare, err)
                                   : sample_text(call, network, count, held_count, &windows, &spare, kept, err)) &&
              bm_batch_make(batch, network, &windows, err) &&
              (!held || !spare.count || bm_batch_make(held, network, &spare, err));
    free(windows.ids);
    free(spare.ids);
    return ok;
}

bool bm_digest_calibration(const bm_network *network, const bm_batch *text, bm_digest *digest, bm_error *err) {
    size_t bytes = (size_t)(text->windows * text->length) * sizeof *text->ids;
    return bm_digest_pass(network->source->store, text->ids, bytes, text->length, digest, err);
}

/* ---- Statistics ---- */

static bool announce_gathering(const bm_call *call, const bm_network *network, int64_t windows, bm_error *err) {
    if (!bm_algebra_load(err))
        return false;
    int64_t tokens = windows * bm_window_length(call);
    bm_work work = {0};
    bm_count_pass(&work, network, &(bm_batch){.windows = windows, .length = bm_window_length(call)}, BM_F32);
    if (!*call->groundwork->pass.text)
        bm_count_writing(&work, call, network, windows, bm_window_length(call));
    if (call->machine.accelerator)
        bm_note(call->machine.observer, "gathering statistics on %s tokens, with the %s", bm_show_count(tokens).text,
                call->machine.accelerator->facts.name);
    else
        bm_note(call->machine.observer, "gathering statistics on %s tokens, with %s: about %s",
                bm_show_count(tokens).text, bm_algebra_name(),
                bm_show_seconds(bm_estimate_seconds(&work, &call->machine, network)).text);
    return true;
}

bool bm_text_to_gather_on(const bm_call *call, const bm_network *network, bm_batch *batch, bm_error *err) {
    bool from_file = call->options->text != NULL;
    return (from_file || announce_gathering(call, network, bm_calibration_count(call, network), err)) &&
           bm_calibration_text(call, network, batch, NULL, err) &&
           (!from_file || announce_gathering(call, network, batch->windows, err));
}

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

bm_statistics *bm_passing_statistics(const bm_call *call, const bm_source *source, bm_gathering *gather, void *context,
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
    if (gather(context, path, &use, err)) {
        bm_report_expert_use(&use, call->machine.observer, NULL);
        statistics = bm_statistics_open(path, source, call->machine.observer, err);
    }
    unlink(path); /* the open file outlives its name */
    rmdir(folder);
    return statistics;
}

typedef struct {
    const bm_call *call;
    bool peaks_only;
} calibration;

static bool calibrate(void *context, const char *path, bm_expert_use *use, bm_error *err) {
    const calibration *c = context;
    const bm_groundwork *ground = c->call->groundwork;
    bool ok = bm_calibrate(ground->network, &c->call->machine, &ground->text, path, use, err);
    if (c->peaks_only) /* a layer's experts share their peaks, so an idle one lacks nothing */
        *use = (bm_expert_use){0};
    return ok;
}

bool bm_prepare_statistics(const bm_call *call, bool peaks_only, bm_digest *pass, bm_error *err) {
    const bm_groundwork *ground = call->groundwork;
    if (call->options->stats)
        return true;
    bm_options options = *call->options;
    bm_call gathering = *call;
    /* Text that a sibling will be tuned on is written at full length. */
    options.windows = peaks_only && !options.text && !(ground->shared && bm_equal(options.rounding, "tuned"))
                          ? scale_windows(call)
                          : options.windows;
    gathering.options = &options;
    const bool text_first = options.text || *ground->pass.text;
    const bm_network *network = bm_groundwork_network(call, err);
    bool ok = network &&
              (text_first || announce_gathering(call, network, bm_calibration_count(&gathering, network), err)) &&
              bm_groundwork_text(&gathering, false, err) &&
              (!text_first || ground->statistics || announce_gathering(call, network, ground->text.windows, err));
    *pass = ground->pass;
    return ok;
}

bm_statistics *bm_call_statistics(const bm_call *call, bool peaks_only, bm_error *err) {
    static const char ORIGIN[] = "a plain pass";
    bm_groundwork *ground = call->groundwork;
    if (call->options->stats)
        return bm_groundwork_given_statistics(call, err);
    if (bm_groundwork_statistics(ground, ORIGIN))
        return ground->statistics;
    return bm_groundwork_keep(
        ground, bm_passing_statistics(call, ground->source, calibrate, &(calibration){call, peaks_only}, err), ORIGIN);
}
