/* Tensors of one number in each layer, which llama.cpp takes as a list among the keys. The key is the name that
 * "names" gives the tensor within its layer, and has no architecture before it. */
#include "format/formats/gguf/formulas.h"

#include "kernels/numbers.h"

#include <math.h>

static const char *key_at(const bm_naming *naming, size_t index) {
    return bm_json_string(bm_json_at(bm_lineage_setting(naming, "scalars"), index));
}

static bm_name name_in_layer(const bm_naming *naming, int64_t layer, const char *key) {
    return bm_name_of("%s%lld.%.200s", naming->convention->layers, (long long)layer, key);
}

static bool read_scalar(const bm_store *store, const char *name, float *value, bm_error *err) {
    const bm_tensor *tensor = bm_store_find(store, name);
    uint32_t stored = 0;
    if (!tensor || !bm_dtype_is_plain_float(tensor->dtype) || bm_tensor_elements(tensor) != 1)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: llama.cpp needs %s, as one float", store->path, name);
    if (!bm_store_read(store, tensor, 0, &stored, tensor->bytes, err))
        return false;
    uint16_t half = (uint16_t)stored;
    memcpy(value, &stored, sizeof *value);
    if (tensor->dtype != BM_F32)
        *value = tensor->dtype == BM_BF16 ? bm_from_bf16(half) : bm_from_f16(half);
    return isfinite(*value) ||
           bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is not finite, so it is damaged", store->path, name);
}

bool bm_gguf_write_scalars(const bm_describing *model, bm_metadata *metadata, bm_error *err) {
    const bm_naming *naming = bm_gguf_naming(model->family);
    bm_text published = {0};
    bool ok = true;
    for (size_t i = 0; ok && key_at(naming, i); i++) {
        bm_metadata_list *list = bm_metadata_add_list(metadata, key_at(naming, i), BM_META_F32, err);
        for (ok = list != NULL; ok && list->count < (int64_t)bm_json_count(model->arithmetic); list->count++) {
            float value = 0;
            bm_text_clear(&published);
            bm_naming_undo(naming, name_in_layer(naming, list->count, list->key).text, &published);
            ok = bm_text_check(&published, err) && read_scalar(model->store, bm_text_string(&published), &value, err);
            bm_text_append_bytes(&list->bytes, &value, sizeof value);
        }
        ok = ok && bm_text_check(&list->bytes, err);
    }
    bm_text_free(&published);
    return ok;
}

bool bm_gguf_read_scalars(bm_store *store, const bm_naming *naming, bm_error *err) {
    const size_t before = store->tensors.count;
    for (size_t i = 0; key_at(naming, i); i++) {
        const bm_metadata_list *list = bm_metadata_find_list(&store->metadata, key_at(naming, i), BM_META_F32);
        for (int64_t layer = 0; list && layer < list->count && layer < BM_GGUF_MOST_LAYERS; layer++) {
            bm_name name = name_in_layer(naming, layer, list->key);
            if (bm_store_find(store, name.text)) /* from an earlier reading */
                continue;
            bm_tensor *tensor = BM_PUSH(&store->tensors, err);
            if (!tensor)
                return false;
            *tensor = (bm_tensor){.name = bm_arena_copy(&store->arena, name.text, err),
                                  .dtype = BM_F32,
                                  .offset = list->offset + layer * (int64_t)sizeof(float),
                                  .bytes = sizeof(float),
                                  .rank = 1,
                                  .in_header = true,
                                  .shape = {1}};
            if (!tensor->name)
                return false;
        }
    }
    return before == store->tensors.count || bm_store_reindex(store, err);
}
