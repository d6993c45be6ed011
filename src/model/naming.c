#include "model/naming.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "model/targets.h"
#include "scheme/scheme.h"

#include <stdlib.h>

static const char *const SET_KEYS[BM_NAMING_SETS] = {
    [BM_NAMING_DROP] = "drop",       [BM_NAMING_FLOAT] = "float",         [BM_NAMING_ROUTER] = "router_also",
    [BM_NAMING_ADD_ONE] = "add_one", [BM_NAMING_CONV] = "conv",           [BM_NAMING_LATENT] = "latent",
    [BM_NAMING_GROUPED] = "grouped", [BM_NAMING_INT32] = "int32",         [BM_NAMING_DECAY] = "decay",
    [BM_NAMING_RATE] = "rate",       [BM_NAMING_REORDERED] = "reordered", [BM_NAMING_PILED] = "piled",
    [BM_NAMING_PADDED] = "padded"};

static bool check_folds(const bm_json *folds, bm_error *err) {
    static const bm_field FIELDS[] = {{"match", BM_JSON_STRING, true},
                                      {"by", BM_JSON_STRING, true},
                                      {"item", BM_JSON_INTEGER, false},
                                      {"rows", BM_JSON_ARRAY, false},
                                      {0}};
    for (size_t i = 0; i < bm_json_count(folds); i++)
        if (!bm_json_conforms(bm_json_at(folds, i), FIELDS, "an item of \"folds\"", err))
            return false;
    return true;
}

bool bm_naming_check(const bm_json *section, bm_error *err) {
    const char *router = bm_json_get_string(section, "router");
    bm_naming trial = {0};
    bm_scheme scheme;
    bool ok = check_folds(bm_json_get(section, "folds"), err) && bm_naming_add(&trial, section, err) &&
              (!router || bm_scheme_parse(router, &scheme, err));
    for (bm_json_member m = bm_json_first(bm_json_get(section, "types")); ok && m.key; m = bm_json_next(m))
        ok = !m.value || bm_scheme_parse(bm_json_string(m.value) ? bm_json_string(m.value) : "", &scheme, err);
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

static bool add_rules(bm_naming_rules *rules, const bm_json *list, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(list); i++) {
        const bm_json **rule = BM_PUSH(rules, err);
        if (!rule)
            return false;
        *rule = bm_json_at(list, i);
    }
    return true;
}

bool bm_naming_add(bm_naming *naming, const bm_json *section, bm_error *err) {
    const bm_json **kept = section ? BM_PUSH(&naming->sections, err) : NULL;
    if (!kept)
        return !section;
    *kept = section;
    naming->layers = naming->layers ? naming->layers : bm_json_get_string(section, "layers");
    naming->experts = naming->experts ? naming->experts : bm_json_get_string(section, "experts");
    naming->router = naming->router ? naming->router : bm_json_get_string(section, "router");
    naming->loader = naming->loader ? naming->loader : bm_json_get_string(section, "loader");
    naming->folds = naming->folds ? naming->folds : bm_json_get(section, "folds");
    naming->needs_head |= bm_json_get_boolean(section, "needs_head", false);
    for (int set = 0; set < BM_NAMING_SETS; set++) {
        const char *pattern = bm_json_get_string(section, SET_KEYS[set]);
        for (size_t i = 0; i < naming->sections.count; i++) /* an empty one shuts out those that it builds on */
            pattern = bm_equal(bm_json_get_string(naming->sections.items[i], SET_KEYS[set]), "") ? NULL : pattern;
        bm_regex **added = pattern ? BM_PUSH(&naming->sets[set], err) : NULL;
        if (pattern && !(added && (*added = bm_regex_compile(pattern, err))))
            return false;
    }
    return add_rules(&naming->units, bm_json_get(section, "units"), err) &&
           add_rules(&naming->halves, bm_json_get(section, "halves"), err) &&
           add_pairs(&naming->aliases, bm_json_get(section, "aliases"), err) &&
           add_pairs(&naming->renames, bm_json_get(section, "renames"), err);
}

