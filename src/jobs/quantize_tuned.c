#include "jobs/quantize_tuned.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "engine/simulation.h"
#include "jobs/estimate.h"
#include "jobs/groundwork.h"
#include "jobs/lone_file.h"
#include "jobs/products.h"
#include "jobs/ranks.h"
#include "measure/compare.h"
#include "tune/layers.h"
#include "tune/smoothing.h"
#include "tune/streams.h"
#include "tune/training.h"

typedef struct {
    bm_batch sizes; /* of the text, or until that is there, of what was asked for */
    bm_tuning_cost cost;
    bm_work work;
    int64_t bytes, stream_bytes; /* of memory, and of disk */
} needs;

/* What is still to do. The measured allocator has taken the backward pass, and so has a ladder's first size. */
static void count_work(const bm_tuning_job *job, const bm_call *call, bm_work *work) {
    const bm_groundwork *ground = call->groundwork;
    work->team = call->machine.team;
    if (!job->text->ids)
        bm_count_writing(work, call, job->network, job->text->windows + job->held->windows, job->text->length);
    if (job->effort->gradients && !ground->has_gradients)
        bm_count_gradients(work, job->network, job->text, job->gradient_products, job->effort, false);
    bm_count_tuning(work, job);
}

static bool require_memory(const bm_tuned *tuned, const bm_call *call, const bm_plan *plan, needs *need,
                           bm_error *err) {
    const bm_machine *machine = &call->machine;
    bm_batch asked = {.windows = bm_calibration_count(call, tuned->network), .length = bm_window_length(call)};
    need->sizes = call->groundwork->text.windows ? call->groundwork->text : asked;
    const bm_batch to_hold = {.windows = bm_min(BM_HELD_WINDOWS, asked.windows), .length = asked.length};
    bm_tuning_job job = {tuned->network,
                         machine,
                         &need->sizes,
                         tuned->effort,
                         tuned->products,
                         .tuned_tiles = bm_tuned_tiles_new(plan, machine, NULL, err),
                         .gradient_products = tuned->gradient_products,
                         .teacher = tuned->teacher == tuned->network ? NULL : tuned->teacher,
                         .held = need->sizes.ids ? &call->groundwork->held : &to_hold};
    if (!job.tuned_tiles || !bm_tuning_cost_of(&job, &need->cost, err) ||
        (tuned->effort->trains && !bm_add_training_cost(&job, &need->cost, err))) {
        bm_tuned_tiles_free(job.tuned_tiles);
        return false;
    }
    count_work(&job, call, &need->work);
    need->stream_bytes = bm_streams_bytes(&job);
    need->bytes = bm_workspace_bytes(machine, need->cost.reserve);
    if (!need->sizes.ids) /* the text, and as much held out */
        need->bytes += 8 * asked.windows * asked.length * (int64_t)sizeof(int32_t);
    const bm_dtype products = tuned->effort->gradients ? tuned->gradient_products : tuned->products;
    bool ok = bm_algebra_load(err) &&
              bm_machine_require(machine, need->bytes + bm_timing_bytes(machine, products), "tuning this model", err);
    bm_tuned_tiles_free(job.tuned_tiles);
    return ok;
}

/* A GPU's time depends on its link and on the host as much as on itself, so only the progress line tells it. */
static bm_name means_and_time(const bm_tuned *tuned, const bm_call *call, const needs *need) {
    const bm_machine *machine = &call->machine;
    if (machine->accelerator)
        return bm_name_of("%s, and the %s", bm_algebra_name(), machine->accelerator->facts.name);
    const double seconds = bm_estimate_seconds(&need->work, machine, tuned->network);
    return bm_name_of("%s%s, about %s%s", bm_algebra_name(), bm_products_means(tuned->products),
                      bm_show_seconds(seconds).text,
                      bm_output_is_unfinished(call->output, NULL) ? " if none of it is done" : "");
}

static bool announce(const bm_tuned *tuned, const bm_call *call, const bm_plan *plan, bm_error *err) {
    const bm_machine *machine = &call->machine;
    needs need = {0};
    if (!require_memory(tuned, call, plan, &need, err))
        return false;
    int64_t tokens = need.sizes.windows * need.sizes.length;
    int threads = bm_pool_size(machine->pool);
    bm_note(machine->observer,
            "%s to %s of %s: tuned rounding on %s tokens%s; %d thread%s on %s. It needs %s of memory, and "
            "activations use the rest of %s before they go to %s",
            bm_show_size(bm_store_bytes(plan->source->store)).text, bm_show_size(plan->file_bytes).text,
            plan->format->name, bm_show_count(tokens).text,
            plan->options->allocator ? bm_name_of(", %s allocator", BM_ALLOCATORS[plan->options->allocator].name).text
                                     : "",
            threads, threads == 1 ? "" : "s", means_and_time(tuned, call, &need).text,
            bm_show_memory(machine->memory - bm_machine_room(machine) + need.bytes).text,
            bm_show_memory(machine->memory).text, bm_temporary_folder());
    if (!(call->groundwork->shared && call->groundwork->statistics))
        bm_note(machine->observer,
                "until it is finished, the output folder also holds up to %s of work to go on from%s",
                bm_show_size(need.cost.file_bytes + bm_max(need.cost.kept_bytes, need.stream_bytes)).text,
                tuned->effort->trains      ? "; training may stop well before that time"
                : tuned->effort->gradients ? "; --effort fast does without the backward pass, in about half the time"
                                           : "");
    return true;
}

