#include "format/manifest/reader.h"

#include "base/sizes.h"

#include <ctype.h>

bm_ruling bm_ruling_in_blocks(bm_declaration *declaration, const bm_module *module) {
    if (!bm_is_linear(module))
        return bm_ruling_of(bm_unquantized());
    if (module->role == BM_ROLE_HEAD)
        return bm_ruling_of(declaration->head ? declaration->facts.base : bm_unquantized());
    bool listed = declaration->blocks.list.count;
    bool inside = listed ? bm_clauses_find_any(&declaration->blocks, module) != NULL
                         : module->layer >= 0 && !bm_role_is_tower(module->role);
    if (inside && declaration->leaves.list.count)
        return bm_ruling_of(bm_clauses_find_own(&declaration->leaves, module) ? declaration->facts.base
                                                                              : bm_unquantized());
    return (bm_ruling){.verdict = {.scheme = inside ? declaration->facts.base : bm_unquantized()},
                       .doubtful = !inside && !listed};
}

bm_ruling bm_resolve_entry(bm_declaration *declaration, const bm_entry *entry) {
    bm_module module = *entry->module;
    bm_module_name_everywhere(&module, entry->name);
    module.stack = module.block ? (int32_t)entry->stack : 0;
    bm_ruling ruling = declaration->dialect->resolve(declaration, &module);
    if (bm_declaration_is(declaration, BM_SCALES_MEAN_QUANTIZED) && !ruling.clause)
        ruling.verdict.scheme = bm_scheme_is_packed(entry->scheme) ? declaration->facts.base : bm_unquantized();
    return ruling;
}

bool bm_ruling_holds(const bm_declaration *declaration, const bm_ruling *ruling, const bm_entry *entry) {
    bm_scheme declared = ruling->verdict.scheme, stored = entry->scheme;
    if (!bm_scheme_is_packed(stored))
        return !bm_scheme_is_packed(declared);
    if (declaration->dialect->as_declared) {
        declared = declaration->dialect->as_declared(declared);
        stored = declaration->dialect->as_declared(stored);
    }
    return !declared.decoded && bm_scheme_declared_alike(declared, stored);
}

bool bm_method_is(const bm_json *manifest, const char *method) {
    const char *found = bm_json_get_string(manifest, "quant_method");
    for (; found && *method; found++, method++)
        if ((*found == '_' ? '-' : tolower((unsigned char)*found)) != *method)
            return false;
    return found && !*found;
}

bool bm_expect(const bm_json *object, const char *key, bm_json_type type, bm_error *err) {
    static const char *const NAMES[] = {[BM_JSON_BOOLEAN] = "true or false",
                                        [BM_JSON_STRING] = "a string",
                                        [BM_JSON_ARRAY] = "a list",
                                        [BM_JSON_OBJECT] = "an object"};
    const bm_json *value = bm_json_get(object, key);
    return !value || bm_json_type_of(value) == type ||
           bm_fail(err, BITMILL_ERROR_INPUT, "\"%s\" must be %s", key, NAMES[type]);
}

bool bm_read_number(const bm_json *object, const char *key, int32_t least, int32_t most, int32_t *value,
                    bm_error *err) {
    if (!bm_json_get(object, key))
        return true;
    int64_t number = bm_json_get_integer(object, key, INT64_MIN);
    if (number < least || number > most)
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"%s\" must be a whole number from %d to %d", key, least, most);
    *value = (int32_t)number;
    return true;
}

bool bm_read_flag(const bm_json *object, const char *key, bool *value, bm_error *err) {
    *value = bm_json_get_boolean(object, key, *value);
    return bm_expect(object, key, BM_JSON_BOOLEAN, err);
}

bool bm_read_group(const bm_json *object, const char *key, int32_t *group, bm_error *err) {
    if (bm_json_get_integer(object, key, 0) != -1)
        return bm_read_number(object, key, 1, BM_LARGEST_GROUP, group, err);
    *group = 0;
    return true;
}

static bool add_strings(const bm_json *list, unsigned matching, bm_scheme scheme, bm_clauses *clauses, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(list); i++) {
        const bm_json *item = bm_json_at(list, i);
        const char *text = bm_json_string(item);
        bool ok = false;
        if (bm_json_type_of(item) == BM_JSON_ARRAY)
            ok = add_strings(item, matching, scheme, clauses, err);
        else if (!text || !*text)
            bm_error_set(err, BITMILL_ERROR_INPUT, "item %zu must be a module's name or a pattern", i + 1);
        else if (matching & BM_MATCH_START && bm_starts_with(text, "re:"))
            ok = bm_clauses_add(clauses, text, strlen("re:"), BM_MATCH_START, scheme, err);
        else
            ok = bm_clauses_add(clauses, text, 0, matching & ~(unsigned)BM_MATCH_START, scheme, err);
        if (!ok)
            return false;
    }
    return true;
}

bool bm_read_list(const bm_json *object, const char *key, unsigned matching, bm_scheme scheme, bm_clauses *clauses,
                  bm_error *err) {
    return bm_expect(object, key, BM_JSON_ARRAY, err) &&
           (add_strings(bm_json_get(object, key), matching, scheme, clauses, err) ||
            bm_fail_within(err, "\"%s\"", key));
}

static bool add_prefixes(bm_declaration *declaration, const bm_json *value, bm_error *err) {
    for (size_t i = 0; bm_json_at(value, i); i++)
        if (!add_prefixes(declaration, bm_json_at(value, i), err))
            return false;
    for (const char *at = bm_json_string(value); at && *(at += strspn(at, ", "));) {
        size_t length = strcspn(at, ", ");
        const char *glob = bm_arena_format(&declaration->arena, err, "%.*s*", (int)length, at);
        if (!glob || !bm_clauses_add(&declaration->blocks, glob, 0, BM_MATCH_GLOB, (bm_scheme){0}, err))
            return false;
        at += length;
    }
    return true;
}

bool bm_read_blocks(bm_declaration *declaration, const char *key, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest;
    return (bm_json_get_string(manifest, key) || bm_expect(manifest, key, BM_JSON_ARRAY, err)) &&
           add_prefixes(declaration, bm_json_get(manifest, key), err);
}

bm_scheme bm_commonest_scheme(const bm_clauses *clauses) {
    struct {
        bm_scheme scheme;
        size_t count;
    } seen[32] = {0};
    size_t best = 0;
    for (size_t i = 0; i < clauses->list.count; i++) {
        bm_scheme scheme = clauses->list.items[i].scheme;
        size_t slot = 0;
        while (slot < BM_COUNT(seen) && seen[slot].count && !bm_scheme_equal(seen[slot].scheme, scheme))
            slot++;
        if (slot == BM_COUNT(seen) || !bm_scheme_is_packed(scheme))
            continue;
        seen[slot].scheme = scheme;
        if (++seen[slot].count > seen[best].count)
            best = slot;
    }
    return seen[best].scheme;
}
