/* The fields that compressed-tensors' own parser takes. It refuses any other in a group and in its arguments. vLLM
 * uses that parser for the arguments of weights and activations, and reads the rest by itself. */
#include "format/formats/compressed_tensors.h"

static const char GROUP_FIELDS[] = "targets weights input_activations output_activations format";
static const char ARGUMENT_FIELDS[] = "num_bits type symmetric group_size strategy block_structure dynamic actorder "
                                      "scale_dtype zp_dtype observer observer_kwargs";

static void sift(bm_json *object, const char *known, bool removes, const char **first) {
    for (bm_json_member m = bm_json_first(object); m.key; m = bm_json_next(m)) {
        if (bm_has_word(known, m.key))
            continue;
        if (removes)
            bm_json_remove(object, m.key);
        else if (!*first)
            *first = m.key;
    }
}

static bm_stray_fields sift_all(const bm_json *manifest, bool removes) {
    bm_stray_fields found = {0};
    for (bm_json_member group = bm_json_first(bm_json_get(manifest, "config_groups")); group.key;
         group = bm_json_next(group)) {
        sift(group.value, GROUP_FIELDS, removes, &found.stops_library);
        for (bm_json_member part = bm_json_first(group.value); part.key; part = bm_json_next(part))
            if (bm_has_word(GROUP_FIELDS, part.key))
                sift(part.value, ARGUMENT_FIELDS, removes, &found.stops_all);
    }
    sift(bm_json_get(manifest, "kv_cache_scheme"), ARGUMENT_FIELDS, removes, &found.stops_library);
    return found;
}

bm_stray_fields bm_compressed_stray_fields(const bm_json *manifest) {
    return sift_all(manifest, false);
}

void bm_compressed_remove_stray_fields(bm_json *manifest) {
    sift_all(manifest, true);
}
