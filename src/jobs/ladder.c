#include "report/ladder.h"
#include "base/sizes.h"
#include "jobs/contest.h"
#include "jobs/groundwork.h"
#include "jobs/ladder_rung.h"
#include "jobs/lone_file.h"
#include "jobs/reporting.h"
#include "output/documents.h"
#include "report/scores.h"
#include "source/label.h"

#include <stdlib.h>
#include <strings.h>

#define USUAL_REPORT "report.html"

enum { SCORED_WINDOWS = 16 }; /* of text that nothing was calibrated on */

typedef struct {
    bm_call *call;
    bm_rung_sizes sizes;
    bm_ladder_rung rungs[BM_MOST_RUNGS];
    bm_ladder_folder folder;

    bm_options report_options; /* with the report's path, and leave to replace an earlier run's */
    bm_call reporting;         /* the call under those */
    const char *report_name;   /* in the record: the usual one, which is in the folder, or else a whole path */

    bm_contest contest; /* the source, and then each rung */
    bool scored, held_out;
} ladder;

/* ---- Before any work ---- */

static bool read_sizes(ladder *l, bm_error *err) {
    const bm_call *call = l->call;
    if (!call->options->sizes)
        return bm_fail(err, BITMILL_ERROR_USAGE, "ladder needs --sizes, such as 3,4,6,8 or 24GB,48GB or Q4_K_M,Q6_K");
    if (bm_format_of_file(call->output))
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s is one file, and a ladder has several; give -o a folder",
                       call->output);
    return bm_rung_sizes_read(&l->sizes, call->options->sizes, err) &&
           bm_rung_sizes_check(&l->sizes, call->options, err);
}

/* Some file systems take names that differ in case for one. */
static bool check_distinct(const ladder *l, int index, bm_error *err) {
    for (int i = 0; i < index; i++)
        if (!strcasecmp(l->rungs[i].name, l->rungs[index].name))
            return bm_fail(err, BITMILL_ERROR_USAGE, "--sizes has %s twice", l->rungs[i].name);
    return true;
}

static bool check_report(ladder *l, bm_error *err) {
    bm_options *options = &l->report_options;
    *options = *l->call->options;
    if (!(l->report_name = options->report ? bm_path_resolve(&l->folder.arena, options->report, err) : USUAL_REPORT))
        return false;
    options->force |= bm_ladder_folder_has_report(&l->folder, l->report_name);
    l->reporting = *l->call;
    l->reporting.options = options;
    return (options->report ||
            (options->report = bm_path_join(&l->folder.arena, l->call->output, USUAL_REPORT, err))) &&
           bm_reporting_check(&l->reporting, l->call->groundwork->source->store, err);
}

/* A fault in the text then costs nothing. */
static bool read_text(const ladder *l, bm_error *err) {
    const bm_call *call = l->call;
    const bm_method method = l->rungs->planning.plan_options.method;
    if (!call->options->text)
        return true;
    if (method == BM_TUNED || (method == BM_WEIGHTED && !call->options->stats))
        return bm_groundwork_text(call, true, err);
    return bm_groundwork_network(call, err) && bm_groundwork_scoring_text(call, SCORED_WINDOWS, err);
}

/* Every size is tried before the first is begun. */
static bool open_rungs(ladder *l, bm_error *err) {
    int64_t bytes = 0;
    for (int i = 0; i < l->sizes.count; i++) {
        bm_ladder_rung *rung = &l->rungs[i];
        if (!bm_ladder_rung_open(rung, l->call, &l->sizes.items[i], &l->folder, err))
            return l->call->groundwork->source || i ? bm_fail_within(err, "size %s", l->sizes.items[i].word) : false;
        if (!check_distinct(l, i, err))
            return false;
        bytes += bm_path_kind_of(rung->call.output) == BM_PATH_ABSENT ? rung->planning.rehearsed_bytes : 0;
    }
    return check_report(l, err) && read_text(l, err) && bm_ladder_folder_enter(&l->folder, bytes, err);
}

/* ---- The work ---- */

/* Those that are measured go first: their backward pass serves the others too, but not the other way round. */
static bool make_rungs(ladder *l, bm_error *err) {
    int order[BM_MOST_RUNGS], count = 0;
    for (int measured = 1; measured >= 0; measured--)
        for (int i = 0; i < l->sizes.count; i++)
            if (bm_options_ask_measured(&l->rungs[i].options) == measured)
                order[count++] = i;
    for (int i = 0; i < count; i++) {
        bm_ladder_rung *rung = &l->rungs[order[i]];
        bm_note(l->call->machine.observer, "size %d of %d: %s", i + 1, count, rung->call.output);
        if (!bm_ladder_rung_make(rung, &l->folder, err))
            return false;
    }
    return true;
}

/* ---- Scores ---- */

static bool run_contest(ladder *l, const bm_batch *text, bm_error *err) {
    const bm_call *call = l->call;
    bm_network *original = bm_groundwork_teacher(call, err);
    if (!original)
        return false;
    bm_contest_lend(&l->contest, original);
    for (int i = 0; i < l->sizes.count; i++)
        if (!bm_contest_enter(&l->contest, call, bm_call_written(&l->rungs[i].call), NULL, err))
            return false;
    return bm_contest_run(&l->contest, call, text, NULL, err);
}

static bool was_trained(const bm_ladder_rung *rung) {
    const char *name = bm_json_get_string(rung->call.result, "effort");
    bm_error ignored;
    return name && bm_effort_find(name, &ignored)->trains;
}

