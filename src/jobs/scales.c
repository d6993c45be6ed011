#include "jobs/scales.h"

#include "base/sizes.h"
#include "jobs/forward.h"
#include "plan/steps.h"
#include "report/scales.h"

static bool is_static(const bm_item *item) {
    return item->encoding.grid.scheme.activations == BM_ACTIVATIONS_STATIC;
}

static bool needs_peak(const bm_item *item) {
    return bm_item_is_cache_scale(item) || (is_static(item) && !bm_item_inherits_input_scale(item));
}

/* A forward pass runs the language model alone. */
static bool is_beyond_pass(const bm_item *item) {
    return bm_role_is_tower(item->weight->module.role);
}

/* ---- Refusals ---- */

/* Items whose scales have no data. Zero-initialise. */
typedef struct {
    bm_tally names;
    const bm_item *first, *first_matrix; /* the second is NULL if all are of the KV cache */
    bool cache;
} lack;

static void add_lack(lack *lacking, const bm_item *item) {
    bm_tally_add(&lacking->names, item->name);
    lacking->first = lacking->first ? lacking->first : item;
    if (bm_item_is_cache_scale(item))
        lacking->cache = true;
    else if (!lacking->first_matrix)
        lacking->first_matrix = item;
}

static bm_name scheme_advice(const bm_item *matrix) {
    const char *scheme = matrix->encoding.grid.scheme.kind == BM_NVFP4 ? "nvfp4" : "fp8-channel";
    const char *role = BM_ROLE_NAMES[matrix->weight->module.role];
    return is_beyond_pass(matrix)
               ? bm_name_of("pass --set %s=keep, or a weight-only or dynamic scheme: --set %s=%s", role, role, scheme)
               : bm_name_of("choose a weight-only or dynamic scheme, such as %s", scheme);
}

/* `cause` says why there are no peaks, and `remedy` how to get them. */
static bool refuse(const bm_call *call, const lack *lacking, const char *cause, const char *remedy, bm_error *err) {
    return !lacking->first ||
           bm_unsound(call->machine.observer, err, BITMILL_ERROR_INPUT,
                      "the static scales of %s cannot be calibrated, and 1.0 in their place can ruin a model: %s. %s; "
                      "or %s%s%s",
                      bm_tally_show(&lacking->names).text, cause, remedy,
                      lacking->first_matrix ? scheme_advice(lacking->first_matrix).text : "",
                      lacking->first_matrix && lacking->cache ? ", and " : "",
                      lacking->cache ? "go without the FP8 KV cache that --kv-cache or the recipe asks for" : "");
}

static const char OTHER_STATISTICS[] = "Give --stats with peaks from another program (docs/reference/statistics.md)";

/* ---- Before the work ---- */

/* An obstacle's message goes on to advice that is meant for other jobs. */
static bm_name cause_of(const bm_error *obstacle) {
    const char *end = strstr(obstacle->message, ". ");
    return bm_name_of("%.*s", (int)bm_min(end ? end - obstacle->message : INT32_MAX, 500), obstacle->message);
}

/* For a job whose rounding would need no forward pass. */
static bool foresee_pass(const bm_call *call, const bm_plan *plan, const lack *scales, bool *runs, bm_error *err) {
    bm_error obstacle;
    bm_network *network = bm_network_build(plan->source, &obstacle);
    bool built = network != NULL;
    *runs = built && (call->options->text || bm_check_own_peaks(call, network, &obstacle));
    bm_network_free(network);
    if (!built && obstacle.status == BITMILL_ERROR_MEMORY) {
        *err = obstacle;
        return false;
    }
    if (*runs && !call->options->text)
        bm_note(call->machine.observer, "quantize calibrates the static scales of %s on text that the model writes; %s",
                bm_tally_show(&scales->names).text,
                call->options->part ? "each part does so anew, and one whose machine writes other text is refused; "
                                      "`bitmill calibrate` and --stats would avoid both"
                                    : "--text or --stats would give it other data");
    return *runs || refuse(call, scales, cause_of(&obstacle).text,
                           built ? "With --text FILE, --rounding nearest calibrates the scales and tunes nothing"
                                 : OTHER_STATISTICS,
                           err);
}

bool bm_scales_foresee(const bm_call *call, const bm_plan *plan, bool *has_peaks, bm_error *err) {
    lack reached = {0}, beyond = {0};
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (needs_peak(item))
            add_lack(is_beyond_pass(item) && !call->options->stats && !plan->options->converts ? &beyond : &reached,
                     item);
    *has_peaks = reached.first && !plan->options->converts;
    if (plan->options->converts)
        return refuse(call, &reached, "the source has none that fit, and convert does not run the model",
                      "Use `bitmill quantize`, which does", err);
    return refuse(call, &beyond, "the forward pass does not reach MTP layers and vision or audio towers",
                  OTHER_STATISTICS, err) &&
           (!reached.first || call->options->stats || plan->options->method >= BM_WEIGHTED ||
            foresee_pass(call, plan, &reached, has_peaks, err));
}

/* ---- With the statistics at hand ---- */

static bm_statistic_name peak_name(const bm_item *item) {
    const bm_module *module = &item->weight->module;
    return bm_item_is_cache_scale(item)
               ? bm_statistic_of_layer(module->layer, item->action == BM_KEY_SCALE ? "key_peak" : "value_peak")
               : bm_statistic_of_module(module, "peak");
}

static bool has_peak(const bm_statistics *statistics, const bm_item *item) {
    float peaks[2] = {0};
    if (!bm_item_is_cache_scale(item))
        return bm_statistics_input_peak(statistics, &item->weight->module) > 0;
    bm_statistics_cache_peaks(statistics, item->weight->module.layer, &peaks[0], &peaks[1]);
    return peaks[item->action == BM_VALUE_SCALE] > 0;
}

bool bm_scales_settle(const bm_call *call, const bm_plan *plan, const bm_statistics *statistics, bm_error *err) {
    const bm_options *options = call->options;
    bm_scale_origins origins = {.data = options->stats  ? BM_STATISTICS_FILE
                                        : options->text ? BM_TEXT_FILE
                                                        : BM_OWN_TEXT};
    lack lacking = {0};
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        if (!needs_peak(item)) {
            origins.from_source += is_static(item) || bm_kv_scale_owner(&item->weight->module, &(int){0});
        } else if (statistics && has_peak(statistics, item)) {
            origins.calibrated++;
        } else {
            origins.uncalibrated++;
            if (statistics && (options->stats || !is_beyond_pass(item)))
                add_lack(&lacking, item);
        }
    }
    bm_report_scales(&origins, call->result);
    return !lacking.first ||
           refuse(call, &lacking,
                  bm_name_of("%.400s has no %.500s above zero", options->stats ? options->stats : "the forward pass",
                             peak_name(lacking.first).text)
                      .text,
                  options->stats ? "Add the peaks (docs/reference/statistics.md)" : OTHER_STATISTICS, err);
}
