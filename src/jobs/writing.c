#include "jobs/writing.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "jobs/closing.h"
#include "mill/digest.h"
#include "mill/papers.h"
#include "mill/piece.h"
#include "report/plan.h"

#include <stdio.h>
#include <stdlib.h>

/* An mpirun inside a Slurm allocation has both sets of variables, and its own are the right ones. */
static const struct {
    const char *index, *count;
    const char *origin; /* the variable that holds the first index, where that is not 0 */
} LAUNCHERS[] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", NULL},
                 {"PMI_RANK", "PMI_SIZE", NULL},
                 {"SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT", "SLURM_ARRAY_TASK_MIN"},
                 {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", NULL},
                 {"SLURM_PROCID", "SLURM_NTASKS", NULL}};

static bool read_launcher(int64_t *index, int64_t *count, bm_error *err) {
    for (size_t i = 0; i < BM_COUNT(LAUNCHERS); i++) {
        const char *index_text = getenv(LAUNCHERS[i].index), *count_text = getenv(LAUNCHERS[i].count);
        const char *origin_text = LAUNCHERS[i].origin ? getenv(LAUNCHERS[i].origin) : NULL;
        int64_t origin = 0;
        if (!index_text || !count_text)
            continue;
        if (!(bm_parse_integer(count_text, 1, BM_MOST_PARTS, count, err) &&
              (!origin_text || bm_parse_integer(origin_text, 0, INT32_MAX, &origin, err)) &&
              bm_parse_integer(index_text, origin, origin + *count - 1, index, err)))
            return bm_fail_within(err, "--part auto: %s and %s", LAUNCHERS[i].index, LAUNCHERS[i].count);
        *index += 1 - origin;
        return true;
    }
    return bm_fail(
        err, BITMILL_ERROR_USAGE,
        "--part auto found no variables of Slurm or mpirun; start it with srun or mpirun, or give --part I/N");
}

bool bm_call_part(const bm_call *call, int *part, int *parts, bm_error *err) {
    const char *text = call->options->part, *slash = text ? strchr(text, '/') : NULL;
    int64_t index = 1, count = 1;
    if (bm_equal(text, "auto")) {
        if (!read_launcher(&index, &count, err))
            return false;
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

static bool digest_job(bm_writing *writing, const bm_options *options, const bm_plan *plan, bm_error *err) {
    bm_name settings =
        bm_name_of("%d %s %s", plan->wishes->method, writing->pass.text, options->products ? options->products : "");
    return bm_digest_job(plan, options->stats, settings.text, &writing->destination.job, err);
}

static bool refuse_earlier_ruin(const bm_call *call, bm_error *err) {
    return bm_unsound(call->machine.observer, err, BITMILL_ERROR_INPUT,
                      "%s: an earlier run or another part found a matrix that rounding erases or clips; spare the one "
                      "that it named, and start again with --force",
                      call->output);
}

bool bm_writing_begin(bm_writing *writing, const bm_call *call, const bm_plan *plan, bm_error *err) {
    bm_destination *to = &writing->destination;
    *to = (bm_destination){.folder = call->output, .force = call->options->force};
    if (!bm_call_part(call, &to->part, &to->parts, err) || !bm_mill_check(plan, &call->machine, err) ||
        !bm_closing_foresee(call, plan->tensors.count, err) ||
        !bm_store_note_left_behind(plan->source->store, call->machine.observer, err) ||
        !digest_job(writing, call->options, plan, err) || !(writing->output = bm_output_begin(plan, to, err)))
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
                       milling->placed,
                       bm_json_get(call->result, "quality"),
                       bm_json_get(call->result, "static_scales"),
                       call->options->text,
                       call->options->stats};
}

bool bm_writing_revise_card(const bm_writing *writing, const bm_call *call, bm_error *err) {
    bm_making making = bm_writing_making(writing, call);
    bm_text card = {0};
    bool ok = bm_card_compose(&making, NULL, &card, err) && bm_papers_write_card(&card, call->output, err);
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
    bm_report_output(writing->milling.plan, call->output, call->result);
    return true;
}

void bm_writing_end(bm_writing *writing, bm_error *failure) {
    bool hopeless = failure && bm_shortage_check(failure) &&
                    (failure->status == BITMILL_ERROR_USAGE || failure->status == BITMILL_ERROR_INPUT ||
                     failure->status == BITMILL_ERROR_UNSUPPORTED);
    if (failure && !hopeless && writing->output && !writing->complete) {
        size_t used = strlen(failure->message);
        snprintf(failure->message + used, sizeof failure->message - used,
                 ". The same command goes on from where this run stopped");
    }
    bm_output_close(writing->output, hopeless);
    writing->output = NULL;
}
