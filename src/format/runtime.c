#include "format/runtime.h"

#include "format/writing.h"
#include "model/family.h"

#include <stdio.h>

/* Where in a model a matrix is. */
enum { LINEAR = 1, EXPERT = 2, HEAD = 4, EMBEDDING = 8, ROUTER = 16, DENSE = LINEAR | HEAD, ANYWHERE = 31 };

/* One line of what a runtime loads. */
typedef struct {
    const char *formats; /* separated by spaces */
    const char *schemes; /* globs over schemes' names without ":f32", separated by spaces */
    unsigned places;
} ability;

#define MARLIN(stem) stem "-g32 " stem "-g64 " stem "-g128 " stem "-channel "

static const ability VLLM[] = {
    {"autoround gptq", MARLIN("int[48]"), DENSE | EXPERT},
    {"autoround awq", MARLIN("uint4") MARLIN("int4"), DENSE | EXPERT},
    {"compressed-tensors", MARLIN("int[48]") MARLIN("uint4"), DENSE | EXPERT | EMBEDDING},
    {"compressed-tensors", "int8-channel:dynamic int8-tensor:dynamic nvfp4* mxfp4* mxfp8*", DENSE | EXPERT},
    {"compressed-tensors", "fp8 fp8:dynamic fp8-channel", DENSE | EXPERT},
    {"compressed-tensors", "fp8:a16 fp8-channel:*", DENSE},
    {"compressed-tensors", "fp8-block", LINEAR | EXPERT}, /* the head's loader wants a scale for each row */
    {"compressed-tensors", "fp8-block:a16", LINEAR},
    {"modelopt", "nvfp4 nvfp4-a4 fp8 mxfp8*", DENSE | EXPERT},
    {"modelopt", "fp8-block*", LINEAR}, /* for experts, it wants the scales under another name */
    {"modelopt", "fp8-channel*", DENSE},
    {0},
};

/* Read in its source, and never run. */
static const ability SGLANG[] = {
    {"autoround gptq", MARLIN("int[48]"), DENSE | EXPERT},
    {"autoround awq", MARLIN("uint4") MARLIN("int4"), DENSE | EXPERT},
    {"compressed-tensors", MARLIN("int[48]") MARLIN("uint4") "nvfp4* mxfp4 fp8 fp8:dynamic fp8-channel",
     DENSE | EXPERT},
    {"compressed-tensors", "fp8-block", LINEAR | EXPERT},
    {"compressed-tensors", MARLIN("uint8") "int8-channel:dynamic mxfp8:dynamic fp8:a16 fp8-channel:*", DENSE},
    {"modelopt", "nvfp4 nvfp4-a4 fp8 mxfp8* fp8-block*", DENSE | EXPERT},
    {0},
};

static const ability TRANSFORMERS[] = {
    {"autoround", "*int*", DENSE | EXPERT | ROUTER},
    {"gptq awq", "*int*", LINEAR},
    {"compressed-tensors", "*int* fp8*", DENSE | EXPERT | ROUTER},
    {"compressed-tensors", "nvfp4* mxfp*", DENSE},
    {0},
};

static const ability MLX[] = {
    {"mlx", "*", ANYWHERE},
    {"awq", "*int4-g32 *int4-g64 *int4-g128", LINEAR},
    {0},
};

/* Models that a runtime loads unquantized, and gets wrong in a format that it has for others. Each was seen by running
 * a small one. */
static const struct {
    const char *runtime, *formats, *model_types, *why;
} MISREAD[] = {
    {"transformers", "autoround", "gpt_oss", "it joins gate and up in the wrong order, and reports nothing"},
    {"transformers", "autoround", "llama4", "its output is wrong, and it reports nothing"},
    {"transformers", "autoround", "mixtral", "it looks for experts under other names than vLLM does"},
    {"transformers", "autoround compressed-tensors", "glm5_next deepseek_v4", "it does not rename quantized tensors"},
    {"transformers", "compressed-tensors", "gpt2", "it does not take Conv1D layers for linear ones"},
};

struct bm_runtime {
    const char *name;
    const char *release; /* that the data describes */
    const ability *abilities;
    const bm_format *format;
    bool fuses_units;
    bool joins_experts; /* in compressed-tensors, all of a model's take one scheme, and only if published one by one */
};

