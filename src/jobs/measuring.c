#include "jobs/measuring.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "jobs/estimate.h"
#include "jobs/forward.h"
#include "jobs/groundwork.h"
#include "jobs/products.h"
#include "jobs/quantize_tuned.h"
#include "jobs/ranks.h"
#include "measure/probing.h"
#include "output/copies.h"
#include "output/digest.h"
#include "output/folder.h"
#include "tune/gradients.h"

#include <stdlib.h>

/* Where the rounding has no backward pass to share, a few tokens are enough to rank matrices. */
enum { USUAL_WINDOWS = 8, MOST_WINDOWS = 32, MOST_LENGTH = 256 };

static bm_batch short_sizes(const bm_options *options, int64_t most) {
    return (bm_batch){.windows = options->windows ? bm_min(options->windows, most) : USUAL_WINDOWS,
                      .length = options->window ? bm_min(options->window, MOST_LENGTH) : MOST_LENGTH};
}

static bool get_short_text(const bm_call *call, const bm_network *network, int64_t most, bm_batch *text,
                           bm_error *err) {
    bm_options options = *call->options;
    bm_call shorter = *call;
    options.windows = short_sizes(call->options, most).windows;
    options.window = short_sizes(call->options, most).length;
    shorter.options = &options;
    shorter.texts = NULL;
    return bm_calibration_text(&shorter, network, text, NULL, err);
}

/* The file goes where tuning will look for it, although the output is not begun until there is a plan. */
static bool share_with_tuning(const bm_call *call, bm_gradient_job *job, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    uint64_t content = 0;
    if (!bm_copy_hash_all(ground->source->store, &call->machine, &content, err))
        return false;
    job->origin = bm_digest_more(ground->pass, &content, sizeof content);
    job->spares_other = !ground->gradients && !call->options->force && bm_output_is_unfinished(call->output, NULL);
    job->path = ground->gradients ? ground->gradients : bm_groundwork_early_gradients(call, err);
    job->team = call->machine.team;
    return job->path != NULL;
}

static bool require_memory(const bm_call *call, const bm_gradient_job *job, bm_error *err) {
    const bm_machine *machine = &call->machine;
    bm_gradient_cost cost;
    if (!bm_algebra_load(err) || !bm_gradient_cost_of(job, &cost, err))
        return false;
    const int64_t reserve = bm_max(cost.reserve, bm_trial_bytes(job->network, machine, job->text));
    return bm_machine_require(machine, bm_workspace_bytes(machine, reserve) + bm_timing_bytes(machine, job->products),
                              "measuring this model", err);
}

static bool shares_pass(const bm_gradient_job *job) {
    return job->pricing == BM_TUNED && job->effort->gradients;
}

static bm_batch tuning_sizes(const bm_call *call, const bm_network *network) {
    const bm_batch asked = {.windows = bm_calibration_count(call, network), .length = bm_window_length(call)};
    return call->groundwork->text.ids ? call->groundwork->text : asked;
}

/* This is the first time that a job gives, so it covers any tuning that follows, although there is no plan yet. */
static double seconds_of(const bm_call *call, const bm_gradient_job *job, const bm_batch *sizes, bool tunes) {
    const bm_network *network = job->network;
    const bm_batch text = tuning_sizes(call, network);
    const bm_batch held = {.windows = bm_min(BM_HELD_WINDOWS, text.windows), .length = text.length};
    bm_tuning_job tuning = {network, NULL, &text, job->effort, BM_F32, .held = &held};
    bm_work work = {.team = tunes ? call->machine.team : NULL};
    bm_error later;
    if (!shares_pass(job))
        bm_count_writing(&work, call, network, sizes->windows, sizes->length);
    if ((tunes || shares_pass(job)) && !text.ids)
        bm_count_writing(&work, call, network, text.windows + held.windows, text.length);
    bm_count_gradients(&work, network, sizes, job->products, tunes && shares_pass(job) ? job->effort : NULL, true);
    if (tunes && bm_choose_products(call, true, &tuning.products, &later))
        bm_count_tuning(&work, &tuning);
    return bm_estimate_seconds(&work, &call->machine, network);
}

static bool announce(const bm_call *call, const bm_gradient_job *job, bm_error *err) {
    const bm_machine *machine = &call->machine;
    const bool tunes = job->pricing == BM_TUNED && call->command->writes_model;
    const bm_batch sizes = job->text->ids     ? *job->text
                           : shares_pass(job) ? tuning_sizes(call, job->network)
                                              : short_sizes(call->options, MOST_WINDOWS);
    if (!bm_algebra_load(err))
        return false;
    const bm_name time = machine->accelerator
                             ? bm_name_of("with the %s", machine->accelerator->facts.name)
                             : bm_name_of("about %s%s", bm_show_seconds(seconds_of(call, job, &sizes, tunes)).text,
                                          !tunes                     ? ""
                                          : call->groundwork->shared ? " with the first size's tuning"
                                                                     : " with the tuning");
    bm_note(machine->observer, "measured allocator: one backward pass over %s tokens%s, %s",
            bm_show_count(sizes.windows * sizes.length).text, tunes && shares_pass(job) ? ", which tuning shares" : "",
            time.text);
    return true;
}

