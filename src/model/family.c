#include "model/family.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "model/family_file.h"
#include "model/lineage.h"

#include <stdlib.h>

/* An array of the outlines of the files in families/, as cmake/families.cmake makes them, and then those files. */
extern const char *const BM_FAMILY_FILES[];

const char *const BM_TEXT_SECTIONS[] = {"text_config", "llm_config", "language_config", NULL};

const bm_json *bm_text_config(const bm_json *config) {
    for (const char *const *key = BM_TEXT_SECTIONS; *key; key++)
        if (bm_json_type_of(bm_json_get(config, *key)) == BM_JSON_OBJECT)
            return bm_json_get(config, *key);
    return config;
}

static bool keep_file(bm_json *all, bm_json *file, const char *name, bm_error *err) {
    if (!file)
        return false;
    if (!bm_json_append(all, file))
        return bm_fail_memory(err);
    return bm_family_file_check(file, err) || bm_fail_within(err, "%s", name);
}

static bool is_named(const bm_json *file, const char *name) {
    return bm_equal(bm_json_get_string(file, "name"), name);
}

/* ---- A built-in file is held whole only if it may bear on the model. Of the others, an outline stays. ---- */

static bm_json *parse_built_in(size_t index, bm_error *err) {
    return bm_json_parse(BM_FAMILY_FILES[index], strlen(BM_FAMILY_FILES[index]), "a built-in family", err);
}

static bool is_for_type(const bm_json *file, const bm_json *config) {
    const char *type = bm_json_get_string(config, "model_type");
    return bm_json_lists(bm_json_get(file, "model_types"), type) ||
           bm_json_lists(bm_json_get(bm_json_get(file, "forward"), "model_types"), type);
}

/* Whether a section of `file` builds on that of `other`, or is for the same architecture. */
static bool shares_lineage(const bm_json *file, const bm_json *other) {
    for (const bm_convention *c = BM_CONVENTIONS; c < BM_CONVENTIONS + BM_CONVENTION_COUNT; c++) {
        const bm_json *own = c->has_lineage ? bm_section_for(file, c) : NULL;
        if (own && (is_named(other, bm_json_get_string(own, "extends")) ||
                    bm_equal(bm_json_get_string(own, "architecture"),
                             bm_json_get_string(bm_section_for(other, c), "architecture"))))
            return true;
    }
    return false;
}

/* Marks the outlines that `file` is or builds on. */
static void mark_kin(const bm_json *outlines, const bm_json *file, bool *wanted) {
    const char *names[] = {bm_json_get_string(file, "name"), bm_json_get_string(file, "extends"),
                           bm_json_get_string(bm_json_get(file, "forward"), "extends")};
    for (size_t i = 0; i < bm_json_count(outlines); i++) {
        const bm_json *other = bm_json_at(outlines, i);
        bool kin = shares_lineage(file, other);
        for (size_t n = 0; n < BM_COUNT(names); n++)
            kin |= is_named(other, names[n]);
        if (kin && !wanted[i]) {
            wanted[i] = true;
            mark_kin(outlines, other, wanted);
        }
    }
}

static bool add_built_in(bm_json *all, const bm_json *outlines, const bm_json *config, bm_error *err) {
    size_t count = bm_json_count(outlines);
    bool *wanted = bm_allocate_zeroed((int64_t)count, sizeof *wanted, err), ok = wanted != NULL;
    for (size_t i = 0; ok && i < bm_json_count(all); i++)
        mark_kin(outlines, bm_json_at(all, i), wanted);
    for (size_t i = 0; ok && i < count; i++) {
        const bm_json *file = bm_json_at(outlines, i);
        if (is_named(file, BM_ROOT_FAMILY) || is_for_type(file, config) || is_for_type(file, bm_text_config(config)))
            mark_kin(outlines, file, wanted);
    }
    for (size_t i = 0; ok && i < count; i++)
        ok = wanted[i] ? keep_file(all, parse_built_in(1 + i, err), "a built-in family", err)
                       : bm_json_append(all, bm_json_share(bm_json_at(outlines, i))) || bm_fail_memory(err);
    free(wanted);
    return ok;
}

/* Fills `all` in order of precedence: the user's files, the last given first, and then those built in. */
static bool load_files(bm_json *all, const bm_json *config, const bm_names *paths, bm_error *err) {
    for (size_t i = paths ? paths->count : 0; i-- > 0;)
        if (!keep_file(all, bm_json_load_saved(paths->items[i], err), paths->items[i], err))
            return false;
    bm_json *outlines = parse_built_in(0, err);
    bool ok = outlines && add_built_in(all, outlines, config, err);
    bm_json_free(outlines);
    return ok;
}

/* ---- Assembling ---- */

typedef struct assembly {
    bm_family *family;
    bool *added; /* one for each of the family's files */
    bm_text sets[BM_SET_COUNT];
} assembly;

static bool add_named(assembly *work, const char *name, bm_error *err);

/* Adds a file, then the files that it builds on: others of its name, and those that it extends. */
static bool add_file(assembly *work, size_t index, bm_error *err) {
    if (work->added[index])
        return true;
    work->added[index] = true;
    const bm_json *file = bm_json_at(work->family->data, index);
    const char *parent = bm_json_get_string(file, "extends");
    return bm_family_file_add(file, work->family, work->sets, err) &&
           add_named(work, bm_json_get_string(file, "name"), err) &&
           (!parent || bm_equal(parent, BM_ROOT_FAMILY) || add_named(work, parent, err));
}