static const bm_runtime RUNTIMES[] = {
    {"vllm", "vLLM 0.35", VLLM, &BM_FORMAT_COMPRESSED_TENSORS, .fuses_units = true},
    {"sglang", "SGLang 1.0 (unverified)", SGLANG, &BM_FORMAT_COMPRESSED_TENSORS, .fuses_units = true},
    {"transformers", "transformers 5.21", TRANSFORMERS, &BM_FORMAT_COMPRESSED_TENSORS, .joins_experts = true},
    {"mlx", "mlx-lm 0.32", MLX, &BM_FORMAT_MLX, .fuses_units = false},
};

const bm_runtime *bm_runtime_find(const char *name, bm_error *err) {
    const char *names[BM_COUNT(RUNTIMES)];
    for (size_t i = 0; i < BM_COUNT(RUNTIMES); i++)
        names[i] = RUNTIMES[i].name;
    int index = bm_choose("runtime", name, names, BM_COUNT(RUNTIMES), err);
    return index < 0 ? NULL : &RUNTIMES[index];
}

const char *bm_runtime_name(const bm_runtime *runtime) {
    return runtime->name;
}

const char *bm_runtime_release(const bm_runtime *runtime) {
    return runtime->release;
}

bool bm_runtime_fuses_units(const bm_runtime *runtime) {
    return runtime->fuses_units;
}

bool bm_runtime_joins_experts(const bm_runtime *runtime) {
    return runtime->joins_experts;
}

const bm_format *bm_runtime_format(const bm_runtime *runtime) {
    return runtime->format;
}

static bool reads(const bm_runtime *runtime, const bm_format *format) {
    for (const ability *line = runtime->abilities; line->formats; line++)
        if (bm_has_word(line->formats, format->name))
            return true;
    return format == &BM_FORMAT_DENSE;
}

const bm_runtime *bm_format_runtime(const bm_format *format) {
    for (size_t i = 0; format != &BM_FORMAT_DENSE && i < BM_COUNT(RUNTIMES); i++)
        if (reads(&RUNTIMES[i], format))
            return &RUNTIMES[i];
    return NULL;
}

static unsigned place_of(const bm_module *module) {
    static const unsigned BY_ROLE[BM_ROLE_COUNT] = {
        [BM_ROLE_HEAD] = HEAD, [BM_ROLE_EMBEDDING] = EMBEDDING, [BM_ROLE_ROUTER] = ROUTER};
    return module->block ? EXPERT : BY_ROLE[module->role] ? BY_ROLE[module->role] : LINEAR;
}

static const char *place_name(unsigned place) {
    return place == EXPERT      ? "routed experts"
           : place == HEAD      ? "the head"
           : place == EMBEDDING ? "an embedding"
           : place == ROUTER    ? "a router"
                                : "linear layers";
}

static bool has_kernel(const bm_runtime *runtime, const bm_format *format, bm_scheme scheme, unsigned place) {
    scheme.f32_scales = false;
    bm_scheme_text name = bm_scheme_show(scheme);
    for (const ability *line = runtime->abilities; line->formats; line++) {
        if (!(line->places & place) || !bm_has_word(line->formats, format->name))
            continue;
        for (const char *at = line->schemes; *at; at += strcspn(at, " "), at += strspn(at, " ")) {
            char glob[32];
            snprintf(glob, sizeof glob, "%.*s", (int)strcspn(at, " "), at);
            if (bm_glob_match(glob, name.text))
                return true;
        }
    }
    return false;
}

/* The multiple that one rank's share of the cut dimension must be. */
static int64_t cut_unit(const bm_format *format, const bm_entry *entry) {
    bm_scheme scheme = entry->scheme;
    if (!bm_scheme_is_packed(scheme))
        return 1;
    if (!entry->module->splits_inputs)
        return bm_max(scheme.block_rows, 1);
    /* vLLM's fallback for these experts halves the group until it fits. */
    bool regroups = entry->module->block && scheme.bits == 4 && scheme.group % 32 == 0 &&
                    bm_has_word("autoround gptq awq", format->name);
    return regroups ? 32 : bm_max(scheme.group, 1);
}

