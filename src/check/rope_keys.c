/* RoPE's settings in a config that has them only under "rope_parameters", as transformers 5 saves it, for a runtime
 * that reads the keys of the family's release. */
#include "check/steps.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "model/config_keys.h"

#include <math.h>

static const char *const KEYS[] = {"rope_theta", "rope_local_base_freq", "partial_rotary_factor", "rope_scaling"};

static bool is_for(const bm_json *rule, const bm_source *model) {
    const bm_json *types = bm_json_get(rule, "types");
    return !types || bm_json_lists(types, bm_json_get_string(model->config, "model_type")) ||
           bm_json_lists(types, bm_json_get_string(model->text_config, "model_type"));
}

/* By the naming's "rope_defaults": its loader finds the value after all, or happens to assume the same. */
static bool does_without(const bm_source *model, const char *key, const bm_json *value) {
    for (size_t i = 0; i < model->naming->sections.count; i++) {
        const bm_json *rules = bm_json_get(model->naming->sections.items[i], "rope_defaults"), *rule;
        for (size_t j = 0; (rule = bm_json_at(rules, j)); j++)
            if (is_for(rule, model) && (bm_json_get_boolean(rule, "rope_parameters", false) ||
                                        bm_json_get_real(rule, key, NAN) == bm_json_real(value, NAN)))
                return true;
    }
    return false;
}

bool bm_check_rope_keys(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    if (!model->naming || !model->naming->loader || !model->family->known ||
        !bm_json_get(model->text_config, "rope_parameters"))
        return true;
    bm_json *whole = bm_json_copy(model->config);
    bm_add_config_keys(model->naming, whole);
    const bool ok = bm_json_check(whole, err);
    for (size_t i = 0; ok && i < BM_COUNT(KEYS); i++) {
        const bm_json *value = bm_json_get(bm_text_config(whole), KEYS[i]);
        if (value && !bm_json_get(model->text_config, KEYS[i]) && !does_without(model, KEYS[i], value))
            bm_report(&audit->findings, BM_ROPE_UNREAD, BM_ERROR, bm_name_of("config.json: %s", KEYS[i]).text,
                      "it is absent, and this family's loader does not look for it in rope_parameters");
    }
    bm_json_free(whole);
    return ok;
}
