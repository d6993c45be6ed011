#include "plan/options.h"

#include "base/sizes.h"
#include "plan/plan_file.h"
#include "plan/typed_recipe.h"
#include "store/gguf.h"
#include "store/manifests.h"

#include <stdlib.h>

static bm_rule *add_rule(bm_plan_options *options, const char *selector, size_t length, const char *label,
                         bm_error *err) {
    bm_rule *rule = label ? BM_PUSH(&options->rules, err) : NULL;
    if (!rule || !(rule->text = bm_arena_copy_prefix(&options->arena, selector, length, err)))
        return NULL;
    rule->label = label;
    if (bm_selector_parse(rule->text, &rule->selector, err))
        return rule;
    bm_error_prefix(err, "%s", label);
    return NULL;
}

bool bm_plan_options_add_rule(bm_plan_options *options, const char *text, const char *origin, bool saved,
                              bm_error *err) {
    const char *scheme = bm_after_last(text, '=');
    if (scheme <= text + 1)
        return bm_fail(err, BITMILL_ERROR_INPUT, "expected SELECTOR=SCHEME, such as attention=int8-g128, not '%.200s'",
                       text);
    bm_rule *rule = add_rule(options, text, (size_t)(scheme - text - 1),
                             bm_arena_format(&options->arena, err, "%s %s", origin, text), err);
    if (!rule)
        return false;
    rule->saved = saved;
    rule->drop = bm_equal(scheme, "drop");
    return rule->drop || bm_scheme_parse(scheme, &rule->scheme, err) || bm_fail_within(err, "%s", rule->label);
}

bool bm_plan_options_add_drop(bm_plan_options *options, const char *selector, bm_error *err) {
    bm_rule *rule = add_rule(options, selector, strlen(selector),
                             bm_arena_format(&options->arena, err, "--drop %s", selector), err);
    if (rule)
        rule->drop = true;
    return rule != NULL;
}

static bool read_file(bm_plan_options *options, const char *path, bm_error *err) {
    bm_json *json = bm_json_load_saved(path, err);
    bool ok = json && (bm_is_plan_file(json) ? bm_plan_file_read(json, path, options, err)
                                             : bm_declaration_read(json, path, &options->recipe, err));
    bm_json_free(json);
    return ok;
}

static bool read_unless_found(bm_plan_options *options, const char *folder, const char *name, bm_error *err) {
    const char *path = bm_path_join(&options->arena, folder, name, err);
    return path && (options->recipe || bm_path_kind_of(path) != BM_PATH_FILE || read_file(options, path, err));
}

/* A folder from which only the small files were downloaded. */
static bool read_manifests(bm_plan_options *options, const char *folder, bm_error *err) {
    for (const bm_manifest_file *file = BM_MANIFEST_FILES; file->name; file++)
        if (!read_unless_found(options, folder, file->name, err))
            return false;
    return read_unless_found(options, folder, "config.json", err) &&
           read_unless_found(options, folder, "manifest.json", err);
}

static bool read_model(bm_plan_options *options, const char *path, const bm_names *family_files, bm_error *err) {
    bm_error unopened;
    bm_store *store = bm_store_open(path, NULL, &unopened);
    if (store && store->container->self_describing) {
        bm_typed_recipe_adopt(options, store);
        return true;
    }
    options->example = store ? bm_source_of_store(store, family_files, NULL, &unopened) : NULL;
    if (options->example)
        return bm_declaration_of_store(options->example->store, &options->recipe, err);
    if (unopened.status != BITMILL_ERROR_IO && bm_path_kind_of(path) == BM_PATH_FOLDER &&
        !read_manifests(options, path, err))
        return false;
    if (!options->recipe)
        *err = unopened;
    return options->recipe != NULL;
}

bool bm_plan_options_read_recipe(bm_plan_options *options, const char *path, const bm_names *family_files,
                                 bm_error *err) {
    if (!(bm_is_recipe_file(path) ? read_file(options, path, err) : read_model(options, path, family_files, err)))
        return false;
    if (options->recipe_format)
        return true; /* a saved plan, or a self-describing file */
    if (!options->recipe)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s declares no quantization; a recipe is a quantized model, its config or manifest, or a file "
                       "from `bitmill plan -o`",
                       path);
    const bm_declared *facts = bm_declaration_facts(options->recipe);
    options->recipe_decides = options->group_given = true;
    options->format = options->recipe_format = facts->format;
    options->base = options->recipe_base = facts->base;
    options->fp8_kv_cache = facts->fp8_kv_cache;
    options->alignment = facts->alignment;
    options->nominal_bpw = facts->nominal_bpw;
    return true;
}

bool bm_is_recipe_file(const char *path) {
    bm_path_kind kind = bm_path_kind_of(path);
    if (kind == BM_PATH_ABSENT)
        return bm_ends_with(path, ".json"); /* anything else may be a name on a hub */
    const char *name = bm_after_last(path, '/');
    return kind != BM_PATH_FOLDER && (bm_ends_with(name, ".json") || !bm_is_checkpoint_file(name)) &&
           !bm_is_gguf_file(path);
}

void bm_plan_options_free(bm_plan_options *options) {
    for (size_t i = 0; i < options->rules.count; i++)
        bm_selector_free(&options->rules.items[i].selector);
    free(options->rules.items);
    free(options->candidates.items);
    free(options->cache_parts.items);
    bm_json_free(options->kept_experts);
    bm_declaration_free(options->recipe);
    bm_source_close(options->example);
    bm_store_close(options->typed_recipe);
    bm_arena_free(&options->arena);
}
