/* A plan that leaves most of the layers in floats, though nobody asked it to, is of no use. */
#include "base/quantity.h"
#include "plan/steps.h"
#include "source/doubts.h"

#include <math.h>

/* Weights of one cause that stay in floats. */
typedef struct kept {
    double parameters;
    bm_tally modules;
    const char *reason; /* the first one's */
} kept;

static void keep(kept *all, const bm_weight *weight, const bm_choice *choice) {
    all->parameters += (double)bm_module_parameters(&weight->module);
    all->reason = all->reason ? all->reason : choice->reason;
    bm_tally_add(&all->modules, weight->module.name);
}

static bool refuse_doubtful(const bm_plan *plan, const kept *doubtful, int percent, bm_observer *observer,
                            bm_error *err) {
    bm_text file = {0};
    bool assumes_halves = false;
    bool ok = bm_suggest_family(plan->source, &file, &assumes_halves, err) &&
              bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                         "%s%d%% of the layers' weights would stay in floats, since no family says what they are: %s; "
                         "describe them in a file for --family%s%s%s",
                         percent == 100 ? "nearly nothing is quantized: " : "", percent,
                         bm_tally_show(&doubtful->modules).text,
                         assumes_halves ? ", adding \"interleaved\": true if the rows of gate and up alternate" : "",
                         file.length ? ". Their shapes suggest this one: " : ", as docs/families.md shows",
                         bm_text_string(&file));
    bm_text_free(&file);
    return ok;
}

bool bm_plan_vet_coverage(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_source *source = plan->source;
    kept doubtful = {0}, forced = {0};
    double whole = 0;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        const bm_choice *choice = &plan->choices[i];
        bool in_doubt = bm_weight_is_doubtful(weight), asked = choice->rank >= BM_RANK_RULES && !choice->literal;
        if (weight->module.layer < 0 || choice->dropped || !(weight->module.is_matrix || in_doubt))
            continue;
        whole += (double)bm_module_parameters(&weight->module);
        if (bm_scheme_is_quantized(choice->scheme))
            continue;
        if (choice->rank == BM_RANK_FORCED)
            keep(&forced, weight, choice);
        else if (in_doubt && !asked)
            keep(&doubtful, weight, choice);
    }
    double left = doubtful.parameters + forced.parameters;
    if (plan->options->converts || !bm_scheme_is_quantized(plan->base) || 2 * left <= whole)
        return true;
    int percent = (int)lround(100 * left / whole);
    if (doubtful.parameters >= forced.parameters)
        return refuse_doubtful(plan, &doubtful, percent, observer, err);
    return bm_unsound(observer, err, BITMILL_ERROR_UNSUPPORTED,
                      "%d%% of the layers' weights would stay in floats, since %s: %s; choose another scheme, format "
                      "or runtime, or keep them by name, with --set %s",
                      percent, forced.reason, bm_tally_show(&forced.modules).text,
                      bm_quote("%s=keep", forced.modules.first).text);
}
