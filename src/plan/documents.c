/* The output's config and manifests. */
#include "base/sizes.h"
#include "model/config_keys.h"
#include "plan/steps.h"
#include "source/label.h"
#include "source/purpose.h"
#include "source/tie.h"
#include "store/hub/repository.h"
#include "store/named_files.h"

#include <stdio.h>
#include <stdlib.h>

/* Whether the config ties a head that is no longer the embedding's copy, so that loaders would overwrite it. */
static bool unties_head(const bm_plan *plan) {
    const bm_source *source = plan->source;
    const bm_choice *head = source->head && source->embedding ? bm_plan_choice(plan, source->head) : NULL;
    if (!head || head->dropped)
        return false;
    if (source->tied)
        return bm_scheme_is_packed(head->scheme) && !bm_plan_naming(plan);
    return bm_source_loaders_tie(source);
}

/* Of a tower that is left out, a count becomes 0 and a section goes. */
static void edit_section(const bm_plan *plan, bm_json *section) {
    for (size_t i = 0; i < BM_PROMISE_COUNT; i++) {
        const bm_json *promise = bm_json_get(section, BM_PROMISES[i].key);
        if (!promise || !bm_plan_leaves_out(plan, BM_PROMISES[i].role))
            continue;
        if (bm_json_type_of(promise) == BM_JSON_OBJECT)
            bm_json_remove(section, BM_PROMISES[i].key);
        else
            bm_json_put_integer(section, BM_PROMISES[i].key, 0);
    }
    if (unties_head(plan))
        bm_json_put_boolean(section, "tie_word_embeddings", false);
}

/* Loaders build each tower in the type that its own section names. */
static void name_dtype(bm_json *section, bm_dtype dtype) {
    static const char *const KEYS[] = {"torch_dtype", "dtype"};
    for (size_t i = 0; i < BM_COUNT(KEYS); i++)
        if (bm_json_has(section, KEYS[i]))
            bm_json_put_string(section, KEYS[i], bm_dtype_long_name(dtype));
    for (bm_json_member member = bm_json_first(section); member.key; member = bm_json_next(member))
        if (bm_ends_with(member.key, "_config"))
            name_dtype(member.value, dtype);
}

/* "_name_or_path" holds the folder that a section was once loaded from. */
static void remove_local_paths(bm_json *section) {
    const char *name = bm_json_get_string(section, "_name_or_path");
    if (name && *name && !bm_is_hub_name(name))
        bm_json_remove(section, "_name_or_path");
    for (bm_json_member member = bm_json_first(section); member.key; member = bm_json_next(member))
        remove_local_paths(member.value);
}

/* A config that was made from a header has only what bitmill's forward pass reads. Some loaders know RoPE's kind
 * only under its older key, and take no scaling that is none. */
static void complete_config(const bm_plan *plan, bm_json *config) {
    bm_json_append(bm_json_put(config, "architectures", bm_json_new_array()),
                   bm_json_new_string(bm_source_class(plan->source)));
    bm_json_put_string(config, "torch_dtype", bm_dtype_long_name(plan->dtype));
    if (!bm_json_has(config, "pad_token_id"))
        bm_json_put_null(config, "pad_token_id");
    const bm_json *defaults = bm_targets_setting(&plan->source->family->targets, "transformers", "defaults");
    for (bm_json_member m = bm_json_first(defaults); m.key; m = bm_json_next(m))
        if (!bm_json_has(config, m.key))
            bm_json_put_copy(config, m.key, m.value);
    bm_json *scaling = bm_json_get(config, "rope_scaling");
    const char *type = bm_json_get_string(scaling, "rope_type");
    if (bm_equal(type, "default") && bm_json_count(scaling) == 1)
        bm_json_remove(config, "rope_scaling");
    else if (type)
        bm_json_put_string(scaling, "type", type);
}

