#include "engine/simulation.h"
#include "jobs/contest.h"
#include "jobs/paths.h"
#include "jobs/reporting.h"
#include "output/documents.h"
#include "report/forward.h"
#include "report/scores.h"
#include "source/label.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOWS = 16 };

static bool read_batch(const bm_contest *contest, const bm_call *call, bm_batch *batch, bm_error *err) {
    const bm_network *network = contest->networks[0];
    bm_corpus corpus;
    int64_t count = call->options->windows ? call->options->windows : WINDOWS;
    int64_t needed = bm_compare_bytes(network, &call->machine, count, bm_window_length(call), contest->count);
    if (!bm_call_corpus(call, network, needed, "evaluating this model", &corpus, err))
        return false;
    bm_windows windows = {0};
    bool ok = bm_corpus_first(&corpus, count, bm_window_length(call), &windows, err) &&
              bm_batch_make(batch, network, &windows, err);
    free(windows.ids);
    bm_corpus_free(&corpus);
    return ok;
}

/* A hub's cache holds the hub's own bytes, and the source is never written to. */
static bool check_card(const bm_call *call, const bm_source *model, const bm_source *source, bm_error *err) {
    const bm_store *store = model->store;
    if (bm_path_kind_of(store->path) != BM_PATH_FOLDER || *bm_source_revision(model).text)
        return bm_fail(
            err, BITMILL_ERROR_INPUT,
            "--card writes into a model's own folder, and %s is %s; give a folder of yours, or use --markdown",
            store->path, *bm_source_revision(model).text ? "a hub's" : "one file");
    if (!source && call->options->adapter)
        return bm_fail(err, BITMILL_ERROR_USAGE, "--card would give %s the score of another model; leave out --adapter",
                       store->path);
    bm_arena arena = {0};
    const char *card = bm_path_join(&arena, store->path, BM_CARD_FILE, err);
    bool ok = card && (!source || bm_call_check_outside(source->store, card, err)) &&
              (access(store->path, W_OK) == 0 || bm_fail_system(err, errno, "%s: cannot write there", store->path));
    bm_arena_free(&arena);
    return ok;
}

/* A label will not do for a local model: the GGUF files of one model all have the same. */
static bm_name name_of(const bm_source *model) {
    const bm_store *store = model->store;
    if (store->place.only || *bm_source_revision(model).text)
        return store->place.only ? bm_name_of("%s", store->place.only) : bm_source_label(model);
    bm_arena arena = {0};
    bm_error unresolved;
    const char *folder = bm_path_resolve(&arena, store->path, &unresolved);
    const bm_name name = bm_name_of("%s", bm_after_last(folder ? folder : store->path, '/'));
    bm_arena_free(&arena);
    return name;
}

static void describe(const bm_contest *contest, int index, const bm_call *call, const bm_batch *batch, bm_json *entry) {
    const bm_source *source = contest->models[index].source;
    bm_json_put_string(entry, "model", source->store->path);
    bm_json_put_string(entry, "name", name_of(source).text);
    bm_json_put_string(entry, "format", source->format);
    bm_json_put_integer(entry, "file_bytes", bm_store_bytes(source->store));
    bm_contest_describe(contest, index, call, batch, entry);
}

/* Appends an entry for each of `paths`. The adapter is for the source, or else for each model in turn. */
static bool hold_contest(const bm_call *call, const char *const *paths, size_t count, bm_json *entries, bm_json *page,
                         int64_t *spilled, bm_error *err) {
    const bm_options *options = call->options;
    bm_contest contest = {0};
    bm_batch batch = {0};
    bool ok = !options->source || bm_contest_enter(&contest, call, options->source, options->adapter, err);
    const int first = contest.count;
    const bm_source *source = first ? contest.models[0].source : NULL;
    if (ok && first && paths == call->models) {
        bm_tell_of_simulation(source, call->machine.observer);
        bm_json_put_string(call->result, "source_name", bm_source_label(source).text);
    }
    for (size_t i = 0; ok && i < count; i++)
        ok = bm_contest_enter(&contest, call, paths[i], first ? NULL : options->adapter, err) &&
             (!options->card || check_card(call, contest.models[contest.count - 1].source, source, err));
    ok = ok && read_batch(&contest, call, &batch, err) && bm_contest_run(&contest, call, &batch, spilled, err);
    for (int i = first; ok && i < contest.count; i++) {
        bm_json *entry = bm_json_append(entries, bm_json_new_object());
        describe(&contest, i, call, &batch, entry);
        ok = bm_reporting_add(call, page, contest.models[i].source, source, &contest.qualities[i], entry, err);
    }
    bm_contest_free(&contest);
    bm_batch_free(&batch);
    return ok;
}

/* With no source, each model reads the text with its own tokenizer. */
static size_t models_in_contest(const bm_call *call) {
    return call->options->source ? BM_MAX_COMPARED - 1 : 1;
}

/* `texts` has those that gave each contest its windows. */
static bool publish(const bm_call *call, const bm_json *entries, const bm_names *texts, bm_error *err) {
    const bm_options *options = call->options;
    bm_card_score score = {NULL, entries, bm_json_get_string(call->result, "source_name"), *texts};
    bool ok = bm_json_check(entries, err);
    if (ok && options->markdown) {
        bm_text table = {0};
        bm_describe_siblings(&score, &table);
        ok = bm_text_check(&table, err);
        bm_json_put_string(call->result, "markdown", bm_text_string(&table));
        bm_text_free(&table);
    }
    for (size_t i = 0; ok && options->card && i < call->model_count; i++) {
        score.figures = bm_json_at(entries, i);
        score.texts = texts[i / models_in_contest(call)];
        ok = bm_documents_edit_card(call->models[i], bm_card_put_score, &score, err);
        if (ok)
            bm_note(call->machine.observer, "the score is in the " BM_CARD_FILE " of %s", call->models[i]);
    }
    return ok;
}

static bool evaluate(bm_call *call, bm_error *err) {
    if (!call->options->text)
        return bm_fail(err, BITMILL_ERROR_USAGE, "eval needs text to score: --text FILE");
    bm_json *entries = bm_json_put(call->result, "models", bm_json_new_array());
    int64_t spilled = 0;
    const size_t together = models_in_contest(call);
    bm_names *texts = bm_allocate_zeroed((int64_t)call->model_count, sizeof *texts, err);
    bm_json *page = NULL;
    bool ok = texts && bm_reporting_begin(call, &page, err);
    for (size_t i = 0; ok && i < call->model_count; i += together) {
        size_t left = call->model_count - i;
        ok = hold_contest(call, call->models + i, left < together ? left : together, entries, page, &spilled, err);
        texts[i / together] = *call->texts;
        *call->texts = (bm_names){0};
    }
    ok = ok && bm_reporting_finish(call, page, err) && publish(call, entries, texts, err);
    for (size_t i = 0; texts && i < call->model_count; i++)
        free(texts[i].items);
    free(texts);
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
