/* What a self-describing container says of the model, and what its files are called. */
#include "engine/summary.h"
#include "plan/steps.h"
#include "source/label.h"

#include <ctype.h>

bool bm_plan_describe(bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_source *source = plan->source;
    if (!plan->format->describe)
        return true;
    bm_name label = bm_source_label(source);
    bm_describing model = {source->store,
                           source->family,
                           bm_after_last(label.text, '/'),
                           source->embedding ? source->embedding->module.rows : 0,
                           NULL,
                           observer};
    bool ok = plan->format->admits(source->store, source->family, err) &&
              (model.arithmetic = bm_summarise_arithmetic(source, err)) &&
              plan->format->describe(&model, &plan->metadata, err);
    bm_json_free(model.arithmetic);
    return ok;
}

/* The usual preset of the base that holds the most parameters. */
static const bm_preset *nearest_preset(const bm_plan *plan) {
    const bm_preset *best = plan->format->preset_at(0), *preset = NULL;
    int64_t most = 0;
    for (size_t i = 0; (preset = plan->format->preset_at(i)); i++) {
        bm_scheme base = bm_scheme_named(preset->base);
        int64_t parameters = 0;
        for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
            parameters +=
                bm_scheme_same_values(item->encoding.grid.scheme, base) ? bm_item_rows(item) * item->slabs->cols : 0;
        best = parameters > most ? preset : best;
        most = parameters > most ? parameters : most;
    }
    return best;
}

bool bm_plan_label(bm_plan *plan, bm_placement *placement, bm_error *err) {
    if (!plan->format->describe)
        return true;
    const bm_preset *preset = plan->options->preset ? plan->options->preset : nearest_preset(plan);
    bm_name label = bm_source_label(plan->source);
    char *stem = bm_arena_format(&plan->arena, err, "%.100s-%s", bm_after_last(label.text, '/'), preset->name);
    for (char *at = stem; at && *at; at++)
        if (!isalnum((unsigned char)*at) && (at == stem || (*at != '-' && *at != '.')))
            *at = '_';
    placement->metadata = &plan->metadata;
    placement->file_type = preset->number;
    return (placement->stem = stem) != NULL;
}