bool bm_naming_add_variants(bm_naming *naming, const bm_json *config, bm_error *err) {
    for (size_t i = 0; i < naming->sections.count; i++) {
        const bm_json *variants = bm_json_get(naming->sections.items[i], "variants"), *variant = NULL;
        for (size_t j = 0; (variant = bm_json_at(variants, j)); j++)
            if (bm_config_gives(config, bm_json_get(variant, "config")) && !bm_naming_add(naming, variant, err))
                return false;
    }
    return true;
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
    free(naming->halves.items);
    free(naming->sections.items);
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

bool bm_naming_halves(const bm_naming *naming, const char *module, int from, bm_name modules[3]) {
    bm_text name = {0};
    bool found = false;
    for (size_t i = 0; naming && !found && i < naming->halves.count; i++)
        for (size_t to = 0; to < 3; to++) {
            const bm_json *rule = naming->halves.items[i];
            bm_text_clear(&name);
            found = bm_rewrite(bm_json_string(bm_json_at(rule, (size_t)from)), bm_json_string(bm_json_at(rule, to)),
                               module, &name);
            modules[to] = bm_name_of("%s", bm_text_string(&name));
        }
    bm_text_free(&name);
    return found;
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

/* ---- A section's "names", which go by what follows a layer's number ---- */

static const char *const ENDINGS[] = {"", ".weight", ".bias"};

/* What follows "<layers><number>." in the name, or NULL. */
static const char *within_layer(const char *name, const char *layers) {
    const char *number = layers && bm_starts_with(name, layers) ? name + strlen(layers) : "";
    size_t digits = strspn(number, "0123456789");
    return digits && number[digits] == '.' ? number + digits + 1 : NULL;
}

/* Empty if no section names it. */
static bm_name name_within(const bm_naming *naming, const char *published) {
    for (size_t e = 0; e < BM_COUNT(ENDINGS); e++) {
        bm_name stem = bm_name_of("%.*s", (int)strlen(published) - (int)strlen(ENDINGS[e]), published);
        for (size_t i = 0; bm_ends_with(published, ENDINGS[e]) && i < naming->sections.count; i++) {
            const char *name = bm_json_get_string(bm_json_get(naming->sections.items[i], "names"), stem.text);
            if (name)
                return bm_name_of("%s%s", name, ENDINGS[e]);
        }
    }
    return (bm_name){""};
}

/* The first published name that leads to this one; empty if none does. */
static bm_name published_within(const bm_naming *naming, const char *name) {
    for (size_t i = 0; i < naming->sections.count; i++)
        for (bm_json_member m = bm_json_first(bm_json_get(naming->sections.items[i], "names")); m.key;
             m = bm_json_next(m)) {
            if (!bm_json_string(m.value) || !bm_starts_with(name, bm_json_string(m.value)))
                continue;
            bm_name published = bm_name_of("%s%s", m.key, name + bm_json_string_length(m.value));
            if (bm_equal(name_within(naming, published.text).text, name))
                return published;
        }
    return (bm_name){""};
}

static bool rename_in_layer(const bm_naming *naming, const char *name, bool forward, bm_text *out) {
    const char *prefixes[] = {naming->convention->layers, naming->layers}, *from = prefixes[forward];
    const char *within = prefixes[!forward] ? within_layer(name, from) : NULL;
    bm_name other = within ? (forward ? name_within : published_within)(naming, within) : (bm_name){""};
    if (*other.text)
        bm_text_format(out, "%s%.*s%s", prefixes[!forward], (int)(within - name - (int)strlen(from)),
                       name + strlen(from), other.text);
    return *other.text;
}

/* By the first of the "unwraps" that fits, which are never undone. False if none does. */
static bool unwrap(const bm_naming *naming, const char *name, bm_text *out) {
    for (size_t i = 0; i < naming->sections.count; i++) {
        const bm_json *pairs = bm_json_get(naming->sections.items[i], "unwraps"), *pair = NULL;
        for (size_t j = 0; (pair = bm_json_at(pairs, j)); j++)
            if (bm_rewrite(bm_json_string(bm_json_at(pair, 0)), bm_json_string(bm_json_at(pair, 1)), name, out))
                return true;
    }
    return false;
}

void bm_naming_rename(const bm_naming *naming, const char *name, bm_text *out) {
    bm_text bare = {0};
    const char *own = naming && unwrap(naming, name, &bare) ? bm_text_string(&bare) : name;
    size_t start = out->length;
    if (!naming || !rename_in_layer(naming, own, true, out))
        rename_all(naming, own, true, out);
    if (own != name && !out->failed && bm_equal(out->data + start, own)) { /* it has no name there */
        out->length = start;
        bm_text_append(out, name);
    }
    out->failed |= bare.failed;
    bm_text_free(&bare);
}

void bm_naming_undo(const bm_naming *naming, const char *name, bm_text *out) {
    if (!naming || !rename_in_layer(naming, name, false, out))
        rename_all(naming, name, false, out);
}
