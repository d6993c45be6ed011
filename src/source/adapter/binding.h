/* What the steps of bm_source_merge share. */
#pragma once

#include "source/adapter/settings.h"
#include "source/source.h"
#include "store/overlay.h"

typedef struct bm_binding {
    bm_source *source;
    bm_overlay *overlay;
    bm_lora_settings settings;
} bm_binding;

/* One module's A, [rank][inputs], and B, [outputs][rank]. A stack's have a rank for each expert. */
typedef struct bm_lora_pair {
    const char *module; /* as transformers names it */
    const bm_tensor *a, *b;
    const bm_tensor *bias; /* of B, or NULL */
    bool embeds;           /* the inputs are tokens, and so the stored matrix's rows */
} bm_lora_pair;

/* The weight that transformers loads as `module` and `suffix`, under whichever name it is stored; or NULL. */
const bm_weight *bm_binding_find(const bm_binding *binding, const char *module, const char *suffix);

/* Shows the `chosen` of the source's stored modules, which are quantized, as floats, and finds its weights anew. */
bool bm_binding_decode(const bm_binding *binding, const bool *chosen, const bm_names *family_files, int64_t memory,
                       bm_error *err);

/* The number of the language model's layer that transformers' module is in, or -1. `rest` is what follows it. */
int64_t bm_binding_layer(const bm_binding *binding, const char *module, const char **rest);

/* Fails unless the weight is there, and is not quantized. */
bool bm_binding_require(const bm_binding *binding, const bm_weight *weight, bm_error *err);

static inline bm_change *bm_binding_change(const bm_binding *binding, const bm_weight *weight) {
    return &binding->overlay->changes[weight->stored->parts[0] - binding->source->store->tensors.items];
}

bool bm_bind_pair(const bm_binding *binding, const bm_lora_pair *pair, bm_error *err);

/* `rows` are the new values of the config's "trainable_token_indices". */
bool bm_bind_tokens(const bm_binding *binding, const char *module, const bm_tensor *rows, bm_error *err);

/* "[576, 16]" */
bm_name bm_show_shape_of(const bm_tensor *tensor);
