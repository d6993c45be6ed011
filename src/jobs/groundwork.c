#include "jobs/groundwork.h"

#include "base/sizes.h"
#include "jobs/forward.h"
#include "output/folder.h"
#include "source/adapter/adapter.h"

#include <stdlib.h>
#include <unistd.h>

bm_source *bm_groundwork_source(const bm_call *call, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    if (!ground->source)
        ground->source = bm_call_open(call, call->models[0], call->options->adapter, err);
    return ground->source;
}

bm_network *bm_groundwork_network(const bm_call *call, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    if (!ground->network)
        ground->network = bm_network_build(ground->source, err);
    return ground->network;
}

bm_network *bm_groundwork_teacher(const bm_call *call, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    if (!ground->source->store->pruning)
        return bm_groundwork_network(call, err);
    if (ground->teacher)
        return ground->teacher;
    const bm_names *families = &call->options->families;
    const bm_store_options opening = {.download = true, .memory = call->machine.memory};
    bm_machine machine = call->machine;
    machine.observer = NULL; /* all was said when it was first opened */
    bm_source_close(ground->whole);
    if ((ground->whole = bm_source_open_with(call->models[0], families, opening, NULL, err)) &&
        (!call->options->adapter || bm_source_merge(ground->whole, call->options->adapter, families, &machine, err))) {
        ground->whole->tied = ground->source->tied;
        ground->teacher = bm_network_build(ground->whole, err);
    }
    return ground->teacher;
}

bool bm_groundwork_text(const bm_call *call, bool hold_out, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    const bm_network *network = bm_groundwork_network(call, err);
    if (!*ground->pass.text) /* what was taken only to score on may now be calibrated on */
        bm_batch_free(&ground->held);
    return network &&
           (*ground->pass.text || (bm_calibration_text(call, network, &ground->text,
                                                       hold_out || ground->shared ? &ground->held : NULL, err) &&
                                   bm_digest_calibration(network, &ground->text, &ground->pass, err)));
}

bool bm_groundwork_scoring_text(const bm_call *call, int64_t usual, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    const int64_t length = bm_window_length(call);
    bm_corpus corpus;
    if (!bm_call_corpus(call, ground->network, 0, "scoring this model", &corpus, err))
        return false;
    const int64_t asked = call->options->windows;
    const int64_t count = asked ? asked : bm_max(1, bm_min(usual, bm_corpus_capacity(&corpus, length)));
    bm_windows windows = {0};
    bool ok = bm_corpus_first(&corpus, count, length, &windows, err) &&
              bm_batch_make(&ground->held, ground->network, &windows, err);
    free(windows.ids);
    bm_corpus_free(&corpus);
    return ok;
}

bm_statistics *bm_groundwork_statistics(const bm_groundwork *groundwork, const char *origin) {
    return bm_equal(groundwork->statistics_origin.text, origin) ? groundwork->statistics : NULL;
}

bm_statistics *bm_groundwork_keep(bm_groundwork *groundwork, bm_statistics *statistics, const char *origin) {
    bm_statistics_close(groundwork->statistics);
    groundwork->statistics_origin = bm_name_of("%s", origin);
    return groundwork->statistics = statistics;
}

bm_statistics *bm_groundwork_given_statistics(const bm_call *call, bm_error *err) {
    static const char ORIGIN[] = "--stats";
    bm_groundwork *ground = call->groundwork;
    if (bm_groundwork_statistics(ground, ORIGIN))
        return ground->statistics;
    return bm_groundwork_keep(
        ground, bm_statistics_open(call->options->stats, ground->source, call->machine.observer, err), ORIGIN);
}

const char *bm_groundwork_early_gradients(const bm_call *call, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    ground->made_folder = bm_path_kind_of(call->output) == BM_PATH_ABSENT;
    ground->early_folder = bm_arena_copy(&ground->arena, call->output, err);
    return ground->early_gradients =
               ground->early_folder ? bm_path_join(&ground->arena, call->output, BM_GRADIENTS_FILE, err) : NULL;
}

void bm_groundwork_abandon(const bm_groundwork *groundwork) {
    if (!groundwork->early_gradients || bm_output_is_unfinished(groundwork->early_folder, NULL))
        return;
    bm_error ignored;
    bm_folder_remove_work(groundwork->early_folder, &ignored);
    if (groundwork->made_folder)
        rmdir(groundwork->early_folder);
}

void bm_groundwork_clear(bm_groundwork *groundwork) {
    bm_arena_free(&groundwork->arena);
    free(groundwork->head_inputs.hessian);
    bm_statistics_close(groundwork->statistics);
    bm_batch_free(&groundwork->text);
    free(groundwork->own_text.windows.ids);
    bm_batch_free(&groundwork->held);
    free(groundwork->further.ids);
    free(groundwork->measurements.sensitivity);
    bm_network_free(groundwork->teacher);
    bm_source_close(groundwork->whole);
    bm_network_free(groundwork->network);
    bm_source_close(groundwork->source);
    *groundwork = (bm_groundwork){0};
}