static bool can_cut(const bm_format *format, const bm_entry *entry, int ranks) {
    const bm_module *module = entry->module;
    int64_t unit = cut_unit(format, entry), size = module->splits_inputs ? entry->cols : entry->rows;
    if (ranks <= 1 || module->is_replicated || module->role == BM_ROLE_EMBEDDING || bm_role_is_tower(module->role) ||
        module->role == BM_ROLE_ROUTER)
        return true;
    if (module->role == BM_ROLE_HEAD) /* the vocabulary is padded */
        return unit == 1;
    /* Keys and values with fewer heads than ranks are repeated, not cut further. */
    bool repeats = module->role == BM_ROLE_ATTENTION && !module->splits_inputs && size % unit == 0 &&
                   (unit == 1 || ranks % (size / unit) == 0);
    return repeats || size % (unit * ranks) == 0;
}

/* A fused matrix has one grid of blocks, so a block may not span two members. ModelOpt's loader pads only outputs. */
static bool has_whole_blocks(const bm_runtime *runtime, const bm_format *format, const bm_entry *entry, bm_error *err) {
    bm_scheme scheme = entry->scheme;
    if (!runtime->fuses_units || !bm_scheme_is_packed(scheme) || scheme.block_rows <= 1)
        return true;
    bool outputs = entry->module->is_followed && entry->rows % scheme.block_rows;
    bool inputs = format == &BM_FORMAT_MODELOPT && !entry->module->block && entry->cols % bm_max(scheme.group, 1);
    return !(outputs || inputs) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load it as %s: its %lld %s do not fill whole blocks",
                   runtime->release, bm_scheme_show(scheme).text, (long long)(outputs ? entry->rows : entry->cols),
                   outputs ? "outputs, which it fuses with others," : "inputs");
}

bool bm_runtime_accepts(const bm_runtime *runtime, const bm_format *format, const bm_entry *entry, int ranks,
                        bm_error *err) {
    bm_scheme scheme = entry->scheme;
    unsigned place = place_of(entry->module);
    if (!reads(runtime, format))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load the format %s", runtime->release,
                       format->name);
    if (bm_scheme_is_packed(scheme) && !has_kernel(runtime, format, scheme, place))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load %s as %s in %s", runtime->release,
                       place_name(place), bm_scheme_show(scheme).text, format->name);
    if (bm_scheme_is_packed(scheme) && runtime->joins_experts && entry->module->stack && format == runtime->format)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load %s experts of a model whose own are stacked",
                       runtime->release, format->name);
    return has_whole_blocks(runtime, format, entry, err) && bm_runtime_cuts(runtime, format, entry, ranks, err);
}

bool bm_runtime_cuts(const bm_runtime *runtime, const bm_format *format, const bm_entry *entry, int ranks,
                     bm_error *err) {
    bm_scheme scheme = entry->scheme;
    bool inputs = entry->module->splits_inputs;
    return can_cut(format, entry, ranks) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s cannot cut its %lld %s over %d ranks: as %s, each share must be "
                   "a multiple of %lld",
                   runtime->release, (long long)(inputs ? entry->cols : entry->rows), inputs ? "inputs" : "outputs",
                   ranks, bm_scheme_show(scheme).text, (long long)cut_unit(format, entry));
}

bool bm_runtime_loads_model(const bm_runtime *runtime, const bm_format *format, const bm_json *config, bm_error *err) {
    const char *type = bm_json_get_string(config, "model_type");
    for (size_t i = 0; type && i < BM_COUNT(MISREAD); i++)
        if (bm_equal(MISREAD[i].runtime, runtime->name) && bm_has_word(MISREAD[i].formats, format->name) &&
            bm_has_word(MISREAD[i].model_types, type))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not run %s models in %s: %s", runtime->release,
                           type, format->name, MISREAD[i].why);
    return reads(runtime, format) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load the format %s", runtime->release, format->name);
}

bool bm_heads_divide(const bm_json *config, int ranks) {
    const bm_json *text_config = bm_text_config(config);
    int64_t heads = bm_json_get_integer(text_config, "num_attention_heads", ranks);
    int64_t shared = bm_json_get_integer(text_config, "num_key_value_heads", heads);
    return heads % ranks == 0 && (shared % ranks == 0 || (shared > 0 && ranks % shared == 0));
}
