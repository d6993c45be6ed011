/* Files are numbered as in bm_family.data, the user's first; -1 is none. */
#include "model/lineage.h"

#include "base/schema.h"

enum { MOST_ANCESTORS = 32 }; /* more can only be a circle */

typedef struct search {
    const bm_json *files;
    const bm_convention *convention;
    int users;
    const char *types[2]; /* of the whole, and of the language model */
} search;

const bm_json *bm_section_types(const bm_json *file, const bm_convention *convention) {
    const bm_json *owners[] = {bm_section_for(file, convention), bm_json_get(file, "forward"), file};
    for (size_t i = 0; i < sizeof owners / sizeof *owners; i++)
        if (bm_json_get(owners[i], "model_types"))
            return bm_json_get(owners[i], "model_types");
    return NULL;
}

static const bm_json *file_at(const search *s, int index) {
    return bm_json_at(s->files, (size_t)index);
}

/* A user's file that lists no types is for any model. The language model's type goes before the wrapper's. */
static int next_for_model(const search *s, int first) {
    for (int wrapper = 0; wrapper <= 1; wrapper++)
        for (int i = first; file_at(s, i); i++) {
            const bm_json *types = bm_section_types(file_at(s, i), s->convention);
            if (bm_section_for(file_at(s, i), s->convention) &&
                (bm_json_lists(types, s->types[!wrapper]) ||
                 (i < s->users && (!types || bm_json_lists(types, s->types[0])))))
                return i;
        }
    return -1;
}

/* The first other file with a section in which, or else in the file itself, `key` is `value`. */
static int find(const search *s, int other_than, bool in_section, const char *key, const char *value) {
    for (int i = in_section ? s->users : 0; file_at(s, i); i++) {
        const bm_json *section = bm_section_for(file_at(s, i), s->convention);
        const char *words = bm_json_get_string(in_section ? section : file_at(s, i), key);
        if (i != other_than && section && words && (bm_equal(words, value) || bm_has_word(words, value)))
            return i;
    }
    return -1;
}

/* A user's section that extends nothing amends what the model has already, or else what its architecture has. */
static bool find_parent(const search *s, int index, int *parent, bm_error *err) {
    const bm_json *section = bm_section_for(file_at(s, index), s->convention);
    const char *extended = bm_json_get_string(section, "extends"), *named = bm_json_get_string(section, "architecture");
    *parent = extended            ? find(s, index, false, "name", extended)
              : index >= s->users ? -1
              : named             ? find(s, index, true, "architecture", named)
                                  : next_for_model(s, index + 1);
    return *parent >= 0 || !extended ||
           bm_fail(err, BITMILL_ERROR_INPUT, "targets.%s.extends is \"%.100s\", which is no family with such a section",
                   s->convention->target, extended);
}

bool bm_lineage_add(const bm_family *family, const bm_json *config, bm_naming *naming, bm_error *err) {
    const search s = {
        family->data,
        naming->convention,
        (int)family->user_files.count,
        {bm_json_get_string(config, "model_type"), bm_json_get_string(bm_text_config(config), "model_type")}};
    for (int index = next_for_model(&s, 0), depth = 0; index >= 0; depth++)
        if (!(depth < MOST_ANCESTORS ||
              bm_fail(err, BITMILL_ERROR_INPUT, "targets.%s.extends leads round in a circle", s.convention->target)) ||
            !bm_naming_add(naming, bm_section_for(file_at(&s, index), s.convention), err) ||
            !find_parent(&s, index, &index, err))
            return false;
    return bm_naming_add(naming, bm_section_for(file_at(&s, find(&s, -1, false, "name", BM_ROOT_FAMILY)), s.convention),
                         err);
}

const bm_json *bm_lineage_setting(const bm_naming *naming, const char *key) {
    for (size_t i = 0; naming && i < naming->sections.count; i++)
        if (bm_json_has(naming->sections.items[i], key))
            return bm_json_get(naming->sections.items[i], key);
    return NULL;
}

static void remove_under(bm_json *object, const char *key) {
    for (bm_json_member m = bm_json_first(object); m.key; m = bm_json_next(m))
        if (bm_starts_with(m.key, key) && (m.key[strlen(key)] == '.' || !m.key[strlen(key)]))
            bm_json_remove(object, bm_name_of("%s", m.key).text);
}

bm_json *bm_lineage_merged(const bm_naming *naming, const char *key) {
    bm_json *merged = bm_json_new_object();
    for (size_t i = naming->sections.count; merged && i-- > 0;)
        for (bm_json_member m = bm_json_first(bm_json_get(naming->sections.items[i], key)); m.key; m = bm_json_next(m))
            if (m.value)
                bm_json_put(merged, m.key, bm_json_share(m.value));
            else
                remove_under(merged, m.key);
    return merged;
}
