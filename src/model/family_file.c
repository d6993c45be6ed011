#include "model/family_file.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "model/config_keys.h"
#include "model/forward.h"

enum { NEWEST_VERSION = 1, MOST_STARS = 3 };

static const bm_field FILE_FIELDS[] = {{"bitmill_family", BM_JSON_INTEGER, true},
                                       {"name", BM_JSON_STRING, true},
                                       {"model_types", BM_JSON_ARRAY, false},
                                       {"partial", BM_JSON_BOOLEAN, false},
                                       {"extends", BM_JSON_STRING, false},
                                       {"roles", BM_JSON_ARRAY, false},
                                       {"units", BM_JSON_ARRAY, false},
                                       {"stacks", BM_JSON_ARRAY, false},
                                       {"respellings", BM_JSON_ARRAY, false},
                                       {"expert_names", BM_JSON_ARRAY, false},
                                       {"not_matrix", BM_JSON_STRING, false},
                                       {"bare", BM_JSON_STRING, false},
                                       {"transposed", BM_JSON_STRING, false},
                                       {"precise", BM_JSON_STRING, false},
                                       {"biased", BM_JSON_STRING, false},
                                       {"splits_inputs", BM_JSON_STRING, false},
                                       {"writes_residual", BM_JSON_STRING, false},
                                       {"replicated", BM_JSON_STRING, false},
                                       {"mlx", BM_JSON_OBJECT, false},
                                       {"targets", BM_JSON_OBJECT, false},
                                       {"forward", BM_JSON_OBJECT, false},
                                       {0}};

static const bm_field NAMING_FIELDS[] = {BM_NAMING_FIELDS, {0}};

static const bm_field VARIANT_FIELDS[] = {{"config", BM_JSON_OBJECT, true},
                                          {"renames", BM_JSON_ARRAY, false},
                                          {"halves", BM_JSON_ARRAY, false},
                                          {"config_keys", BM_JSON_OBJECT, false},
                                          {0}};

static const bm_field ROLE_FIELDS[] = {
    {"role", BM_JSON_STRING, true}, {"match", BM_JSON_STRING, true}, {"beside", BM_JSON_STRING, false}, {0}};

static const bm_field RESPELLING_FIELDS[] = {
    {"saved", BM_JSON_STRING, true}, {"released", BM_JSON_STRING, true}, {"beside", BM_JSON_STRING, true}, {0}};

static const bm_field UNIT_FIELDS[] = {
    {"name", BM_JSON_STRING, true}, {"members", BM_JSON_ARRAY, true}, {"alias", BM_JSON_BOOLEAN, false}, {0}};

static const bm_field STACK_FIELDS[] = {{"tensor", BM_JSON_STRING, true},       {"holds", BM_JSON_STRING, true},
                                        {"block", BM_JSON_STRING, false},       {"interleaved", BM_JSON_BOOLEAN, false},
                                        {"transposed", BM_JSON_BOOLEAN, false}, {"bias", BM_JSON_BOOLEAN, false},
                                        {"published", BM_JSON_BOOLEAN, false},  {0}};

/* In the order of bm_projection, and then the fused pair. */
static const char *const STACK_CONTENTS[] = {"gate", "up", "down", "gate-up"};

static const char *const SET_KEYS[BM_SET_COUNT] = {[BM_SET_NOT_MATRIX] = "not_matrix",
                                                   [BM_SET_BARE] = "bare",
                                                   [BM_SET_TRANSPOSED] = "transposed",
                                                   [BM_SET_PRECISE] = "precise",
                                                   [BM_SET_BIASED] = "biased",
                                                   [BM_SET_SPLITS_INPUTS] = "splits_inputs",
                                                   [BM_SET_WRITES_RESIDUAL] = "writes_residual",
                                                   [BM_SET_REPLICATED] = "replicated"};

static const char *set_pattern(const bm_json *file, int set) {
    if (set == BM_SET_WRITES_RESIDUAL && !bm_json_get(file, SET_KEYS[set])) /* in most models the two coincide */
        set = BM_SET_SPLITS_INPUTS;
    return bm_json_get_string(file, SET_KEYS[set]);
}

static int count_stars(const char *text) {
    int stars = 0;
    for (; *text; text++)
        stars += *text == '*';
    return stars;
}

static bool check_pattern(const char *pattern, bm_error *err) {
    bm_regex *regex = bm_regex_compile(pattern, err);
    bool ok = regex != NULL;
    bm_regex_free(regex);
    return ok;
}

static int role_of(const bm_json *rule, bm_error *err) {
    return bm_choose("role", bm_json_get_string(rule, "role"), BM_ROLE_NAMES, BM_ROLE_COUNT, err);
}

static int contents_of(const bm_json *rule, bm_error *err) {
    return bm_choose("\"holds\"", bm_json_get_string(rule, "holds"), STACK_CONTENTS, BM_COUNT(STACK_CONTENTS), err);
}

static bool check_role(const bm_json *rule, bm_error *err) {
    return bm_json_conforms(rule, ROLE_FIELDS, "a role", err) && role_of(rule, err) >= 0 &&
           check_pattern(bm_json_get_string(rule, "match"), err);
}