/* A file settles the number of windows. Otherwise the estimate comes first, since sampling is slow. */
static bool find_prices(const bm_call *call, bm_gradient_job *job, bm_batch *short_text, bm_error *err) {
    bm_gradients gradients = {0};
    if (!(job->effort = bm_effort_find(call->options->effort, err)))
        return false;
    const bool shares = shares_pass(job), from_file = call->options->text != NULL;
    job->text = shares ? &call->groundwork->text : short_text;
    bool ok = (!shares || bm_choose_products(call, true, &job->products, err)) &&
              (from_file || announce(call, job, err)) &&
              (shares ? bm_groundwork_text(call, true, err) && bm_check_held_out(call, job->effort, err) &&
                            (!call->command->writes_model || share_with_tuning(call, job, err))
                      : get_short_text(call, job->network, MOST_WINDOWS, short_text, err)) &&
              require_memory(call, job, err) && (!from_file || announce(call, job, err)) &&
              (!job->team || bm_call_to_gradients(call, job, err)) && bm_take_gradients(job, &gradients, err);
    call->groundwork->has_gradients = ok && job->path;
    bm_gradients_close(&gradients);
    return ok;
}

static bool measure(const bm_call *call, bm_measurements *found, bm_error *err) {
    const bm_source *source = call->groundwork->source;
    const int64_t count = (int64_t)source->weights.count;
    bm_gradient_job job = {bm_groundwork_network(call, err), &call->machine, .products = BM_F32,
                           .pricing = found->method};
    bm_batch short_text = {0};
    double *plain = NULL;
    bool ok = job.network && (job.prices = bm_allocate_zeroed(count, sizeof *job.prices, err)) &&
              (plain = bm_allocate(count, sizeof *plain, err)) && find_prices(call, &job, &short_text, err) &&
              bm_prices_to_sensitivities(source, job.prices, plain, found->sensitivity, err) &&
              bm_check_prediction(job.network, &call->machine, job.text, plain, &found->check, err);
    found->tokens = ok ? job.text->windows * job.text->length : 0;
    bm_batch_free(&short_text);
    free(job.prices);
    free(plain);
    return ok;
}

/* For a folder that the first edition began. That never measured for tuned rounding. */
static bool measure_as_at_first(const bm_call *call, bm_measurements *found, bm_error *err) {
    const bm_network *network = bm_groundwork_network(call, err);
    bm_batch text = {0};
    found->method = found->method == BM_NEAREST ? BM_NEAREST : BM_WEIGHTED;
    bm_note(call->machine.observer, "%s was begun by an earlier version, so the model is measured as it was then",
            call->output);
    bool ok =
        network && get_short_text(call, network, USUAL_WINDOWS, &text, err) &&
        bm_probe_sensitivity(network, &call->machine, &text, found->method == BM_WEIGHTED, found->sensitivity, err) &&
        bm_check_prediction(network, &call->machine, &text, found->sensitivity, &found->check, err);
    found->tokens = text.windows * text.length;
    bm_batch_free(&text);
    return ok;
}

static bool obtain(const bm_call *call, const bm_source *source, bm_measurements *found, bm_error *err) {
    const char *path = call->options->measurements;
    const bm_method method = found->method;
    if (path && bm_path_kind_of(path) != BM_PATH_ABSENT) {
        if (!bm_measurements_read(found, source, path, err))
            return false;
        if (found->method != method)
            bm_note(call->machine.observer,
                    "%s was measured for %s rounding; it serves, but a new file would fit this one better", path,
                    BM_METHODS[found->method].name);
        return true;
    }
    /* Read back, so that this run plans from the very numbers that later ones will. */
    return (!path || bm_call_check_new_file(call, source->store, path, err)) &&
           (bm_call_edition(call) == 1 ? measure_as_at_first : measure)(call, found, err) &&
           (!path ||
            (bm_measurements_write(found, source, path, err) && bm_measurements_read(found, source, path, err)));
}

bool bm_call_measure(const bm_call *call, bm_plan_options *plan_options, bm_error *err) {
    const bm_source *source = call->groundwork->source;
    bm_measurements *found = &call->groundwork->measurements;
    if (!found->sensitivity) {
        found->method = plan_options->method >= BM_WEIGHTED ? plan_options->method : BM_NEAREST;
        if (!(found->sensitivity = bm_allocate_zeroed((int64_t)source->weights.count, sizeof(double), err)) ||
            !obtain(call, source, found, err))
            return false;
        bm_note(call->machine.observer,
                "on %d random mixed plans, predicted damage ranks as real KL does with a correlation of %.2f",
                BM_CHECKED_PLANS, found->check.rank_correlation);
    }
    plan_options->sensitivity = found->sensitivity;
    plan_options->sensitivity_is_tuned = found->method == BM_TUNED;
    bm_measurements_describe(found, bm_json_put(call->result, "measurements", bm_json_new_object()));
    return true;
}
