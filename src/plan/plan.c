#include "plan/plan.h"

#include "plan/damage.h"
#include "plan/steps.h"

#include <stdlib.h>

static bool has_cache_scales(const bm_source *source) {
    for (size_t i = 0; i < source->weights.count; i++)
        if (bm_kv_scale_owner(&source->weights.items[i].module, &(int){0}))
            return true;
    return false;
}

/* The source's FP8 cache is passed on only with scales: its own, or those of a job that has data anyway. */
static bool decide_kv_cache(bm_plan *plan, bm_observer *observer) {
    const bm_plan_options *options = plan->options;
    const bm_declaration *own = plan->source->declaration;
    bool inherited = own && bm_declaration_facts(own)->fp8_kv_cache && !options->recipe_format;
    if (options->fp8_kv_cache && !plan->format->kv_scales[0])
        bm_note(observer, "the recipe's FP8 KV cache is left out: %s cannot declare one", plan->format->name);
    if (!plan->format->kv_scales[0] || !(options->fp8_kv_cache || inherited))
        return false;
    if (options->fp8_kv_cache || options->calibrated || has_cache_scales(plan->source))
        return true;
    bm_note(observer, "the source declares an FP8 KV cache without scales, so the output declares none; `bitmill "
                      "quantize --kv-cache fp8` calibrates one");
    return false;
}

/* What was not measured goes by rule. */
static bool find_sensitivity(bm_plan *plan, bm_error *err) {
    const double *measured = plan->options->sensitivity;
    size_t count = plan->source->weights.count;
    if (!(plan->sensitivity = bm_allocate((int64_t)count, sizeof(double), err)) ||
        !bm_sensitivity_by_rule(plan->source, plan->sensitivity, err))
        return false;
    for (size_t i = 0; measured && i < count; i++)
        plan->sensitivity[i] = measured[i] < 0 ? plan->sensitivity[i] : measured[i];
    return true;
}

/* A self-describing source may have no plain floats but those that it must hold as F32. */
static bm_dtype usual_dtype(const bm_source *source) {
    for (size_t i = 0; source->store->container->self_describing && i < source->stored.count; i++)
        if (source->dtype == BM_F32 && source->stored.items[i].format)
            return BM_BF16;
    return source->dtype;
}

bm_plan *bm_plan_make(const bm_source *source, bm_plan_options *options, bm_observer *observer, bm_error *err) {
    bm_plan *plan = bm_allocate_zeroed(1, sizeof *plan, err);
    if (!plan)
        return NULL;
    *plan = (bm_plan){.source = source,
                      .options = options,
                      .format = options->format,
                      .base = options->base,
                      .dtype = options->casts ? options->dtype : usual_dtype(source)};
    plan->fp8_kv_cache = decide_kv_cache(plan, observer);
    plan->choices = bm_allocate_zeroed((int64_t)source->weights.count, sizeof *plan->choices, err);
    if (plan->choices) {
        bm_plan_choose_runtime(plan);
        bm_plan_remark_on_source(plan, observer);
    }
    if (plan->choices && bm_plan_describe(plan, observer, err) && find_sensitivity(plan, err) &&
        bm_plan_choose(plan, observer, err) &&
        (options->allocator < BM_ALLOCATOR_RULES || bm_plan_fit(plan, observer, err)) &&
        bm_plan_settle(plan, observer, err) && bm_plan_list_items(plan, err) && bm_plan_lay_out(plan, err) &&
        bm_plan_vet_coverage(plan, observer, err) && bm_plan_vet(plan, observer, err) &&
        bm_plan_compose(plan, observer, err)) {
        bm_plan_remark_on_output(plan, observer);
        return plan;
    }
    bm_plan_free(plan);
    return NULL;
}

void bm_plan_forget_layout(bm_plan *plan) {
    for (size_t i = 0; i < plan->files.count; i++)
        bm_text_free(&plan->files.items[i].header);
    plan->files.count = plan->tensors.count = plan->items.count = 0;
    plan->parameters = plan->bytes = plan->file_bytes = 0;
    memset(&plan->aside, 0, sizeof plan->aside);
    bm_arena_free(&plan->arena);
    plan->arena = (bm_arena){0};
}

void bm_plan_clear(bm_plan *plan) {
    free(plan->side_files.items);
    bm_metadata_free(&plan->metadata);
    bm_text_free(&plan->index_tail);
    for (int i = 0; i < plan->documents.count; i++)
        bm_json_free(plan->documents.items[i].json);
    bm_plan_forget_layout(plan);
    free(plan->files.items);
    free(plan->tensors.items);
    free(plan->items.items);
    free(plan->choices);
    free(plan->sensitivity);
}

void bm_plan_free(bm_plan *plan) {
    if (plan)
        bm_plan_clear(plan);
    free(plan);
}