static bool check_unit(const bm_json *rule, bm_error *err) {
    return bm_json_conforms(rule, UNIT_FIELDS, "a unit", err) &&
           bm_json_all_strings(bm_json_get(rule, "members"), "\"members\"", err);
}

static bool check_stack(const bm_json *rule, bm_error *err) {
    if (!bm_json_conforms(rule, STACK_FIELDS, "a stack", err) || contents_of(rule, err) < 0)
        return false;
    const char *tensor = bm_json_get_string(rule, "tensor"), *block = bm_json_get_string(rule, "block");
    return (count_stars(tensor) == 1 && (!block || count_stars(block) == 1)) ||
           bm_fail(err, BITMILL_ERROR_INPUT, "the stack \"%s\" needs exactly one * in \"tensor\" and in \"block\"",
                   tensor);
}

static bool check_rename(const bm_json *pair, bm_error *err) {
    const char *from = bm_json_string(bm_json_at(pair, 0)), *to = bm_json_string(bm_json_at(pair, 1));
    return (from && to && bm_json_count(pair) == 2 && count_stars(from) == count_stars(to) &&
            count_stars(from) <= MOST_STARS) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "each rename is two strings with as many * in one as in the other, at most %d", MOST_STARS);
}

static bool check_each(const bm_json *array, bool (*check)(const bm_json *, bm_error *), bm_error *err) {
    for (size_t i = 0; i < bm_json_count(array); i++)
        if (!check(bm_json_at(array, i), err))
            return false;
    return true;
}

static bool check_targets(const bm_json *section, bm_error *err) {
    bool ok = bm_targets_check(section, err);
    for (bm_json_member target = bm_json_first(section); ok && target.key; target = bm_json_next(target))
        ok = check_each(bm_json_get(target.value, "units"), check_unit, err) &&
             check_each(bm_json_get(target.value, "published_names"), check_rename, err) &&
             check_each(bm_json_get(target.value, "renames"), check_rename, err);
    return ok;
}

static const bm_json *target_section(const bm_json *file, const char *key) {
    return key ? bm_json_get(bm_json_get(file, "targets"), key) : NULL;
}

static bool check_halves(const bm_json *rule, bm_error *err) {
    const char *whole = bm_json_string(bm_json_at(rule, 0));
    bool sound = whole && bm_json_count(rule) == 3 && count_stars(whole) <= MOST_STARS;
    for (size_t i = 1; sound && i < 3; i++)
        sound = bm_json_string(bm_json_at(rule, i)) &&
                count_stars(bm_json_string(bm_json_at(rule, i))) == count_stars(whole);
    return sound ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "an item of \"halves\" must be three templates with as many * in each, at most %d", MOST_STARS);
}

static bool check_variant(const bm_json *variant, bm_error *err) {
    return bm_json_conforms(variant, VARIANT_FIELDS, "a variant", err) &&
           bm_check_config_keys(bm_json_get(variant, "config_keys"), err) &&
           check_each(bm_json_get(variant, "renames"), check_rename, err) &&
           check_each(bm_json_get(variant, "halves"), check_halves, err);
}

/* A convention's section stands under "targets", or at the top of the file. */
static bool check_namings(const bm_json *file, bm_error *err) {
    for (int i = 0; i < BM_CONVENTION_COUNT; i++) {
        const char *key = BM_CONVENTIONS[i].target;
        const bm_json *sections[] = {bm_json_get(file, key), target_section(file, key),
                                     target_section(file, BM_CONVENTIONS[i].tower_target)};
        if (sections[0] && !bm_json_conforms(sections[0], NAMING_FIELDS, bm_name_of("\"%s\"", key).text, err))
            return false;
        for (size_t j = 0; j < BM_COUNT(sections); j++)
            if (!check_each(bm_json_get(sections[j], "renames"), check_rename, err) ||
                !check_each(bm_json_get(sections[j], "aliases"), check_rename, err) ||
                !check_each(bm_json_get(sections[j], "unwraps"), check_rename, err) ||
                !check_each(bm_json_get(sections[j], "halves"), check_halves, err) ||
                !check_each(bm_json_get(sections[j], "variants"), check_variant, err) ||
                !bm_check_config_keys(bm_json_get(sections[j], "config_keys"), err) ||
                !bm_naming_check(sections[j], err))
                return false;
    }
    return true;
}

static bool check_respelling(const bm_json *rule, bm_error *err) {
    return bm_json_conforms(rule, RESPELLING_FIELDS, "a respelling", err);
}

