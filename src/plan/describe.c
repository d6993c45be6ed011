/* What a self-describing container says of the model, and what its files are called. */
#include "base/sizes.h"
#include "engine/header.h"
#include "plan/steps.h"
#include "source/label.h"

#include <ctype.h>

/* A file in the source's own format has its header. What that says of an earlier rounding goes with the rounding. */
static bool inherit(bm_plan *plan, bm_error *err) {
    static const char *const STALE[] = {"general.quantized_by", "quantize.imatrix.file", "quantize.imatrix.dataset",
                                        "quantize.imatrix.entries_count", "quantize.imatrix.chunks_count"};
    const bm_store *store = plan->source->store;
    bm_metadata *metadata = &plan->metadata;
    metadata->values = bm_json_new_object();
    metadata->inherited = &store->metadata;
    const bm_metadata *amendments = plan->options->amendments;
    const bm_json *vectors = amendments && amendments->vectors ? amendments->vectors : store->metadata.vectors;
    metadata->vectors = vectors ? bm_json_share(vectors) : NULL;
    bm_json_put_copy(metadata->values, "general.architecture",
                     bm_json_get(store->metadata.values, "general.architecture"));
    if (!bm_json_has(store->metadata.values, "general.quantization_version"))
        bm_json_put_integer(metadata->values, "general.quantization_version", 2);
    for (size_t i = 0; !plan->options->converts && i < BM_COUNT(STALE); i++)
        bm_json_put_null(metadata->values, STALE[i]);
    if (amendments && !bm_metadata_merge(metadata, amendments, err))
        return false;
    for (size_t i = 0; i < store->metadata.rearrangements.count; i++) {
        bm_rearrangement *rule = BM_PUSH(&metadata->rearrangements, err);
        if (!rule)
            return false;
        *rule = store->metadata.rearrangements.items[i];
    }
    return bm_json_check(metadata->values, err);
}

bool bm_plan_describe(bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_source *source = plan->source;
    if (!plan->format->describe)
        return true;
    if (source->store->container == plan->format->container)
        return inherit(plan, err);
    bm_name label = bm_source_label(source);
    return bm_describe_in_format(plan->format, source, bm_after_last(label.text, '/'), observer, &plan->metadata, err);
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
    const bm_preset *preset = plan->options->converts ? bm_preset_of_store(plan->source->store) : plan->options->preset;
    preset = preset ? preset : nearest_preset(plan);
    char *stem = bm_arena_format(&plan->arena, err, "%.100s-%s", bm_source_stem(plan->source).text, preset->name);
    for (char *at = stem; at && *at; at++)
        if (!isalnum((unsigned char)*at) && (at == stem || (*at != '-' && *at != '.')))
            *at = '_';
    placement->metadata = &plan->metadata;
    placement->file_type = preset->number;
    return (placement->stem = plan->options->lone_file ? plan->options->lone_file : stem) != NULL;
}

bool bm_plan_write_chat(bm_plan *plan, bm_observer *observer, bm_error *err) {
    bool needed = bm_runtime_needs_index(plan->options->runtime);
    if (needed && plan->files.count > 1 &&
        !bm_unsound(observer, err, BITMILL_ERROR_UNSUPPORTED,
                    "%s imports splits, and then cannot load them; leave out --shard-size",
                    bm_runtime_release(plan->options->runtime)))
        return false;
    if (!plan->format->write_chat || (plan->options->lone_file && !needed) ||
        plan->format->write_chat(plan->source->store, &plan->metadata, &plan->index_tail))
        return bm_text_check(&plan->index_tail, err);
    (needed ? bm_warn : bm_note)(
        observer, "the chat template is more than fixed text around each turn, so the Modelfile has no TEMPLATE, and "
                  "Ollama 0.24 will use the most similar of its own; `ollama show --template` says which");
    return true;
}
