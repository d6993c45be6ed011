#include "model/forward.h"

#include "base/schema.h"

enum { MOST_ANCESTORS = 32 }; /* of a section or a sublayer; more can only be a circle */

/* ---- Merging ---- */

/* A sublayer that names its block, and a setting that names its key or its condition, start afresh. */
static bool starts_afresh(const bm_json *object) {
    return bm_json_has(object, "block") || bm_json_has(object, "key") || bm_json_has(object, "if");
}

/* Objects merge member by member, and anything else replaces. A null removes its member; but while files are merged it
 * stays, since it may also have to remove what its sublayer is about to get through "like". */
static void lay_over(bm_json *base, const bm_json *patch, bool keeps_nulls) {
    for (bm_json_member m = bm_json_first(patch); base && m.key; m = bm_json_next(m)) {
        bm_json *under = bm_json_get(base, m.key);
        if (!m.value && !keeps_nulls)
            bm_json_remove(base, m.key);
        else if (bm_json_type_of(m.value) != BM_JSON_OBJECT)
            bm_json_put_copy(base, m.key, m.value);
        else if (bm_json_type_of(under) == BM_JSON_OBJECT && !starts_afresh(m.value))
            lay_over(under, m.value, keeps_nulls);
        else
            lay_over(bm_json_put(base, m.key, bm_json_new_object()), m.value, keeps_nulls);
    }
}

/* Lays the sublayer `name` over `out`, after the one that it is like. */
static bool expand(const bm_json *sublayers, const char *name, int depth, bm_json *out, bm_error *err) {
    const bm_json *own = bm_json_get(sublayers, name), *like = bm_json_get(own, "like");
    if (bm_json_type_of(own) != BM_JSON_OBJECT)
        return bm_fail(err, BITMILL_ERROR_INPUT, "forward.sublayers.%.100s is not an object", name);
    if (like && (!bm_json_string(like) || !bm_json_get(sublayers, bm_json_string(like)) || depth == MOST_ANCESTORS))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "forward.sublayers.%.100s.like must name another sublayer, which does not lead back to it",
                       name);
    if (like && !expand(sublayers, bm_json_string(like), depth + 1, out, err))
        return false;
    lay_over(out, own, false);
    return true;
}

/* Replaces the merged files by their meaning: no nulls, and every sublayer whole. */
static bool finish(bm_forward *forward, bm_error *err) {
    bm_json *merged = forward->section;
    const bm_json *written = bm_json_get(merged, "sublayers");
    lay_over(forward->section = bm_json_new_object(), merged, false);
    bm_json *expanded = bm_json_put(forward->section, "sublayers", bm_json_new_object());
    bool ok = bm_json_check(merged, err);
    for (bm_json_member m = bm_json_first(written); ok && m.key; m = bm_json_next(m))
        ok = !m.value || expand(written, m.key, 0, bm_json_put(expanded, m.key, bm_json_new_object()), err);
    bm_json_free(merged);
    return ok && bm_json_check(forward->section, err);
}

/* ---- Finding. Files are numbered as in bm_family.data, the user's first; -1 is none. ---- */

typedef struct {
    const bm_family *family;
    int users, count;
    const char *type, *outer_type; /* of the language model, and of the whole */
} search;

static const bm_json *file_at(const bm_family *family, int index) {
    return bm_json_at(family->data, (size_t)index);
}

static const bm_json *types_described(const bm_json *file) {
    const bm_json *own = bm_json_get(bm_json_get(file, "forward"), "model_types");
    return own ? own : bm_json_get(file, "model_types");
}

/* The first file from `first` on that is for this model. A user's file that lists no types is for any. */
static int next_for_model(const search *s, int first, bool with_section) {
    for (int i = first; i < (with_section ? s->count : s->users); i++) {
        const bm_json *file = file_at(s->family, i), *types = types_described(file);
        if ((!with_section || bm_json_get(file, "forward")) &&
            (bm_json_lists(types, s->type) || (i < s->users && (!types || bm_json_lists(types, s->outer_type)))))
            return i;
    }
    return -1;
}

static int next_named(const search *s, int first, const char *name) {
    for (int i = first; i < s->count; i++)
        if (bm_equal(bm_json_get_string(file_at(s->family, i), "name"), name))
            return i;
    return -1;
}