static bool has_narrow_scheme(const bm_plan *plan) {
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (item->action == BM_ROUND && item->encoding.grid.scheme.bits < 8)
            return true;
    return false;
}

static bool choose_products(bm_tuned *tuned, const bm_call *call, const bm_plan *plan, bm_error *err) {
    tuned->gradient_products = BM_F32;
    if (!bm_choose_products(call, has_narrow_scheme(plan), &tuned->products, err) ||
        (tuned->effort->gradients && !bm_choose_products(call, true, &tuned->gradient_products, err)))
        return false;
    bm_json_put_string(call->result, "products", bm_products_name(tuned->products));
    return true;
}

bool bm_check_held_out(const bm_call *call, const bm_effort *effort, bm_error *err) {
    const int64_t windows = call->groundwork->text.windows;
    return !effort->trains || call->groundwork->held.count ||
           bm_fail(
               err, BITMILL_ERROR_USAGE,
               "--effort high stops by held-out text, and %s windows leave none; give more --text or fewer --windows",
               bm_show_count(windows).text);
}

/* Where neither the text nor the tuning fits, the advice is for the tuning, which takes more. */
static bool get_text(bm_tuned *tuned, const bm_call *call, const bm_plan *plan, bm_error *err) {
    if (bm_groundwork_text(call, true, err))
        return true;
    if (err->status == BITMILL_ERROR_MEMORY)
        require_memory(tuned, call, plan, &(needs){0}, err);
    return false;
}

/* With no --effort, an unfinished folder is finished with the one that began it. Releases before gradients were fast.
 */
static bool name_job(bm_tuned *tuned, const bm_call *call, const bm_plan *plan, bm_writing *writing, bm_error *err) {
    writing->pass = call->groundwork->pass;
    for (const bm_effort *const *other = BM_EFFORTS + 1; !call->options->effort && *other; other++) {
        bool begun = false;
        writing->effort = (*other)->gradients ? (*other)->name : NULL;
        if (!bm_writing_was_begun(writing, call, plan, &begun, err))
            return false;
        if (!begun)
            continue;
        tuned->effort = *other;
        bm_note(call->machine.observer, "%s was begun with --effort %s, and is finished so", call->output,
                (*other)->name);
    }
    writing->effort = tuned->effort->gradients ? tuned->effort->name : NULL;
    bm_json_put_string(call->result, "effort", tuned->effort->name);
    if (call->options->train_layers && !tuned->effort->trains)
        bm_warn(call->machine.observer, "--train-layers has no effect without --effort high");
    return bm_check_held_out(call, tuned->effort, err);
}

static bool make_room_for_head_inputs(bm_groundwork *ground, const bm_plan *plan, bm_error *err) {
    const bm_network *network = ground->network;
    bool wanted = ground->shared && plan->format->quantizes_ends && bm_has_tied_head(network);
    return !wanted || ground->head_inputs.hessian ||
           (ground->head_inputs.hessian = bm_allocate_zeroed(network->hidden * network->hidden, sizeof(float), err));
}

bool bm_tuned_prepare(bm_tuned *tuned, const bm_call *call, const bm_plan *plan, bm_writing *writing, bm_error *err) {
    if (!(tuned->effort = bm_effort_find(call->options->effort, err)) || !choose_products(tuned, call, plan, err) ||
        !(tuned->network = bm_groundwork_network(call, err)) || !(tuned->teacher = bm_groundwork_teacher(call, err)) ||
        (!tuned->effort->gradients && !make_room_for_head_inputs(call->groundwork, plan, err)) ||
        (call->options->stats && !(tuned->statistics = bm_groundwork_given_statistics(call, err))))
        return false;
    /* A file settles the number of windows, and with an unfinished folder the text settles the effort. Otherwise the
     * estimate comes first, since sampling is slow. */
    bool text_first =
        call->options->text || *call->groundwork->pass.text || bm_output_is_unfinished(call->output, NULL);
    return (text_first || announce(tuned, call, plan, err)) && get_text(tuned, call, plan, err) &&
           name_job(tuned, call, plan, writing, err) && (!text_first || announce(tuned, call, plan, err));
}

