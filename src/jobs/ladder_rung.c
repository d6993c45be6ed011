#include "jobs/ladder_rung.h"

#include "base/schema.h"
#include "jobs/closing.h"
#include "jobs/lone_file.h"
#include "jobs/rung.h"
#include "output/copies.h"
#include "output/digest.h"
#include "output/documents.h"
#include "output/folder.h"
#include "report/plan.h"

bool bm_ladder_rung_open(bm_ladder_rung *rung, const bm_call *ladder, const bm_rung_size *size,
                         bm_ladder_folder *folder, bm_error *err) {
    bm_call *call = &rung->call;
    rung->options = bm_rung_options(ladder->options, size);
    *call = *ladder;
    call->options = &rung->options;
    call->output = NULL;
    call->result = bm_json_append(bm_json_get(ladder->result, "models"), bm_json_new_object());
    if (!bm_json_check(ladder->result, err) || !bm_planning_open(&rung->planning, call, err))
        return false;
    const bm_preset *preset = rung->planning.plan_options.preset;
    const bm_store *source = rung->planning.source->store;
    rung->name = preset ? preset->name : size->name;
    bm_json_put_string(call->result, "name", rung->name);
    bm_json_put_string(call->result, "size", size->word);
    return (call->output = bm_path_join(&folder->arena, folder->path, rung->name, err)) &&
           bm_folder_check_place(folder->path, source, true, err) &&
           (bm_ladder_folder_rung(folder, rung->name)
                ? bm_folder_check_place(call->output, source, true, err)
                : bm_folder_check(call->output, source, rung->options.force, err)) &&
           bm_planning_rehearse(&rung->planning, call, err) &&
           (!rung->options.recipe || rung->planning.has_main_width ||
            bm_fail(err, BITMILL_ERROR_USAGE,
                    "%s gives most weights another width, so the size's name would be false; leave out --recipe, or "
                    "follow it with `bitmill quantize`",
                    rung->options.recipe));
}

/* A journal holds a hash of the source. A finished folder has none, so the time of the source's last change stands in.
 * Its config and tokenizer count too, since only an unfinished folder has those still to come. */
static bool digest_job(bm_rung *steps, bm_digest *job, bm_error *err) {
    bm_copy copy = {0};
    if (!bm_writing_digest(&steps->writing, steps->call->options, steps->plan, err) ||
        !bm_copy_identify(steps->plan->source->store, &copy, err))
        return false;
    *job = bm_digest_more(steps->writing.destination.job, &copy.state, sizeof copy.state);
    return bm_digest_documents(steps->plan, job, err);
}

/* Of the config and samples of the weights. Fails if the folder holds no whole model. */
static bool digest_output(const bm_call *call, bm_digest *digest, bm_error *err) {
    bm_store *store = bm_store_open(bm_call_written(call), NULL, err);
    bool ok = store && bm_digest_pass(store, "", 0, 0, digest, err);
    bm_store_close(store);
    return ok;
}

/* A run that was killed before it had checked the rung has not said what, if anything, is unsound in it. */
static bool is_finished(const bm_call *call, const bm_json *recorded, bm_digest job) {
    const char *expected = bm_json_get_string(recorded, "output");
    bm_digest output;
    bm_error other;
    return bm_equal(bm_json_get_string(recorded, "job"), job.text) &&
           bm_path_kind_of(bm_call_written(call)) != BM_PATH_ABSENT && !bm_output_is_unfinished(call->output, NULL) &&
           digest_output(call, &output, &other) &&
           (expected ? bm_equal(expected, output.text) : !bm_json_get(recorded, "unsound"));
}

static bool keep(const bm_rung *steps, const bm_json *recorded, bm_error *err) {
    const bm_call *call = steps->call;
    const bm_json *reasons = bm_json_get(recorded, "unsound");
    bm_observer *observer = call->machine.observer;
    bm_note(observer, "%s was finished by an earlier run", call->output);
    for (size_t i = 0; i < bm_json_count(reasons); i++) {
        const char *reason = bm_json_string(bm_json_at(reasons, i));
        if (reason && !bm_json_lists(observer->unsound, reason) &&
            !bm_unsound(observer, err, BITMILL_ERROR_INPUT, "%s", reason))
            return false;
    }
    bm_json_put_boolean(call->result, "resumed", true);
    bm_json_put_boolean(call->result, "complete", true);
    bm_report_output(steps->plan, call->output, call->result);
    const bm_making making = bm_writing_making(&(bm_writing){.milling.plan = steps->plan}, call);
    return !making.base_model || bm_documents_edit_card(call->output, bm_card_name_base, &making, err);
}

static bool check_free(const bm_rung *steps, const bm_json *recorded, bm_error *err) {
    const bm_call *call = steps->call;
    if (bm_folder_check(call->output, steps->plan->source->store, call->options->force, err))
        return true;
    if (recorded && !call->options->force)
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "%s was made from another source, text or options, or has been changed since; pass --force to "
                     "replace it, or choose another folder",
                     call->output);
    return false;
}

static bool write_or_keep(bm_ladder_rung *rung, bm_ladder_folder *folder, bool *checked, bm_error *err) {
    bm_call *call = &rung->call;
    const bm_json *recorded = bm_ladder_folder_rung(folder, rung->name);
    bm_rung steps = {.call = call, .plan = rung->planning.plan};
    bm_digest job;
    bool ok =
        bm_rung_prepare(&steps, err) && digest_job(&steps, &job, err) && bm_writing_name_file(call, steps.plan, err);
    if (ok && is_finished(call, recorded, job)) {
        *checked = bm_json_get(recorded, "output") != NULL;
        ok = keep(&steps, recorded, err);
    } else {
        ok = ok && check_free(&steps, recorded, err) && bm_rung_begin(&steps, err) &&
             bm_ladder_folder_begin_rung(folder, rung->name, job, call->options->allow_unsound, err) &&
             bm_rung_write(&steps, err);
    }
    bm_rung_free(&steps);
    return ok;
}

bool bm_ladder_rung_make(bm_ladder_rung *rung, bm_ladder_folder *folder, bm_error *err) {
    bm_call *call = &rung->call;
    bm_observer *observer = call->machine.observer;
    bm_json *of_source = observer->unsound;
    observer->unsound = bm_json_copy(of_source);
    bool checked = false;
    bool ok = bm_planning_plan(&rung->planning, call, err) && bm_report_plan(rung->planning.plan, call->result, err) &&
              write_or_keep(rung, folder, &checked, err);
    bm_planning_free(&rung->planning);
    bm_digest output;
    const size_t marked = bm_json_count(bm_json_get(bm_ladder_folder_rung(folder, rung->name), "unsound"));
    ok = ok && (checked ? bm_closing_recheck(call, marked, err) : bm_closing_run(call, err)) &&
         digest_output(call, &output, err) &&
         bm_ladder_folder_finish_rung(folder, rung->name, output, observer->unsound, err);
    if (observer->unsound)
        bm_json_put(call->result, "unsound", observer->unsound);
    observer->unsound = of_source;
    return ok;
}