/* Training chooses its rounds by the held-out windows, and so does a little too well on them. */
static bool avoid_training_text(const ladder *l, bool *avoided, bm_error *err) {
    bm_groundwork *ground = l->call->groundwork;
    *avoided = false;
    for (int i = 0; i < l->sizes.count; i++)
        *avoided |= ground->further.count && was_trained(&l->rungs[i]);
    if (*avoided)
        bm_batch_free(&ground->held);
    return !*avoided || bm_batch_make(&ground->held, ground->network, &ground->further, err);
}

static bool score(ladder *l, bm_error *err) {
    const bm_call *call = l->call;
    const bm_groundwork *ground = call->groundwork;
    bool avoided = false;
    l->held_out = *ground->pass.text;
    if (!ground->held.count) {
        bm_warn(call->machine.observer,
                "with no --text, the sizes are not scored; bitmill eval --card can do it later");
        return true;
    }
    if (!avoid_training_text(l, &avoided, err) || !run_contest(l, &ground->held, err))
        return bm_fail_within(err, "every size is written, and the same command goes on to score them");
    for (int i = 0; i < l->sizes.count; i++) {
        bm_contest_describe(&l->contest, 1 + i, call, &ground->held, l->rungs[i].call.result);
        if (!avoided && was_trained(&l->rungs[i]))
            bm_json_put_boolean(l->rungs[i].call.result, "optimistic", true);
    }
    return l->scored = true;
}

/* ---- Cards, the report and the result ---- */

static bool write_cards(const ladder *l, bm_error *err) {
    bm_card_score score = {.siblings = bm_json_get(l->call->result, "models"),
                           .texts = l->held_out ? (bm_names){0} : *l->call->texts};
    bool ok = bm_json_check(l->call->result, err);
    for (int i = 0; ok && i < l->sizes.count; i++) {
        score.figures = l->rungs[i].call.result;
        ok = bm_documents_edit_card(l->rungs[i].call.output, bm_card_put_score, &score, err);
    }
    return ok;
}

static bool add_to_report(const ladder *l, int index, bm_json *page, bm_error *err) {
    const bm_call *rung = &l->rungs[index].call;
    bm_source *opened = l->scored ? NULL : bm_call_open(rung, bm_call_written(rung), NULL, err);
    const bm_source *model = l->scored ? l->contest.models[1 + index].source : opened;
    bool ok = model && bm_reporting_add(&l->reporting, page, model, l->call->groundwork->source,
                                        l->scored ? &l->contest.qualities[1 + index] : NULL, rung->result, err);
    bm_source_close(opened);
    return ok;
}

static bool write_report(ladder *l, const char *base, bm_error *err) {
    bm_json *page = bm_reporting_start(l->call, l->call->groundwork->source, err);
    bool ok = page != NULL;
    for (int i = 0; ok && i < l->sizes.count; i++)
        ok = add_to_report(l, i, page, err);
    bm_json_put_string(page, "source", base);
    bm_json_put_boolean(page, "held_out", l->held_out);
    ok = ok && bm_ladder_folder_claim_report(&l->folder, l->report_name, err) &&
         bm_reporting_finish(&l->reporting, page, err);
    bm_json_free(page);
    return ok || bm_fail_within(err, "every size is complete, but the report was not written");
}

static void gather_unsound(const ladder *l) {
    bm_observer *observer = l->call->machine.observer;
    bm_json_free(observer->unsound);
    observer->unsound = NULL;
    for (const bm_ladder_rung *rung = l->rungs; rung < l->rungs + l->sizes.count; rung++) {
        const bm_json *reasons = bm_json_get(rung->call.result, "unsound");
        observer->unsound = reasons && !observer->unsound ? bm_json_new_array() : observer->unsound;
        for (size_t i = 0; i < bm_json_count(reasons); i++)
            bm_json_append(
                observer->unsound,
                bm_json_new_string(bm_name_of("%s: %s", rung->name, bm_json_string(bm_json_at(reasons, i))).text));
    }
    bm_json_put_boolean(l->call->result, "checked", !observer->unsound);
}

static bool climb(ladder *l, bm_error *err) {
    bm_call *call = l->call;
    bm_json_put_string(call->result, "output", call->output);
    bm_json_put(call->result, "models", bm_json_new_array());
    if (!read_sizes(l, err) || !bm_ladder_folder_open(&l->folder, call->output, err))
        return false;
    call->groundwork->shared = true;
    call->groundwork->gradients = l->folder.gradients;
    if (!open_rungs(l, err))
        return false;
    if (!make_rungs(l, err))
        return false;
    const bm_name base = call->options->base_model ? bm_name_of("%s", call->options->base_model)
                                                   : bm_source_label(call->groundwork->source);
    gather_unsound(l);
    bm_report_uploads(base.text, call->groundwork->source->store, call->result);
    return bm_ladder_folder_remove_work(&l->folder, err) && score(l, err) && write_cards(l, err) &&
           write_report(l, base.text, err);
}

static bool run(bm_call *call, bm_error *err) {
    ladder *l = bm_allocate_zeroed(1, sizeof *l, err);
    if (!l)
        return false;
    l->call = call;
    bool ok = climb(l, err);
    bm_contest_free(&l->contest);
    for (int i = 0; i < l->sizes.count; i++)
        bm_planning_free(&l->rungs[i].planning);
    bm_groundwork_clear(call->groundwork);
    bm_ladder_folder_close(&l->folder);
    free(l);
    return ok;
}

bitmill_status bitmill_ladder(bitmill_job *job, const char *model, const char *output) {
    static const bm_command LADDER = {.name = "ladder",
                                      .needs_output = true,
                                      .writes_model = true,
                                      .forward_pass = true,
                                      .run = run,
                                      .summarise = bm_summarise_ladder};
    return bm_job_run(job, &LADDER, &model, 1, output);
}
