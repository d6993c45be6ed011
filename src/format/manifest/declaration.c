#include "format/manifest/reader.h"

#include "base/sizes.h"
#include "model/family.h"
#include "store/manifests.h"

#include <stdlib.h>

#define DIALECT(id) &BM_DIALECT_##id,
static const bm_dialect *const DIALECTS[] = {BM_EACH_DIALECT(DIALECT)};

bm_declaration *bm_declaration_new(const bm_dialect *dialect, bm_json *manifest, bm_error *err) {
    bm_declaration *declaration = manifest ? bm_allocate_zeroed(1, sizeof *declaration, err) : NULL;
    if (!declaration) {
        bm_json_free(manifest);
        bm_fail_memory(err);
        return NULL;
    }
    declaration->dialect = dialect;
    declaration->json = manifest;
    declaration->facts = (bm_declared){.kind = dialect->kind, .format = dialect->format, .manifest = manifest};
    if (!dialect->read(declaration, err)) {
        bm_declaration_free(declaration);
        return NULL;
    }
    if (!declaration->facts.entries)
        declaration->facts.entries = (int64_t)(declaration->settings.list.count + declaration->exclusions.list.count);
    return declaration;
}

const bm_dialect *bm_dialect_of(const bm_json *manifest) {
    for (size_t i = 0; bm_json_type_of(manifest) == BM_JSON_OBJECT && i < BM_COUNT(DIALECTS); i++)
        if (DIALECTS[i]->detect(manifest))
            return DIALECTS[i];
    return NULL;
}

/* The part of a model's config that declares, or NULL. mlx-lm reads "quantization" before all else. */
static const bm_json *section_of(const bm_json *config) {
    const bm_json *section = NULL;
    for (const char *const *key = BM_QUANTIZATION_KEYS; !section && *key; key++)
        section = bm_json_count(bm_json_get(config, *key)) ? bm_json_get(config, *key) : NULL;
    for (const char *const *key = BM_TEXT_SECTIONS; !section && config && *key; key++)
        section = section_of(bm_json_get(config, *key));
    return section;
}

/* DeepSeek-V4 says beside its quantization config how its experts are stored. */
static bm_json *own_manifest(const bm_dialect *dialect, const bm_json *manifest, const bm_json *config) {
    if (!(dialect->traits & BM_RELEASE) || !bm_equal(bm_json_get_string(config, "expert_dtype"), "fp4"))
        return bm_json_share(manifest);
    bm_json *copy = bm_json_copy(manifest);
    bm_json_put_string(copy, "expert_dtype", "fp4");
    return copy;
}

bool bm_declaration_read(const bm_json *json, const char *name, bm_declaration **declaration, bm_error *err) {
    *declaration = NULL;
    const bm_json *section = section_of(json);
    bool is_config = bm_json_has(json, "model_type") || bm_json_has(json, "architectures");
    const bm_dialect *dialect = is_config ? NULL : bm_dialect_of(json);
    const bm_json *manifest = dialect || (!section && !is_config) ? json : section;
    dialect = dialect ? dialect : bm_dialect_of(section);
    const char *method = bm_json_get_string(manifest, "quant_method");
    if (dialect)
        *declaration = bm_declaration_new(dialect, own_manifest(dialect, manifest, json), err);
    else if (method)
        bm_refuse_feature(err, "quant_method \"%.100s\"; start from the unquantized model", method);
    else if (section)
        bm_refuse_feature(err, "quantization settings of an unknown kind, with no \"quant_method\"");
    else
        return true;
    return *declaration || bm_fail_within(err, "%s", name);
}

/* Reads the manifest as the dialect's whatever its label. Gives NULL in `declaration` if even so it is not. */
static bool read_unlabelled(const bm_dialect *dialect, const bm_json *manifest, const char *name,
                            bm_declaration **declaration, bm_error *err) {
    bm_json *copy = bm_json_copy(manifest);
    bm_json_remove(copy, "quant_method");
    *declaration = NULL;
    if (copy && !dialect->detect(copy)) {
        bm_json_free(copy);
        return true;
    }
    return (*declaration = bm_declaration_new(dialect, copy, err)) || bm_fail_within(err, "%s", name);
}

bool bm_declaration_read_copy(const bm_declaration *own, const bm_json *json, const char *name, bm_declaration **copy,
                              bm_error *err) {
    *copy = NULL;
    if (own->dialect->own_key && bm_json_has(json, "quant_method") &&
        !read_unlabelled(own->dialect, json, name, copy, err))
        return false;
    return *copy || bm_declaration_read(json, name, copy, err);
}

/* The dialect whose tensors these are, if the config has labelled them with a method that its loaders do not know. */
static const bm_dialect *find_mislabelled(const bm_store *store) {
    const bm_json *section = section_of(store->config);
    for (size_t i = 0; bm_json_has(section, "quant_method") && i < BM_COUNT(DIALECTS); i++)
        if (DIALECTS[i]->own_key &&
            (!bm_dialect_of(section) || section == bm_json_get(store->config, DIALECTS[i]->own_key)) &&
            DIALECTS[i]->owns(store))
            return DIALECTS[i];
    return NULL;
}

static bool read_config(const bm_store *store, const char *path, bm_declaration **declaration, bm_error *err) {
    const bm_dialect *mislabelled = find_mislabelled(store);
    return mislabelled ? read_unlabelled(mislabelled, section_of(store->config), path, declaration, err)
                       : bm_declaration_read(store->config, path, declaration, err);
}

