#include "model/targets.h"

#include "base/schema.h"
#include "model/naming.h"

#include <stdlib.h>

/* clang-format off */
#define COMMON_FIELDS                                                                                         \
    {"tested", BM_JSON_ARRAY, false}, {"format", BM_JSON_STRING, false}, {"units", BM_JSON_ARRAY, false},     \
    {"floats", BM_JSON_ARRAY, false}, {"refuses", BM_JSON_ARRAY, false}, {"packs", BM_JSON_ARRAY, false},     \
    {"no_kv_scales", BM_JSON_STRING, false}, {"joins_shared_experts", BM_JSON_ARRAY, false},                   \
    {"cache", BM_JSON_OBJECT, false}, {"expert_counts", BM_JSON_ARRAY, false},                                 \
    {"no_expert_fallback", BM_JSON_STRING, false}, {"unverified", BM_JSON_BOOLEAN, false}
/* clang-format on */

static const bm_field TARGET_FIELDS[] = {COMMON_FIELDS,
                                         {"joins_experts", BM_JSON_BOOLEAN, false},
                                         {"splits_experts", BM_JSON_BOOLEAN, false},
                                         {"renames_more", BM_JSON_BOOLEAN, false},
                                         {"unnamed_head", BM_JSON_BOOLEAN, false},
                                         {"renames", BM_JSON_ARRAY, false},
                                         {"published_names", BM_JSON_ARRAY, false},
                                         {"classes", BM_JSON_OBJECT, false},
                                         {"defaults", BM_JSON_OBJECT, false},
                                         {0}};
static const bm_field CONVENTION_FIELDS[] = {COMMON_FIELDS, BM_NAMING_FIELDS, {0}};

static const bm_field LIMIT_FIELDS[] = {{"why", BM_JSON_STRING, true},      {"match", BM_JSON_STRING, false},
                                        {"formats", BM_JSON_ARRAY, false},  {"schemes", BM_JSON_ARRAY, false},
                                        {"except", BM_JSON_ARRAY, false},   {"config", BM_JSON_OBJECT, false},
                                        {"silent", BM_JSON_BOOLEAN, false}, {"alone", BM_JSON_BOOLEAN, false},
                                        {"cut", BM_JSON_BOOLEAN, false},    {0}};

static const bm_field CACHE_FIELDS[] = {{"windows", BM_JSON_BOOLEAN, false},
                                        {"latents", BM_JSON_BOOLEAN, false},
                                        {"narrow_states", BM_JSON_BOOLEAN, false},
                                        {"doubled_entries", BM_JSON_BOOLEAN, false},
                                        {"pools_in_flight", BM_JSON_BOOLEAN, false},
                                        {"spare_tokens", BM_JSON_INTEGER, false},
                                        {0}};

static bool check_cache(const bm_json *cache, bm_error *err) {
    return !cache || bm_json_conforms(cache, CACHE_FIELDS, "\"cache\"", err);
}

static bool check_limits(const bm_json *rules, bool keeps_floats, bm_error *err) {
    const char *what = keeps_floats ? "a rule of \"floats\"" : "a rule of \"refuses\"";
    for (size_t i = 0; i < bm_json_count(rules); i++) {
        const bm_json *rule = bm_json_at(rules, i);
        if (!bm_json_conforms(rule, LIMIT_FIELDS, what, err) ||
            !bm_json_all_strings(bm_json_get(rule, "formats"), "\"formats\"", err) ||
            !bm_json_all_strings(bm_json_get(rule, "schemes"), "\"schemes\"", err) ||
            !bm_json_all_strings(bm_json_get(rule, "except"), "\"except\"", err))
            return false;
        const char *match = bm_json_get_string(rule, "match");
        if (!match && keeps_floats)
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s has no \"match\"; add it", what);
        bm_regex *regex = match ? bm_regex_compile(match, err) : NULL;
        if (match && !regex)
            return false;
        bm_regex_free(regex);
    }
    return true;
}

bool bm_targets_check(const bm_json *section, bm_error *err) {
    for (bm_json_member target = bm_json_first(section); target.key; target = bm_json_next(target))
        if (!bm_json_conforms(target.value, bm_convention_find(target.key) ? CONVENTION_FIELDS : TARGET_FIELDS, "it",
                              err) ||
            !bm_json_all_strings(bm_json_get(target.value, "tested"), "\"tested\"", err) ||
            !bm_json_all_strings(bm_json_get(target.value, "joins_shared_experts"), "\"joins_shared_experts\"", err) ||
            !bm_json_all_strings(bm_json_get(target.value, "packs"), "\"packs\"", err) ||
            !check_cache(bm_json_get(target.value, "cache"), err) ||
            !check_limits(bm_json_get(target.value, "floats"), true, err) ||
            !check_limits(bm_json_get(target.value, "refuses"), false, err))
            return bm_fail_within(err, "the target \"%.100s\"", target.key);
    return true;
}

static bool add_limits(bm_family_targets *targets, bm_json_member target, bool keeps_floats, bm_error *err) {
    const bm_json *rules = bm_json_get(target.value, keeps_floats ? "floats" : "refuses");
    for (size_t i = 0; i < bm_json_count(rules); i++) {
        const bm_json *rule = bm_json_at(rules, i);
        const char *match = bm_json_get_string(rule, "match");
        bm_limit *limit = BM_PUSH(&targets->limits, err);
        if (!limit)
            return false;
        *limit = (bm_limit){.runtime = target.key,
                            .why = bm_json_get_string(rule, "why"),
                            .formats = bm_json_get(rule, "formats"),
                            .schemes = bm_json_get(rule, "schemes"),
                            .except = bm_json_get(rule, "except"),
                            .config = bm_json_get(rule, "config"),
                            .keeps_floats = keeps_floats,
                            .alone = bm_json_get_boolean(rule, "alone", false),
                            .cut = bm_json_get_boolean(rule, "cut", false),
                            .silent = bm_json_get_boolean(rule, "silent", false)};
        if (match && !(limit->tensors = bm_regex_compile(match, err)))
            return false;
    }
    return true;
}

