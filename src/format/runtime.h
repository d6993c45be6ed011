/* What each serving runtime can load, as data, with the release that the data describes. */
#pragma once

#include "format/format.h"

typedef struct bm_runtime bm_runtime;

/* "vllm", "sglang", "transformers" or "mlx". A wrong name is a usage error. */
const bm_runtime *bm_runtime_find(const char *name, bm_error *err);
const char *bm_runtime_name(const bm_runtime *runtime);
const char *bm_runtime_release(const bm_runtime *runtime); /* "vLLM 0.35" */

/* Whether it joins q, k and v, gate and up, and a layer's experts, so that each set needs one scheme. */
bool bm_runtime_fuses_units(const bm_runtime *runtime);

/* Whether, in compressed-tensors, it gives all of a model's experts one scheme. */
bool bm_runtime_joins_experts(const bm_runtime *runtime);

/* Whether the attention heads of the model with this config.json can be shared among `ranks` GPUs. */
bool bm_heads_divide(const bm_json *config, int ranks);

/* The format that --runtime alone implies, and the runtime that a format is first meant for (or NULL). */
const bm_format *bm_runtime_format(const bm_runtime *runtime);
const bm_runtime *bm_format_runtime(const bm_format *format);

/* Whether the runtime has this format at all, and runs the model with this config.json rightly in it. */
bool bm_runtime_loads_model(const bm_runtime *runtime, const bm_format *format, const bm_json *config, bm_error *err);

/* Whether the runtime loads this one matrix in this format, cut over `ranks` GPUs. If not, the error says why. */
bool bm_runtime_accepts(const bm_runtime *runtime, const bm_format *format, const bm_entry *entry, int ranks,
                        bm_error *err);

/* Only the part of that which concerns `ranks`. */
bool bm_runtime_cuts(const bm_runtime *runtime, const bm_format *format, const bm_entry *entry, int ranks,
                     bm_error *err);

/* The same for a whole output, with the rules that span modules. The error names the first module at fault, how many
 * share the fault, and the options for a plan that would load: a scheme, a --set, a --tp or a format. */
bool bm_runtime_accepts_all(const bm_runtime *runtime, const bm_format *format, const bm_contents *contents,
                            const bm_json *config, int ranks, bm_error *err);
