#include "jobs/writing.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "jobs/closing.h"
#include "jobs/groundwork.h"
#include "jobs/launcher.h"
#include "jobs/lone_file.h"
#include "mill/piece.h"
#include "output/digest.h"
#include "output/documents.h"
#include "report/plan.h"

#include <stdio.h>
#include <stdlib.h>

bool bm_call_part(const bm_call *call, int *part, int *parts, bm_error *err) {
    const char *text = call->machine.team ? NULL : call->options->part, *slash = text ? strchr(text, '/') : NULL;
    int64_t index = 1, count = 1;
    if (bm_equal(text, "auto")) {
        bm_rank rank;
        if (!bm_launcher_rank(&rank, err))
            return false;
        index = rank.index + 1;
        count = rank.count;
    } else if (text && !(slash && bm_parse_integer(slash + 1, 1, BM_MOST_PARTS, &count, err) &&
                         bm_parse_integer(bm_name_of("%.*s", (int)(slash - text), text).text, 1, count, &index, err))) {
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "--part: expected auto, or I/N with I from 1 to N and N up to %d, not '%.100s'", BM_MOST_PARTS,
                       text);
    }
    *part = (int)index - 1;
    *parts = (int)count;
    return true;
}

bool bm_writing_digest(bm_writing *writing, const bm_options *options, const bm_plan *plan, bm_error *err) {
    bm_text unplanned = {0};
    bm_options_spell_unplanned(options, &unplanned);
    if (writing->effort)
        bm_text_format(&unplanned, "\neffort=%s", writing->effort);
    bool ok =
        bm_text_check(&unplanned, err) &&
        bm_digest_job(plan, options->stats, &writing->pass, bm_text_string(&unplanned), &writing->destination.job, err);
    bm_text_free(&unplanned);
    return ok;
}

bool bm_writing_was_begun(bm_writing *writing, const bm_call *call, const bm_plan *plan, bool *found, bm_error *err) {
    bool ok = bm_writing_digest(writing, call->options, plan, err);
    *found = ok && bm_output_is_unfinished(call->output, &writing->destination.job);
    return ok;
}

static bool refuse_earlier_ruin(const bm_call *call, bm_error *err) {
    return bm_unsound(call->machine.observer, err, BITMILL_ERROR_INPUT,
                      "%s: an earlier run or another part found a matrix that rounding erases or clips; spare the one "
                      "that it named, and start again with --force",
                      call->output);
}

bool bm_writing_name_file(const bm_call *call, const bm_plan *plan, bm_error *err) {
    if (!plan->format->container->self_describing)
        return true;
    bm_arena arena = {0};
    const char *path = bm_path_join(&arena, call->output, plan->files.items->name, err);
    bm_json_put_string(call->result, "file", path);
    bm_arena_free(&arena);
    return path && bm_json_check(call->result, err);
}

bool bm_writing_begin(bm_writing *writing, const bm_call *call, const bm_plan *plan, bm_error *err) {
    bm_destination *to = &writing->destination;
    *to = (bm_destination){.folder = call->output,
                           .force = call->options->force,
                           .machine = &call->machine,
                           .inputs = &call->inputs,
                           .gradients = call->groundwork->gradients,
                           .pass = writing->pass};
    if (!bm_call_part(call, &to->part, &to->parts, err) || !bm_mill_check(plan, &call->machine, err) ||
        !bm_closing_foresee(call, plan->tensors.count, err) ||
        !(plan->format->container->self_describing
              ? bm_lone_file_check(call, plan, err) && bm_writing_name_file(call, plan, err)
              : bm_store_note_left_behind(plan->source->store, NULL, call->machine.observer, err)) ||
        !bm_writing_digest(writing, call->options, plan, err) || !(writing->output = bm_output_begin(plan, to, err)) ||
        !bm_own_text_keep(call, err))
        return false;
    writing->milling = (bm_milling){.plan = plan, .machine = &call->machine, .part = to->part, .parts = to->parts};
    bm_progress_record progress = bm_output_progress(writing->output);
    bool resumed = bm_progress_is_begun(&progress);
    if (resumed)
        bm_note(call->machine.observer, "going on from where an earlier run stopped");
    bm_json_put_boolean(call->result, "resumed", resumed);
    return progress.fidelity != BM_RUINED || refuse_earlier_ruin(call, err);
}

bm_making bm_writing_making(const bm_writing *writing, const bm_call *call) {
    const bm_milling *milling = &writing->milling;
    return (bm_making){milling->plan,
                       milling->statistics,
                       milling->tuned_tiles,
                       bm_json_get(call->result, "quality"),
                       bm_json_get(call->result, "static_scales"),
                       *call->texts,
                       call->options->stats,
                       call->options->base_model};
}

bool bm_writing_revise_card(const bm_writing *writing, const bm_call *call, bm_error *err) {
    bm_making making = bm_writing_making(writing, call);
    bm_text card = {0};
    bool ok = bm_card_compose(&making, NULL, &card, err) && bm_documents_write_card(&card, call->output, err);
    bm_text_free(&card);
    return ok;
}

bool bm_writing_complete(bm_writing *writing, const bm_call *call, bm_error *err) {
    bm_making making = bm_writing_making(writing, call);
    bm_text card = {0};
    bool ok = bm_card_compose(&making, call->machine.observer, &card, err) &&
              bm_mill_run(&writing->milling, writing->output, err) &&
              bm_output_finish(writing->output, &card, &writing->complete, err);
    bm_text_free(&card);
    if (!ok)
        return false;
    if (writing->complete && bm_output_fidelity(writing->output) == BM_RUINED && !call->machine.observer->unsound &&
        !refuse_earlier_ruin(call, err))
        return bm_closing_withdraw(call);
    bm_json_put_string(call->result, "kernels", call->machine.kernels->name);
    bm_json_put_integer(call->result, "part", writing->destination.part + 1);
    bm_json_put_integer(call->result, "parts", writing->destination.parts);
    bm_json_put_boolean(call->result, "complete", writing->complete);
    bm_report_output(writing->milling.plan, call->lone_file ? call->lone_file : call->output, call->result);
    return true;
}

void bm_writing_end(bm_writing *writing, bm_error *failure) {
    bool hopeless = failure && bm_is_hopeless(failure);
    if (failure && !hopeless && writing->output && !writing->complete) {
        size_t used = strlen(failure->message);
        snprintf(failure->message + used, sizeof failure->message - used,
                 ". The same command goes on from where this run stopped");
    }
    bm_output_close(writing->output, hopeless);
    writing->output = NULL;
}