bool bm_targets_add(bm_family_targets *targets, const bm_json *section, bm_error *err) {
    for (bm_json_member target = bm_json_first(section); target.key; target = bm_json_next(target)) {
        bm_target_section *added = BM_PUSH(&targets->sections, err);
        if (!added)
            return false;
        *added = (bm_target_section){target.key, target.value};
        if (!add_limits(targets, target, true, err) || !add_limits(targets, target, false, err))
            return false;
    }
    return true;
}

bool bm_config_gives(const bm_json *config, const bm_json *values) {
    for (bm_json_member m = bm_json_first(values); m.key; m = bm_json_next(m))
        if (bm_json_first(m.value).key ? !bm_config_gives(bm_json_get(config, m.key), m.value)
                                       : !bm_json_equal(m.value, bm_json_get(config, m.key)))
            return false;
    return true;
}

void bm_targets_narrow(bm_family_targets *targets, const bm_json *config) {
    size_t kept = 0;
    for (size_t i = 0; i < targets->limits.count; i++)
        if (bm_config_gives(config, targets->limits.items[i].config))
            targets->limits.items[kept++] = targets->limits.items[i];
        else
            bm_regex_free(targets->limits.items[i].tensors);
    targets->limits.count = kept;
}

void bm_targets_free(bm_family_targets *targets) {
    for (size_t i = 0; i < targets->limits.count; i++)
        bm_regex_free(targets->limits.items[i].tensors);
    free(targets->limits.items);
    free(targets->sections.items);
}

static bool any_glob_fits(const bm_json *globs, const char *word) {
    for (size_t i = 0; i < bm_json_count(globs); i++)
        if (bm_glob_match(bm_json_string(bm_json_at(globs, i)), word))
            return true;
    return false;
}

const bm_json *bm_targets_setting(const bm_family_targets *targets, const char *runtime, const char *key) {
    for (size_t i = 0; i < targets->sections.count; i++) {
        const bm_target_section *section = &targets->sections.items[i];
        if (bm_equal(section->runtime, runtime) && bm_json_has(section->json, key))
            return bm_json_get(section->json, key);
    }
    return NULL;
}

bool bm_targets_flag(const bm_family_targets *targets, const char *runtime, const char *key) {
    return bm_json_boolean(bm_targets_setting(targets, runtime, key), false);
}

const char *bm_targets_format(const bm_family_targets *targets, const char *runtime) {
    return bm_json_string(bm_targets_setting(targets, runtime, "format"));
}

bool bm_targets_packs(const bm_family_targets *targets, const char *runtime, bm_role role) {
    return any_glob_fits(bm_targets_setting(targets, runtime, "packs"), BM_ROLE_NAMES[role]);
}

bool bm_targets_unnamed_head(const bm_family_targets *targets) {
    return bm_targets_flag(targets, "vllm", "unnamed_head");
}

const char *bm_targets_no_kv_scales(const bm_family_targets *targets, const char *runtime) {
    const char *why = bm_json_string(bm_targets_setting(targets, runtime, "no_kv_scales"));
    return why && *why ? why : NULL;
}

bool bm_targets_rename(const bm_family_targets *targets, const char *runtime, const char *name, bm_text *out) {
    for (size_t i = 0; i < targets->sections.count; i++) {
        const bm_target_section *section = &targets->sections.items[i];
        const bm_json *pairs = bm_equal(section->runtime, runtime) ? bm_json_get(section->json, "renames") : NULL;
        for (size_t j = 0; j < bm_json_count(pairs); j++) {
            const bm_json *pair = bm_json_at(pairs, j);
            if (bm_rewrite(bm_json_string(bm_json_at(pair, 0)), bm_json_string(bm_json_at(pair, 1)), name, out))
                return true;
        }
    }
    return false;
}

bool bm_targets_tested(const bm_family_targets *targets, const char *runtime, const char *model_type) {
    for (size_t i = 0; model_type && i < targets->sections.count; i++) {
        const bm_target_section *section = &targets->sections.items[i];
        if (bm_equal(section->runtime, runtime) && any_glob_fits(bm_json_get(section->json, "tested"), model_type))
            return true;
    }
    return false;
}

static bool covers(const bm_limit *limit, const bm_module *module, bm_scheme scheme) {
    if (!module)
        return !limit->tensors && !limit->schemes && !limit->except;
    if (limit->alone && module->fused)
        return false;
    scheme.f32_scales = false;
    bm_scheme_text name = bm_scheme_show(scheme);
    return (!limit->schemes || any_glob_fits(limit->schemes, name.text)) && !any_glob_fits(limit->except, name.text) &&
           (!limit->tensors || bm_regex_search(limit->tensors, bm_module_tensor(module).text));
}

const bm_limit *bm_targets_limit(const bm_family_targets *targets, const char *runtime, const char *format, int ranks,
                                 const bm_module *module, bm_scheme scheme) {
    for (size_t i = 0; i < targets->limits.count; i++) {
        const bm_limit *limit = &targets->limits.items[i];
        if (bm_equal(limit->runtime, runtime) && (!limit->formats || any_glob_fits(limit->formats, format)) &&
            (!limit->cut || ranks > 1) && covers(limit, module, scheme))
            return limit;
    }
    return NULL;
}
