/* What each serving runtime can load, as data, with the release that the data describes. */
#pragma once

#include "format/format.h"
#include "model/family.h"

typedef struct bm_runtime bm_runtime;

/* "vllm", "sglang", "transformers", "mlx", "mlx-vlm", "llama.cpp" or "ollama". A wrong name is a usage error. */
const bm_runtime *bm_runtime_find(const char *name, bm_error *err);
const char *bm_runtime_name(const bm_runtime *runtime);
const char *bm_runtime_release(const bm_runtime *runtime); /* "vLLM 0.36" */

/* Whether it joins q, k and v, gate and up, and a layer's experts, so that each set needs one scheme. */
bool bm_runtime_fuses_units(const bm_runtime *runtime);

/* Whether it is given a self-describing container's index file, and not the weights. NULL is not. */
bool bm_runtime_needs_index(const bm_runtime *runtime);

/* Whether some of its models do not know a fused module's members, in this format. `runtime` may be NULL. */
bool bm_runtime_needs_fused_names(const bm_runtime *runtime, const bm_format *format);

/* Whether, in compressed-tensors, it gives all of a model's experts one scheme. */
bool bm_runtime_joins_experts(const bm_runtime *runtime);

/* Whether its rules were only read in its source. */
bool bm_runtime_is_unverified(const bm_runtime *runtime);

/* Whether it takes a format's names with vision and audio towers, which the format's usual runtime never opens.
 * `runtime` may be NULL. */
bool bm_runtime_runs_towers(const bm_runtime *runtime);

/* Whether the attention heads of the model with this config.json can be shared among `ranks` GPUs. */
bool bm_heads_divide(const bm_json *config, int ranks);

/* The format that --runtime alone implies, unless the model's family names another. */
const bm_format *bm_runtime_format(const bm_runtime *runtime);

/* The formats that it implies, in order, for a model that it does not load in that one; NULL past the last. */
const bm_format *bm_runtime_fallback(const bm_runtime *runtime, size_t index);

/* The runtimes that load a format, starting with the one that it is first meant for; NULL past the last. */
const bm_runtime *bm_format_runtime_at(const bm_format *format, size_t index);

static inline const bm_runtime *bm_format_runtime(const bm_format *format) {
    return bm_format_runtime_at(format, 0);
}

/* The format's runtime that runs towers, which is not among those above, if a test has loaded this model's type in it;
 * otherwise NULL. */
const bm_runtime *bm_tower_runtime(const bm_format *format, const bm_family *family, const bm_json *config);

/* The runtime that one model is first meant for: that one, if it has towers or no other loader; else the usual one. */
const bm_runtime *bm_model_runtime(const bm_format *format, const bm_family *family, const bm_json *config,
                                   bool has_towers);

/* Fails if the family's "targets" name a runtime or a format that does not exist. */
bool bm_family_check_targets(const bm_family *family, bm_error *err);

/* One model in one format, as one runtime is to load it. */
typedef struct bm_target {
    const bm_runtime *runtime;
    const bm_format *format;
    const bm_family *family;
    const bm_json *config; /* the model's config.json, or NULL */
    int ranks;             /* the GPUs that it is cut over: 1 or more */
} bm_target;

bool bm_target_reads_format(const bm_target *target);

/* Whether the family's file says that the runtime has no such model, in any format. */
bool bm_target_lacks_model(const bm_target *target);

/* Whether an allocator must give all the experts of this one's model a single scheme. */
bool bm_target_joins_experts(const bm_target *target, const bm_module *expert);

/* Whether the runtime has the format, and runs the family rightly in it. Here and below, the error says why not. */
bool bm_target_loads_model(const bm_target *target, bm_error *err);

/* What the family's file has against this matrix in this packed scheme, or NULL. */
const bm_limit *bm_target_limit(const bm_target *target, const bm_module *module, bm_scheme scheme);

/* Whether the runtime loads this one matrix. */
bool bm_target_accepts(const bm_target *target, const bm_entry *entry, bm_error *err);

/* Only the part of that which concerns `ranks`. */
bool bm_target_cuts(const bm_target *target, const bm_entry *entry, bm_error *err);

/* The same for a whole output, with the rules that span modules. The error names the first module at fault, how many
 * share the fault, and the options for a plan that would load: a scheme, a --set, a --tp or a format. */
bool bm_target_accepts_all(const bm_target *target, const bm_contents *contents, bm_error *err);

/* The same, with no search for a plan that would load. */
bool bm_target_loads_all(const bm_target *target, const bm_contents *contents, bm_error *err);