/* The file that `index` builds on: the one that it extends, or else another of its name. A user's file that says
 * neither amends what the model has already. */
static bool find_parent(const search *s, int index, int *parent, bm_error *err) {
    const bm_json *file = file_at(s->family, index);
    const char *name = bm_json_get_string(file, "name");
    const char *extended = bm_json_get_string(bm_json_get(file, "forward"), "extends");
    extended = extended ? extended : bm_json_get_string(file, "extends");
    *parent = extended && !bm_equal(extended, name) ? next_named(s, 0, extended) : next_named(s, index + 1, name);
    if (!extended && index < s->users && next_for_model(s, index + 1, true) >= 0)
        *parent = next_for_model(s, index + 1, true);
    return *parent >= 0 || !extended || bm_equal(extended, name) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "forward.extends is \"%.100s\", which does not exist; docs/families.md lists the families",
                   extended);
}

static bool gather(const search *s, int index, int depth, bm_forward *forward, bm_error *err) {
    const bm_json *section = bm_json_get(file_at(s->family, index), "forward");
    if (depth == MOST_ANCESTORS) /* files with no section have always been free to extend each other */
        return !forward->stated || bm_fail(err, BITMILL_ERROR_INPUT, "\"extends\" leads round in a circle");
    if (section && index < s->users)
        bm_text_format(&forward->origin, "%s%s", forward->origin.length ? " with " : "",
                       s->family->user_files.items[s->users - 1 - index]);
    int parent = -1;
    if (!find_parent(s, index, &parent, err) || (parent >= 0 && !gather(s, parent, depth + 1, forward, err)))
        return false;
    if (!section)
        return true;
    if (!forward->section && !(forward->section = bm_json_new_object()))
        return bm_fail_memory(err);
    lay_over(forward->section, section, true);
    return true;
}

bool bm_forward_find(const bm_family *family, const bm_json *config, bm_forward *forward, bm_error *err) {
    const search s = {family, (int)family->user_files.count, (int)bm_json_count(family->data),
                      bm_json_get_string(bm_text_config(config), "model_type"),
                      bm_json_get_string(config, "model_type")};
    int first = next_for_model(&s, 0, true);
    *forward = (bm_forward){.stated = first >= 0};
    const bm_json *types = types_described(file_at(family, first));
    forward->whole = forward->stated && (!types || bm_json_lists(types, s.outer_type));
    first = first >= 0 ? first : next_for_model(&s, 0, false);
    bool ok = first < 0 || gather(&s, first, 0, forward, err);
    if (!forward->origin.length)
        bm_text_format(&forward->origin, "the family %.100s", family->name);
    ok = ok && (!forward->section || finish(forward, err));
    return ok ? bm_text_check(&forward->origin, err) : bm_fail_within(err, "%s", bm_text_string(&forward->origin));
}

void bm_forward_free(bm_forward *forward) {
    bm_json_free(forward->section);
    bm_text_free(&forward->origin);
}

void bm_forward_list_types(const bm_family *family, bm_text *out) {
    for (size_t i = family->user_files.count; i < bm_json_count(family->data); i++) {
        const bm_json *file = file_at(family, (int)i);
        const bm_json *types = bm_json_get(file, "forward") ? types_described(file) : NULL;
        for (size_t j = 0; j < bm_json_count(types); j++)
            if (!bm_ends_with(bm_json_string(bm_json_at(types, j)), "_text"))
                bm_text_format(out, "%s%s", out->length ? ", " : "", bm_json_string(bm_json_at(types, j)));
    }
}

bool bm_forward_check(const bm_json *section, bm_error *err) {
    static const bm_field FIELDS[] = {{"extends", BM_JSON_STRING, false},   {"model_types", BM_JSON_ARRAY, false},
                                      {"prefixes", BM_JSON_ARRAY, false},   {"only", BM_JSON_OBJECT, false},
                                      {"model", BM_JSON_OBJECT, false},     {"layer", BM_JSON_ARRAY, false},
                                      {"sublayers", BM_JSON_OBJECT, false}, {0}};
    return !section || (bm_json_conforms(section, FIELDS, "\"forward\"", err) &&
                        bm_json_all_strings(bm_json_get(section, "model_types"), "forward.model_types", err) &&
                        bm_json_all_strings(bm_json_get(section, "prefixes"), "forward.prefixes", err));
}