static bool check_members(const bm_json *file, bm_error *err) {
    const bm_json *leaves = bm_json_get(file, "expert_names");
    if (!bm_json_conforms(file, FILE_FIELDS, "the family", err))
        return false;
    if (leaves && bm_json_count(leaves) != BM_PROJECTION_COUNT)
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"expert_names\" needs three names: gate, up and down");
    for (int set = 0; set < BM_SET_COUNT; set++)
        if (set_pattern(file, set) && !check_pattern(set_pattern(file, set), err))
            return false;
    return bm_json_all_strings(bm_json_get(file, "model_types"), "\"model_types\"", err) &&
           bm_json_all_strings(leaves, "\"expert_names\"", err) &&
           check_each(bm_json_get(file, "roles"), check_role, err) &&
           check_each(bm_json_get(file, "units"), check_unit, err) &&
           check_each(bm_json_get(file, "stacks"), check_stack, err) &&
           check_each(bm_json_get(file, "respellings"), check_respelling, err) &&
           bm_forward_check(bm_json_get(file, "forward"), err) && check_targets(bm_json_get(file, "targets"), err) &&
           check_namings(file, err);
}

bool bm_family_file_check(const bm_json *file, bm_error *err) {
    if (bm_json_check_version(file, "bitmill_family", NEWEST_VERSION, err) && check_members(file, err))
        return true;
    if (err->status == BITMILL_ERROR_USAGE)
        err->status = BITMILL_ERROR_INPUT; /* the wrong word was in a file */
    return false;
}

static bool add_roles(const bm_json *rules, bm_family *family, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(rules); i++) {
        const bm_json *json = bm_json_at(rules, i);
        bm_role_rule *rule = BM_PUSH(&family->roles, err);
        if (!rule || !(rule->pattern = bm_regex_compile(bm_json_get_string(json, "match"), err)))
            return false;
        rule->role = (bm_role)role_of(json, err);
        rule->beside = bm_json_get_string(json, "beside");
    }
    return true;
}

static bool add_units(const bm_json *rules, bm_family *family, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(rules); i++) {
        const bm_json *json = bm_json_at(rules, i);
        bm_unit_rule *rule = BM_PUSH(&family->units, err);
        if (!rule)
            return false;
        *rule = (bm_unit_rule){bm_json_get_string(json, "name"), bm_json_get(json, "members"),
                               bm_json_get_boolean(json, "alias", false)};
    }
    return true;
}

/* One checkpoint is to serve every runtime of its format, so it keeps to the units of them all. Those of a convention
 * are its naming's. */
static bool add_targets(const bm_json *section, bm_family *family, bm_error *err) {
    bool ok = bm_targets_add(&family->targets, section, err);
    for (bm_json_member target = bm_json_first(section); ok && target.key; target = bm_json_next(target))
        ok = bm_convention_find(target.key) || add_units(bm_json_get(target.value, "units"), family, err);
    return ok;
}

static bool add_stacks(const bm_json *rules, bm_family *family, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(rules); i++) {
        const bm_json *json = bm_json_at(rules, i);
        bm_stack_rule *rule = BM_PUSH(&family->stacks, err);
        if (!rule)
            return false;
        int contents = contents_of(json, err);
        *rule = (bm_stack_rule){.tensor = bm_json_get_string(json, "tensor"),
                                .block = bm_json_get_string(json, "block"),
                                .projection = contents == BM_PROJECTION_COUNT ? BM_GATE : (bm_projection)contents,
                                .fused = contents == BM_PROJECTION_COUNT,
                                .interleaved = bm_json_get_boolean(json, "interleaved", false),
                                .transposed = bm_json_get_boolean(json, "transposed", false),
                                .bias = bm_json_get_boolean(json, "bias", false),
                                .published = bm_json_get_boolean(json, "published", false)};
    }
    return true;
}

static bool add_namings(const bm_json *file, bm_family *family, bm_error *err) {
    for (bm_naming *naming = family->namings; naming < family->namings + BM_CONVENTION_COUNT; naming++) {
        const char *key = naming->convention->target;
        if (naming->convention->has_lineage)
            continue;
        if (!bm_naming_add(naming, target_section(file, key), err) ||
            !bm_naming_add(naming, target_section(file, naming->convention->tower_target), err) ||
            !bm_naming_add(naming, bm_json_get(file, key), err))
            return false;
    }
    return true;
}

static void fill_gap(const char **setting, const bm_json *value) {
    if (!*setting)
        *setting = bm_json_string(value);
}

bool bm_family_file_add(const bm_json *file, bm_family *family, bm_text sets[BM_SET_COUNT], bm_error *err) {
    family->respellings = family->respellings ? family->respellings : bm_json_get(file, "respellings");
    if (!bm_json_get_boolean(file, "partial", false))
        fill_gap(&family->name, bm_json_get(file, "name"));
    for (size_t i = 0; i < BM_PROJECTION_COUNT; i++)
        fill_gap(&family->expert_leaves[i], bm_json_at(bm_json_get(file, "expert_names"), i));
    for (int set = 0; set < BM_SET_COUNT; set++)
        if (set_pattern(file, set))
            bm_text_format(&sets[set], "%s(?:%s)", sets[set].length ? "|" : "", set_pattern(file, set));
    return add_roles(bm_json_get(file, "roles"), family, err) && add_units(bm_json_get(file, "units"), family, err) &&
           add_targets(bm_json_get(file, "targets"), family, err) &&
           add_stacks(bm_json_get(file, "stacks"), family, err) && add_namings(file, family, err);
}