static bool add_named(assembly *work, const char *name, bm_error *err) {
    bool found = false;
    for (size_t i = 0; i < bm_json_count(work->family->data); i++) {
        if (!is_named(bm_json_at(work->family->data, i), name))
            continue;
        found = true;
        if (!add_file(work, i, err))
            return false;
    }
    return found ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "a family extends \"%.100s\", which does not exist; docs/families.md lists the families", name);
}

/* A user's file that lists no types is for the model at hand. */
static bool add_for_type(assembly *work, const char *type, size_t user_files, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(work->family->data); i++) {
        const bm_json *types = bm_json_get(bm_json_at(work->family->data, i), "model_types");
        if ((bm_json_lists(types, type) || (i < user_files && !types)) && !add_file(work, i, err))
            return false;
    }
    return true;
}

static bool is_listed(const bm_json *all, const char *type) {
    for (size_t i = 0; i < bm_json_count(all); i++)
        if (bm_json_lists(bm_json_get(bm_json_at(all, i), "model_types"), type) &&
            !bm_json_get_boolean(bm_json_at(all, i), "partial", false))
            return true;
    return false;
}

static bool assemble(assembly *work, const bm_json *config, const bm_names *files, bm_error *err) {
    bm_family *family = work->family;
    size_t user_files = files ? files->count : 0;
    const char *outer = bm_json_get_string(config, "model_type");
    bool wrapped = !is_listed(family->data, outer); /* an unknown wrapper may hold a known language model */
    const char *inner = bm_json_get_string(bm_text_config(config), "model_type"), *type = wrapped ? inner : outer;
    /* A wrapper's file says what differs from its language model's. */
    if (!add_for_type(work, outer, user_files, err) || !add_for_type(work, inner, user_files, err))
        return false;
    family->known = family->name != NULL;
    family->cuts_stacks = family->known || family->stacks.count;
    family->wrapped = family->known && !bm_equal(type, outer);
    if (!family->known)
        family->name = outer ? outer : "unknown";
    if (!add_named(work, BM_ROOT_FAMILY, err))
        return false;
    bm_targets_narrow(&family->targets, bm_text_config(config));
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        if (!(BM_CONVENTIONS[i].has_lineage ? bm_lineage_add(family, config, &family->namings[i], err)
                                            : bm_naming_add_variants(&family->namings[i], bm_text_config(config), err)))
            return false;
    for (bm_naming *naming = family->namings; naming < family->namings + BM_CONVENTION_COUNT; naming++)
        if (naming->loader && (!*naming->loader || !bm_equal(type, outer)))
            naming->loader = NULL;
    for (size_t i = 0; i < user_files; i++)
        if (!work->added[i])
            family->unused_file = files->items[user_files - 1 - i];
    for (int set = 0; set < BM_SET_COUNT; set++)
        if (!bm_text_check(&work->sets[set], err) ||
            (work->sets[set].length && !(family->sets[set] = bm_regex_compile(work->sets[set].data, err))))
            return false;
    return true;
}

bm_family *bm_family_for(const bm_json *config, const bm_names *files, bm_error *err) {
    bm_family *family = bm_allocate_zeroed(1, sizeof *family, err);
    if (!family)
        return NULL;
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        family->namings[i].convention = &BM_CONVENTIONS[i];
    family->data = bm_json_new_array();
    family->user_files = files ? *files : (bm_names){0};
    assembly work = {.family = family};
    bool ok = bm_json_check(family->data, err) && load_files(family->data, config, files, err) &&
              (work.added = bm_allocate_zeroed((int64_t)bm_json_count(family->data), sizeof(bool), err)) &&
              assemble(&work, config, files, err);
    free(work.added);
    for (int set = 0; set < BM_SET_COUNT; set++)
        bm_text_free(&work.sets[set]);
    if (ok)
        return family;
    bm_family_free(family);
    return NULL;
}

void bm_family_free(bm_family *family) {
    if (!family)
        return;
    for (size_t i = 0; i < family->roles.count; i++)
        bm_regex_free(family->roles.items[i].pattern);
    for (int set = 0; set < BM_SET_COUNT; set++)
        bm_regex_free(family->sets[set]);
    bm_targets_free(&family->targets);
    free(family->roles.items);
    free(family->units.items);
    free(family->stacks.items);
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        bm_naming_free(&family->namings[i]);
    bm_json_free(family->data);
    free(family);
}

bool bm_family_has(const bm_family *family, bm_family_set set, const char *tensor) {
    return family->sets[set] && bm_regex_search(family->sets[set], tensor);
}

bool bm_family_spares(const bm_family *family, const char *tensor) {
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        if (bm_naming_has(&family->namings[i], BM_NAMING_DROP, tensor))
            return true;
    return false;
}

bool bm_family_may_be_renamed(const bm_family *family) {
    return !family->known || family->wrapped || bm_targets_flag(&family->targets, "transformers", "renames_more");
}

bool bm_family_publishes_stacks(const bm_family *family) {
    for (size_t i = 0; i < family->stacks.count; i++)
        if (family->stacks.items[i].published)
            return true;
    return false;
}

bool bm_unit_has(const bm_unit_rule *unit, const char *leaf) {
    return bm_json_lists(unit->members, leaf);
}

bm_projection bm_family_projection(const bm_family *family, const char *leaf) {
    static const char *const NUMBERED[BM_PROJECTION_COUNT] = {"w1", "w3", "w2"};
    const char *const *const spellings[] = {family->expert_leaves, BM_PROJECTION_NAMES, NUMBERED};
    for (size_t i = 0; i < BM_COUNT(spellings); i++)
        for (int projection = 0; projection < BM_PROJECTION_COUNT; projection++)
            if (bm_equal(leaf, spellings[i][projection]))
                return (bm_projection)projection;
    return BM_NO_PROJECTION;
}
