#include "store/named_files.h"

#include "base/sizes.h"

static const char MAIN_KEY[] = "transformers_weights";

/* Each is a file's name, a section that holds such names, or a setting of those files. */
static const char *const TOWER_KEYS[] = {"mtp_file",         "mlx_lm_extra_tensors", "optiq_vision",
                                         "mtp_tensor_count", "mtp_policy",           "mtplx_mtp_quantization"};

const char *bm_named_main_file(const bm_json *config) {
    const char *name = bm_json_get_string(config, MAIN_KEY);
    return name && (bm_ends_with(name, ".safetensors") || bm_ends_with(name, ".safetensors.index.json")) ? name : NULL;
}

static bool collect(const bm_json *value, bm_names *names, bm_error *err) {
    for (bm_json_member m = bm_json_first(value); m.key; m = bm_json_next(m))
        if (!collect(m.value, names, err))
            return false;
    for (size_t i = 0; bm_json_type_of(value) == BM_JSON_ARRAY && i < bm_json_count(value); i++)
        if (!collect(bm_json_at(value, i), names, err))
            return false;
    const char *name = bm_json_string(value);
    return !name || !bm_ends_with(name, ".safetensors") || bm_names_has(names, name) || bm_names_add(names, name, err);
}

bool bm_named_tower_files(const bm_json *config, bm_names *names, bm_error *err) {
    for (size_t i = 0; i < BM_COUNT(TOWER_KEYS); i++)
        if (!collect(bm_json_get(config, TOWER_KEYS[i]), names, err))
            return false;
    return true;
}

bool bm_is_key_of_named_files(const char *key) {
    for (size_t i = 0; i < BM_COUNT(TOWER_KEYS); i++)
        if (bm_equal(key, TOWER_KEYS[i]))
            return true;
    return bm_equal(key, MAIN_KEY);
}

void bm_forget_named_files(bm_json *config, bool towers) {
    bm_json_remove(config, MAIN_KEY);
    for (size_t i = 0; towers && i < BM_COUNT(TOWER_KEYS); i++)
        bm_json_remove(config, TOWER_KEYS[i]);
}
