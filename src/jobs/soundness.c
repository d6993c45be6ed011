#include "jobs/soundness.h"

#include "base/sizes.h"
#include "source/purpose.h"

#define MERGE_ADVICE "merge it into the base model first, with PEFT's merge_and_unload or mlx_lm.fuse"

/* As PEFT, mlx-lm and the kohya scripts name them. */
static const char *const ADAPTER_TENSORS[] = {".lora_A", ".lora_B",    ".lora_embedding_", ".lora_a",
                                              ".lora_b", ".lora_down", ".lora_up",         NULL};
static const char *const ADAPTER_FILES[] = {"adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"};

static const char *find_adapter_file(const bm_store *store) {
    for (size_t i = 0; i < BM_COUNT(ADAPTER_FILES); i++)
        if (store->place.only ? bm_equal(store->place.only, ADAPTER_FILES[i])
                              : bm_store_has_file(store, ADAPTER_FILES[i]))
            return ADAPTER_FILES[i];
    return NULL;
}

/* A few models have low-rank pairs by design, so among other weights they count only in a family that is known. */
bool bm_vet_adapter(const bm_source *source, bm_observer *observer, bm_error *err) {
    const bm_store *store = source->store;
    const char *file = find_adapter_file(store);
    bm_tally pairs = {0};
    bool has_base = false;
    for (size_t i = 0; i < store->tensors.count; i++) {
        const bm_tensor *tensor = &store->tensors.items[i];
        if (bm_contains_any(tensor->name, ADAPTER_TENSORS))
            bm_tally_add(&pairs, tensor->name);
        else
            has_base |= tensor->rank >= 2 && !bm_equal(store->files.items[tensor->file].name, file);
    }
    if ((file || pairs.count) && !has_base)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s is an adapter, not a model; give its base model with --adapter %s, or " MERGE_ADVICE,
                       store->path, bm_quote("%s", store->path).text);
    if (file && !store->overlay) /* otherwise the user has chosen one */
        return bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                          "%s holds the adapter %s, and the output would be the base model without it; pass --adapter "
                          "%s to quantize or convert, " MERGE_ADVICE ", or move it out of the folder",
                          store->path, file, bm_quote("%s", store->path).text);
    return !pairs.count || !source->family->known ||
           bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                      "%s holds an adapter's tensors, which runtimes do not look for there: %s; " MERGE_ADVICE,
                      store->path, bm_tally_show(&pairs).text);
}

static bool vet_types(const bm_source *source, bm_error *err) {
    bm_tally doubles = {0};
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        if (weight->dtype == BM_F64 && weight->rank >= 2 && weight->module.role != BM_ROLE_OTHER)
            bm_tally_add(&doubles, weight->stored->parts[0]->name);
    }
    return !doubles.count ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: matrices are F64, and bitmill quantizes BF16, F16 and F32: %s; save the model as F32, which "
                   "holds more than any quantized scheme",
                   source->store->path, bm_tally_show(&doubles).text);
}

/* bm_refuse_gaps finds a missing layer among others. */
static bool vet_layers(const bm_source *source, bm_observer *observer, bm_error *err) {
    int64_t layers = bm_source_setting(source, BM_LAYER_KEYS, 0);
    return source->layer_prefix || !layers || !source->family->known ||
           bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                      "%s holds no layer, and its config.json promises %lld; start from a whole copy of the model",
                      source->store->path, (long long)layers);
}

bool bm_vet_export(const bm_source *source, const bm_format *format, bm_observer *observer, bm_error *err) {
    const bm_store *store = source->store;
    if (!store->container->self_describing || store->container == format->container)
        return true;
    if (source->as_stored || !bm_source_class(source))
        return bm_fail(
            err, BITMILL_ERROR_UNSUPPORTED,
            "%s: bitmill cannot rebuild the config.json of '%.100s', so it makes only another %s of it; for %s, "
            "start from the model's safetensors release",
            store->path, bm_json_get_string(source->config, "model_type"), store->container->name, format->name);
    return bm_store_has_file(store, "tokenizer.json") ||
           bm_unsound(observer, err, BITMILL_ERROR_UNSUPPORTED,
                      "%s: bitmill cannot rebuild its tokenizer, so the output would have none; start from the model's "
                      "safetensors release",
                      store->path);
}

bool bm_vet_source(const bm_source *source, bm_observer *observer, bm_error *err) {
    return bm_vet_adapter(source, observer, err) && vet_types(source, err) && vet_layers(source, observer, err);
}
