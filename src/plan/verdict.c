/* Which runtime a plan is made for, and whether it loads there.
 *
 * Without --runtime, every runtime of the format is asked. The output is sound if the format's usual one loads it, or
 * another in which a test has loaded the family, and if none would take it and compute wrongly. */
#include "plan/steps.h"

#include <stdio.h>

static bool is_demanded(const bm_plan *plan) {
    return plan->options->runtime || plan->options->ranks;
}

const bm_runtime *bm_plan_runtime(const bm_plan *plan) {
    if (plan->stand_in || plan->options->runtime)
        return plan->stand_in ? plan->stand_in : plan->options->runtime;
    bm_target usual = bm_plan_target(plan, bm_format_runtime(plan->format));
    return usual.runtime && !is_demanded(plan) && bm_target_lacks_model(&usual) ? NULL : usual.runtime;
}

void bm_plan_choose_runtime(bm_plan *plan) {
    const bm_source *source = plan->source;
    bool has_towers = false;
    for (size_t i = 0; i < source->weights.count; i++)
        has_towers |= bm_role_is_sense(source->weights.items[i].module.role) && !plan->choices[i].dropped;
    const bm_runtime *runtime = bm_model_runtime(plan->format, source->family, source->config, has_towers);
    plan->stand_in = !plan->options->runtime && bm_runtime_runs_towers(runtime) ? runtime : NULL;
    if (plan->stand_in && !source->tied && bm_plan_copies_head(plan))
        plan->stand_in = NULL;
}

static bool may_stand_in(const bm_plan *plan, const bm_runtime *runtime) {
    const bm_source *source = plan->source;
    const char *type = bm_json_get_string(source->config, "model_type");
    return !is_demanded(plan) && !bm_runtime_is_unverified(runtime) &&
           (!source->family->known || bm_targets_tested(&source->family->targets, bm_runtime_name(runtime), type));
}

/* What the format's other runtimes make of an output. */
typedef struct opinions {
    const bm_runtime *loader;   /* the first that loads it */
    const bm_runtime *stand_in; /* the first of those whose word is as good as the usual one's */
    bm_error misread;           /* why one would compute wrongly; no status if none would */
} opinions;

/* Notes each that does not load it. */
static opinions ask_others(const bm_plan *plan, const bm_contents *contents, bm_observer *observer) {
    opinions found = {0};
    const bm_runtime *other = NULL;
    for (size_t i = 1; !plan->options->runtime && (other = bm_format_runtime_at(plan->format, i)); i++) {
        bm_target target = bm_plan_target(plan, other);
        const bm_limit *limit = bm_target_limit(&target, NULL, (bm_scheme){0});
        bm_error cause;
        if (bm_target_loads_all(&target, contents, &cause)) {
            found.loader = found.loader ? found.loader : other;
            found.stand_in = found.stand_in || !may_stand_in(plan, other) ? found.stand_in : other;
        } else if (limit && limit->silent) {
            found.misread = cause;
        } else {
            bm_note(observer, "%s", cause.message);
        }
    }
    return found;
}

static bool refuse(const bm_plan *plan, const bm_error *cause, const bm_runtime *other, bm_observer *observer,
                   bm_error *err) {
    const bm_plan_options *options = plan->options;
    const char *advice = strstr(cause->message, "this would load:");
    bool requantizes = options->converts && advice && (strstr(advice, "--scheme") || strstr(advice, "--set"));
    const char *aside = !requantizes       ? ""
                        : options->runtime ? " (with `bitmill quantize`)"
                                           : " (with `bitmill quantize`; given --runtime, convert looks for a scheme "
                                             "that loads and holds the values)";
    const char *joint = !other ? "" : advice ? ", or --runtime " : "; this would load: --runtime ";
    return bm_unsound(observer, err, cause->status, "%s%s%s%s", cause->message, aside, joint,
                      other ? bm_runtime_name(other) : "");
}

bool bm_plan_consult_runtimes(bm_plan *plan, const bm_contents *contents, bm_observer *observer, bm_error *err) {
    bm_target target = bm_plan_target(plan, bm_plan_runtime(plan));
    if (!target.runtime)
        return plan->options->ranks <= 1 ||
               bm_fail(err, BITMILL_ERROR_USAGE, "--tp needs a runtime, and no stock one loads %s", plan->format->name);
    bm_error cause;
    bool loads = bm_target_accepts_all(&target, contents, &cause);
    if (!loads && cause.status == BITMILL_ERROR_MEMORY)
        return bm_fail_memory(err);
    opinions others = ask_others(plan, contents, loads ? observer : NULL);
    if (loads)
        return !others.misread.status || refuse(plan, &others.misread, target.runtime, observer, err);
    if (!others.stand_in)
        return refuse(plan, &cause, others.loader, observer, err);
    plan->stand_in = others.stand_in;
    bm_warn(observer, "this is for %s alone: %s", bm_runtime_release(others.stand_in), cause.message);
    return true;
}