static bool read_beside(const bm_store *store, const char *file, bm_declaration **declaration, bm_error *err) {
    bm_json *json = NULL;
    bm_arena arena = {0};
    const char *path = bm_path_join(&arena, store->path, file, err);
    bool ok = path && (bm_equal(file, "config.json") ? read_config(store, path, declaration, err)
                                                     : bm_store_load_json(store, file, &json, err) &&
                                                           bm_declaration_read(json, path, declaration, err));
    bm_json_free(json);
    bm_arena_free(&arena);
    return ok;
}

static bool note_floats(const bm_store *store, bm_declaration *declaration, bm_error *err) {
    for (size_t i = 0; i < store->tensors.count; i++) {
        const bm_tensor *tensor = &store->tensors.items[i];
        if (tensor->rank < 2 || !bm_dtype_is_plain_float(tensor->dtype) || !bm_ends_with(tensor->name, ".weight"))
            continue;
        size_t length = strlen(tensor->name) - strlen(".weight");
        const char *module = bm_arena_copy_prefix(&declaration->arena, tensor->name, length, err);
        if (!module || !bm_clauses_add(&declaration->floats, module, 0, BM_MATCH_NAME, bm_unquantized(), err))
            return false;
    }
    return true;
}

/* The first manifest of this rank that declares anything, unless something already does. */
static bool read_ranked(const bm_store *store, bm_manifest_rank rank, bm_declaration **declaration, bm_error *err) {
    for (const bm_manifest_file *file = BM_MANIFEST_FILES; file->name && !*declaration; file++)
        if (file->rank == rank && !read_beside(store, file->name, declaration, err))
            return false;
    return true;
}

bool bm_declaration_of_store(const bm_store *store, bm_declaration **declaration, bm_error *err) {
    *declaration = NULL;
    if (store->container->manifest)
        return read_beside(store, store->container->manifest, declaration, err);
    const bm_dialect *in_config = bm_dialect_of(section_of(store->config));
    bool config_first = in_config && !(in_config->traits & BM_FILE_BEFORE_CONFIG);
    if ((!config_first && !read_ranked(store, BM_BEFORE_CONFIG, declaration, err)) ||
        (!*declaration && !read_beside(store, "config.json", declaration, err)) ||
        !read_ranked(store, BM_AFTER_CONFIG, declaration, err))
        return false;
    if (!*declaration || !(*declaration)->dialect->tensors_decide || note_floats(store, *declaration, err))
        return true;
    bm_declaration_free(*declaration);
    *declaration = NULL;
    return false;
}

void bm_declaration_free(bm_declaration *declaration) {
    if (!declaration)
        return;
    bm_clauses *tables[] = {&declaration->exclusions, &declaration->settings, &declaration->blocks,
                            &declaration->leaves, &declaration->floats};
    for (size_t i = 0; i < BM_COUNT(tables); i++)
        bm_clauses_free(tables[i]);
    bm_declaration_free(declaration->beneath);
    bm_json_free(declaration->json);
    bm_arena_free(&declaration->arena);
    free(declaration);
}

const bm_declared *bm_declaration_facts(const bm_declaration *declaration) {
    return &declaration->facts;
}

static bool is_stored_as_floats(bm_declaration *declaration, const bm_module *module) {
    bool found = bm_clauses_named(&declaration->floats, module->name);
    for (int i = 0; !found && i < BM_CONVENTION_COUNT; i++)
        found = bm_clauses_named(&declaration->floats, module->paths[i][0]);
    return found;
}

bm_verdict bm_declaration_resolve(bm_declaration *declaration, const bm_module *module) {
    bm_ruling ruling = declaration->dialect->resolve(declaration, module);
    bm_verdict verdict = ruling.verdict;
    if (declaration->beneath && !bm_scheme_is_quantized(verdict.scheme)) {
        verdict = bm_declaration_resolve(declaration->beneath, module);
        verdict.inherited = true;
    }
    if (!module->is_matrix && !verdict.casts)
        verdict.scheme = (bm_scheme){0};
    else if (!ruling.clause && is_stored_as_floats(declaration, module))
        verdict.scheme = bm_unquantized();
    return verdict;
}

bm_tally bm_declaration_unmatched(const bm_declaration *declaration) {
    bm_tally tally = {0};
    const bm_clauses *tables[] = {&declaration->settings, &declaration->exclusions};
    for (size_t t = 0; t < BM_COUNT(tables); t++) {
        for (size_t i = 0; i < tables[t]->list.count; i++) {
            const bm_clause *clause = &tables[t]->list.items[i];
            bool tied_head = !bm_scheme_is_quantized(clause->scheme) && bm_equal(clause->key, "lm_head");
            if (!clause->matched && !clause->implied && !tied_head)
                bm_tally_add(&tally, clause->key);
        }
    }
    return tally;
}

void bm_declaration_summarise(const bm_declaration *declaration, bm_json *result) {
    bm_json *schemes = bm_json_put(result, "schemes", bm_json_new_object());
    const bm_clauses *tables[] = {&declaration->settings, &declaration->exclusions};
    for (size_t t = 0; t < BM_COUNT(tables); t++) {
        for (size_t i = 0; i < tables[t]->list.count; i++) {
            const bm_clause *clause = &tables[t]->list.items[i];
            bm_scheme_text name = bm_scheme_show(clause->scheme);
            if (!clause->implied)
                bm_json_put_integer(schemes, name.text, bm_json_get_integer(schemes, name.text, 0) + 1);
        }
    }
}
