#include "model/naming.h"

#include "base/sizes.h"
#include "scheme/scheme.h"

#include <stdlib.h>

static const char *const SET_KEYS[BM_NAMING_SETS] = {
    [BM_NAMING_DROP] = "drop",       [BM_NAMING_FLOAT] = "float", [BM_NAMING_ROUTER] = "router_also",
    [BM_NAMING_ADD_ONE] = "add_one", [BM_NAMING_CONV] = "conv",   [BM_NAMING_LATENT] = "latent",
    [BM_NAMING_GROUPED] = "grouped", [BM_NAMING_INT32] = "int32"};

bool bm_naming_check(const bm_json *section, bm_error *err) {
    const char *router = bm_json_get_string(section, "router");
    bm_naming trial = {0};
    bm_scheme scheme;
    bool ok = bm_naming_add(&trial, section, err) && (!router || bm_scheme_parse(router, &scheme, err));
    bm_naming_free(&trial);
    return ok;
}

static bool add_pairs(bm_renames *renames, const bm_json *pairs, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(pairs); i++) {
        const bm_json *pair = bm_json_at(pairs, i);
        bm_rename *rename = BM_PUSH(renames, err);
        if (!rename)
            return false;
        *rename = (bm_rename){bm_json_string(bm_json_at(pair, 0)), bm_json_string(bm_json_at(pair, 1))};
    }
    return true;
}

bool bm_naming_add(bm_naming *naming, const bm_json *section, bm_error *err) {
    naming->experts = naming->experts ? naming->experts : bm_json_get_string(section, "experts");
    naming->router = naming->router ? naming->router : bm_json_get_string(section, "router");
    naming->loader = naming->loader ? naming->loader : bm_json_get_string(section, "loader");
    naming->needs_head |= bm_json_get_boolean(section, "needs_head", false);
    for (int set = 0; set < BM_NAMING_SETS; set++) {
        const char *pattern = bm_json_get_string(section, SET_KEYS[set]);
        bm_regex **added = pattern ? BM_PUSH(&naming->sets[set], err) : NULL;
        if (pattern && !(added && (*added = bm_regex_compile(pattern, err))))
            return false;
    }
    const bm_json *units = bm_json_get(section, "units");
    for (size_t i = 0; i < bm_json_count(units); i++) {
        const bm_json **unit = BM_PUSH(&naming->units, err);
        if (!unit)
            return false;
        *unit = bm_json_at(units, i);
    }
    return add_pairs(&naming->aliases, bm_json_get(section, "aliases"), err) &&
           add_pairs(&naming->renames, bm_json_get(section, "renames"), err);
}

void bm_naming_free(bm_naming *naming) {
    for (int set = 0; set < BM_NAMING_SETS; set++) {
        for (size_t i = 0; i < naming->sets[set].count; i++)
            bm_regex_free(naming->sets[set].items[i]);
        free(naming->sets[set].items);
    }
    free(naming->aliases.items);
    free(naming->renames.items);
    free(naming->units.items);
}

bool bm_naming_has(const bm_naming *naming, bm_naming_set set, const char *tensor) {
    for (size_t i = 0; naming && i < naming->sets[set].count; i++)
        if (bm_regex_search(naming->sets[set].items[i], tensor))
            return true;
    return false;
}

bool bm_naming_transforms(const bm_naming *naming, const char *tensor) {
    for (int set = BM_NAMING_ADD_ONE; set < BM_NAMING_SETS; set++)
        if (bm_naming_has(naming, (bm_naming_set)set, tensor))
            return true;
    return false;
}

bm_name bm_naming_stack(const bm_naming *naming, const bm_module *expert) {
    const char *container = bm_after_last(expert->block, '.');
    const char *leaf = expert->projection == BM_NO_PROJECTION ? expert->leaf : BM_PROJECTION_NAMES[expert->projection];
    return bm_name_of("%.*s%s.%s.%s", (int)(container - expert->block), expert->block, naming->experts, leaf,
                      expert->is_matrix ? "weight" : "bias");
}

/* Every rename that fits applies, each to the result of those before it. */
static void rename_all(const bm_naming *naming, const char *name, bool forward, bm_text *out) {
    bm_text names[2] = {{0}};
    int turn = 0;
    size_t aliases = naming && forward ? naming->aliases.count : 0;
    for (size_t i = 0; naming && i < aliases + naming->renames.count; i++) {
        const bm_rename *rename = i < aliases ? &naming->aliases.items[i] : &naming->renames.items[i - aliases];
        bm_text_clear(&names[turn]);
        if (bm_rewrite(forward ? rename->from : rename->to, forward ? rename->to : rename->from, name, &names[turn])) {
            name = bm_text_string(&names[turn]);
            turn = !turn;
        }
    }
    bm_text_append(out, name);
    for (size_t i = 0; i < BM_COUNT(names); i++) {
        out->failed |= names[i].failed;
        bm_text_free(&names[i]);
    }
}

void bm_naming_rename(const bm_naming *naming, const char *name, bm_text *out) {
    rename_all(naming, name, true, out);
}

void bm_naming_undo(const bm_naming *naming, const char *name, bm_text *out) {
    rename_all(naming, name, false, out);
}