static bool tune_and_gather(void *context, const char *path, bm_expert_use *use, bm_error *err) {
    const bm_tuning_job *job = context;
    bm_gatherer *gatherer =
        bm_gatherer_new(job->network, job->machine, job->text->windows * job->text->length, path, use, err);
    bool ok = gatherer && bm_tune(job, gatherer, err);
    bm_gatherer_free(gatherer);
    return ok;
}

static bool train(bm_tuning_job job, const bm_statistics *statistics, const bm_call *call, bm_error *err) {
    bm_training_result result;
    job.held = &call->groundwork->held;
    job.statistics = statistics;
    job.block_layers = call->options->train_layers;
    if (!bm_train(&job, &result, err))
        return false;
    if (!result.blocks)
        return true;
    bm_json *training = bm_json_put(call->result, "training", bm_json_new_object());
    bm_json_put_integer(training, "blocks", result.blocks);
    bm_json_put_integer(training, "rounds", result.rounds);
    bm_json_put_real(training, "kl_before", result.kl_before);
    bm_json_put_real(training, "kl_after", result.kl_after);
    if (result.kl_after < result.kl_before)
        bm_note(call->machine.observer, "training lowered the held-out KL from %.3g to %.3g", result.kl_before,
                result.kl_after);
    else
        bm_note(call->machine.observer,
                "training did not lower the held-out KL, so the output is that of --effort normal");
    return true;
}

bool bm_tuned_write(bm_tuned *tuned, const bm_call *call, bm_writing *writing, bm_error *err) {
    const bm_plan *plan = writing->milling.plan;
    if (!(tuned->tuned_tiles = bm_tuned_tiles_new(plan, &call->machine, writing->output, err)))
        return false;
    bm_groundwork *ground = call->groundwork;
    bm_tuning_job job = {tuned->network,
                         &call->machine,
                         &ground->text,
                         tuned->effort,
                         tuned->products,
                         tuned->tuned_tiles,
                         writing->output,
                         tuned->gradient_products,
                         ground->head_inputs.hessian ? &ground->head_inputs : NULL,
                         .teacher = tuned->teacher == tuned->network ? NULL : tuned->teacher};
    /* Statistics of smoothed inputs serve no other plan. */
    const bm_name origin = bm_name_of("tuning in %s %s", bm_dtype_name(tuned->products),
                                      bm_job_smooths(&job) ? writing->destination.job.text : "");
    tuned->statistics = tuned->statistics ? tuned->statistics : bm_groundwork_statistics(ground, origin.text);
    job.gathered = tuned->statistics && !call->options->stats ? bm_statistics_file(tuned->statistics) : NULL;
    if (!bm_call_to_tuning(call, &job, !tuned->statistics, err))
        return false;
    bool ok =
        tuned->statistics
            ? bm_tune(&job, NULL, err)
            : (tuned->statistics = bm_groundwork_keep(
                   ground, bm_passing_statistics(call, plan->source, tune_and_gather, &job, err), origin.text)) != NULL;
    ground->has_gradients |= ground->gradients && tuned->effort->gradients;
    writing->milling.tuned_tiles = tuned->tuned_tiles;
    writing->milling.statistics = tuned->statistics;
    return ok && (!tuned->effort->trains || train(job, tuned->statistics, call, err));
}

void bm_tuned_score(const bm_tuned *tuned, const bm_call *call) {
    const bm_batch *text = &call->groundwork->held;
    if (!text->count) {
        bm_note(call->machine.observer, "no text was left to check the result on; score it with bitmill eval");
        return;
    }
    bm_error err;
    bm_runnable output;
    bm_quality qualities[2];
    bm_arena arena = {0};
    if (bm_runnable_open(&output, call, bm_call_written(call), NULL, &err) &&
        bm_compare(&call->machine, (bm_network *[]){tuned->teacher, output.network}, 2, text, qualities, &arena, NULL,
                   &err)) {
        bm_json *held = bm_json_put(call->result, "quality", bm_json_new_object());
        bm_json_put_integer(held, "tokens", text->count);
        bm_json_put_real(held, "kl", qualities[1].kl);
        bm_json_put_real(held, "kl_standard_error", qualities[1].kl_standard_error);
        bm_json_put_real(held, "top1", qualities[1].top1);
        bm_json_put_real(held, "perplexity", qualities[1].perplexity);
        bm_json_put_real(held, "source_perplexity", qualities[0].perplexity);
        if (tuned->effort->trains)
            bm_json_put_boolean(held, "optimistic", true);
        bm_json_put_boolean(held, "weights_only", bm_tell_of_simulation(output.source, call->machine.observer));
    } else {
        bm_warn(call->machine.observer, "the output is written, but was not scored on the held-out text: %s",
                err.message);
    }
    bm_arena_free(&arena);
    bm_runnable_close(&output);
}

void bm_tuned_free(bm_tuned *tuned) {
    bm_tuned_tiles_free(tuned->tuned_tiles);
    *tuned = (bm_tuned){0};
}