/* A runtime with a naming of its own may also load formats that have none. */
static const bm_naming *naming_of_reader(const bm_plan *plan) {
    const bm_runtime *runtime = plan->options->runtime;
    return plan->format->convention || !runtime
               ? bm_plan_naming(plan)
               : bm_family_naming(plan->source->family, bm_convention_find(bm_runtime_name(runtime)));
}

static bool start_config(bm_plan *plan, bm_error *err) {
    bm_json *config = plan->source->config ? bm_json_copy(plan->source->config) : bm_json_new_object();
    plan->documents.items[plan->documents.count++] =
        (bm_document){"config.json", config, {.indent = 2, .ascii = true, .final_newline = true}};
    if (!bm_json_check(config, err))
        return false;
    bm_strip_quantization(config);
    remove_local_paths(config);
    bm_forget_named_files(config, true);
    if (bm_plan_exports(plan))
        complete_config(plan, config);
    if (plan->options->casts)
        name_dtype(config, plan->dtype);
    edit_section(plan, config);
    if (bm_text_config(config) != config)
        edit_section(plan, (bm_json *)bm_text_config(config));
    bm_add_config_keys(naming_of_reader(plan), config);
    return true;
}

static size_t list_entries(const bm_plan *plan, bm_entry *entries) {
    size_t count = 0;
    for (size_t i = 0; i < plan->items.count; i++) {
        const bm_item *item = &plan->items.items[i];
        const bm_module *module = &item->weight->module;
        bool as_stored = item->encoding.grid.scheme.kind == BM_PLAIN && !item->halved && !item->slab_rows;
        bool foreign = item->action == BM_REPACK && bm_plan_keeps_foreign(plan, item->weight);
        if (module->is_matrix && !bm_item_is_cache_scale(item) && !foreign)
            entries[count++] =
                (bm_entry){.name = item->name,
                           .module = module,
                           .scheme = bm_plan_choice(plan, item->weight)->scheme,
                           .stack = item->rank == 3 ? item->shape[0] : 0,
                           .rows = as_stored && item->rank == 2 ? module->rows : item->shape[item->rank - 2],
                           .cols = as_stored && item->rank == 2 ? module->cols : item->shape[item->rank - 1]};
    }
    return count;
}

bool bm_plan_compose(bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_plan_options *options = plan->options;
    bm_entry *entries = bm_allocate((int64_t)plan->items.count, sizeof *entries, err);
    if (!entries)
        return false;
    bm_name label = bm_source_label(plan->source);
    size_t widths = bm_allocator_is_vendors(options->allocator) ? options->candidates.count : 0;
    bm_contents contents = {.entries = entries,
                            .entry_count = list_entries(plan, entries),
                            .tensors = plan->tensors.items,
                            .tensor_count = plan->tensors.count,
                            .base = plan->base,
                            .fp8_kv_cache = plan->fp8_kv_cache,
                            .by_fused_names = bm_runtime_needs_fused_names(options->runtime, plan->format),
                            .names_may_change = bm_family_may_be_renamed(plan->source->family),
                            .unnamed_head = bm_targets_unnamed_head(&plan->source->family->targets),
                            .rounding = options->rounding,
                            .family = plan->source->family->name,
                            .base_model = label.text,
                            .alignment = plan->alignment,
                            .nominal_bpw = bm_nominal_bpw(options),
                            .source = plan->source->declaration,
                            .recipe = options->recipe};
    for (size_t end = 0; widths && end < 2; end++) {
        bm_scheme candidate = options->candidates.items[end ? widths - 1 : 0];
        contents.nominal_bits[end] = bm_scheme_is_quantized(candidate) ? candidate.bits : 16;
    }
    bool ok = bm_plan_write_chat(plan, observer, err) &&
              (!plan->format->compose ||
               (start_config(plan, err) && plan->format->compose(&contents, &plan->documents, err))) &&
              bm_plan_consult_runtimes(plan, &contents, observer, err);
    free(entries);
    return ok;
}
