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
    {"compressed-tensors", "fp8 fp8:dynamic fp8-channel fp8-block", DENSE | EXPERT},
    {"compressed-tensors", "fp8:a16 fp8-channel:* fp8-block:a16", DENSE},
    {"modelopt", "nvfp4 nvfp4-a4 fp8 mxfp8* fp8-block*", DENSE | EXPERT},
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
    {"compressed-tensors", "*int* fp8*", ANYWHERE},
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
    return bm_runtime_cuts(runtime, format, entry, ranks, err);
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

/* ---- Whole outputs ---- */

typedef struct {
    const bm_runtime *runtime;
    const bm_format *format;
    const bm_contents *contents;
    const bm_json *config;
    int ranks;
} trial;

bool bm_heads_divide(const bm_json *config, int ranks) {
    const bm_json *text_config = bm_text_config(config);
    int64_t heads = bm_json_get_integer(text_config, "num_attention_heads", ranks);
    int64_t shared = bm_json_get_integer(text_config, "num_key_value_heads", heads);
    return heads % ranks == 0 && (shared % ranks == 0 || (shared > 0 && ranks % shared == 0));
}

/* Whether every entry would load, with `to` in place of the scheme `from`. */
static bool would_load(const trial *t, bm_scheme from, bm_scheme to) {
    bm_error ignored;
    for (size_t i = 0; i < t->contents->entry_count; i++) {
        bm_entry entry = t->contents->entries[i];
        bm_encoding encoding;
        if (bm_scheme_equal(entry.scheme, from))
            entry.scheme = to;
        bm_request request = {entry.module, entry.rows, entry.cols, entry.scheme, to, BM_BF16, NULL};
        if (!bm_runtime_accepts(t->runtime, t->format, &entry, t->ranks, &ignored) ||
            (bm_scheme_is_packed(entry.scheme) && bm_scheme_is_packed(to) &&
             !t->format->encode(&request, &encoding, &ignored)))
            return false;
    }
    return bm_heads_divide(t->config, t->ranks) && bm_runtime_loads_model(t->runtime, t->format, t->config, &ignored);
}

/* The nearest plans that load: the same scheme in another format, smaller groups, then other widths and kinds. */
static bool advise_scheme(trial t, bm_scheme from, bm_text *advice) {
    const bm_format *own = t.format, *formats[] = {own, t.runtime->format, &BM_FORMAT_AUTOROUND};
    int bits = from.bits <= 4 ? 4 : 8;
    for (int attempt = 0; attempt < 7; attempt++) {
        int group = from.group && bm_scheme_is_integer(from) ? from.group : 128;
        group = attempt ? (int)bm_min(bm_max(group, 32), 128 >> (attempt - 1) % 3) : group;
        bm_kind kind = attempt > 3 || !bm_scheme_is_integer(from) ? BM_INT : from.kind;
        bm_scheme wish = attempt ? bm_scheme_integer(kind, bits, group) : from;
        for (size_t i = 0; i < BM_COUNT(formats); i++) {
            t.format = formats[i];
            bm_scheme to = t.format->adapt(wish, wish);
            if (!bm_scheme_is_packed(to) || !would_load(&t, from, to))
                continue;
            bm_text_format(advice, " --format %s --scheme %s", t.format->name, bm_scheme_show(to).text);
            return true;
        }
    }
    return false;
}

static void advise(trial t, const bm_entry *fault, bm_text *advice) {
    bm_error ignored;
    bm_scheme none = {0};
    bool is_main = !fault || bm_scheme_equal(fault->scheme, t.contents->base);
    if (is_main && bm_scheme_is_packed(t.contents->base))
        advise_scheme(t, t.contents->base, advice);
    if (!advice->length && fault && bm_scheme_is_packed(fault->scheme)) {
        bm_entry other = *fault;
        other.scheme = t.contents->base;
        bool fits = !is_main && bm_runtime_accepts(t.runtime, t.format, &other, t.ranks, &ignored);
        bm_text_format(advice, " --set %s=%s", BM_ROLE_NAMES[fault->module->role],
                       fits ? bm_scheme_show(other.scheme).text : "bf16");
    }
    if (!advice->length && !bm_runtime_loads_model(t.runtime, t.format, t.config, &ignored))
        bm_text_append(advice, " --format dense");
    while (--t.ranks >= 1) {
        if (would_load(&t, none, none)) {
            bm_text_format(advice, "%s --tp %d", advice->length ? ", or" : "", t.ranks);
            break;
        }
    }
}

static bool refuse(const trial *t, const bm_entry *fault, const bm_tally *tally, bm_error *err) {
    char cause[sizeof err->message];
    snprintf(cause, sizeof cause, "%s", err->message);
    bm_text advice = {0};
    advise(*t, fault, &advice);
    bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "%s%s%s%s%s", tally->count ? bm_tally_show(tally).text : "",
                 tally->count ? ": " : "", cause, advice.length ? "; this would load:" : "", bm_text_string(&advice));
    bm_text_free(&advice);
    return false;
}

static bool loads_alike(bm_scheme a, bm_scheme b) {
    return bm_scheme_is_packed(a) ? bm_scheme_is_packed(b) && bm_scheme_declared_alike(a, b) : !bm_scheme_is_packed(b);
}

/* With GPTQ, transformers reads one scheme and one list of the modules that have it in every layer. */
static bool reads_one_setting(const trial *t) {
    return !t->runtime->fuses_units && t->format == &BM_FORMAT_GPTQ;
}

static const char *unit_of(const trial *t, const bm_entry *entry) {
    if (reads_one_setting(t))
        return bm_name_in_layer(entry);
    if (t->runtime->joins_experts && t->format == t->runtime->format)
        return entry->module->block && bm_scheme_is_packed(entry->scheme) ? "the model's experts" : NULL;
    return !t->runtime->fuses_units ? NULL : entry->module->block ? entry->module->block : entry->module->fused;
}

static bool units_agree(const trial *t, bm_error *err) {
    bm_map units = {0};
    bool ok = !reads_one_setting(t) || bm_is_uniform(t->contents, bm_main_scheme(t->contents)) ||
              bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                      "%s reads one scheme for a whole model in gptq; this would load: --format autoround",
                      t->runtime->release);
    for (size_t i = 0; ok && i < t->contents->entry_count; i++) {
        const bm_entry *entry = &t->contents->entries[i];
        const char *unit = unit_of(t, entry);
        int64_t first = unit ? bm_map_get(&units, unit) : -1;
        const bm_entry *other = first < 0 ? entry : &t->contents->entries[first];
        if (unit && first < 0)
            ok = bm_map_put(&units, unit, (int64_t)i, err);
        else if (!loads_alike(entry->scheme, other->scheme))
            ok =
                bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s is %s and %s is %s, but %s needs one scheme for %s; %s",
                        other->name, bm_scheme_show(other->scheme).text, entry->name,
                        bm_scheme_show(entry->scheme).text, t->runtime->release, unit,
                        reads_one_setting(t) ? "this would load: --format autoround" : "give them the same with --set");
    }
    bm_map_free(&units);
    return ok;
}

bool bm_runtime_accepts_all(const bm_runtime *runtime, const bm_format *format, const bm_contents *contents,
                            const bm_json *config, int ranks, bm_error *err) {
    trial t = {runtime, format, contents, config, (int)bm_max(ranks, 1)};
    bm_tally tally = {0};
    if (!bm_heads_divide(config, t.ranks)) {
        bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "%s cannot share this model's attention heads among %d ranks",
                     runtime->release, t.ranks);
        return refuse(&t, NULL, &tally, err);
    }
    if (bm_main_scheme(contents).kind && !bm_runtime_loads_model(runtime, format, config, err))
        return refuse(&t, NULL, &tally, err);
    const bm_entry *fault = NULL;
    for (size_t i = 0; i < contents->entry_count; i++) {
        bm_error later;
        if (bm_runtime_accepts(runtime, format, &contents->entries[i], t.ranks, fault ? &later : err))
            continue;
        fault = fault ? fault : &contents->entries[i];
        if (!reads(runtime, format))
            return refuse(&t, NULL, &tally, err);
        bm_tally_add(&tally, contents->entries[i].name);
    }
    return fault ? refuse(&t, fault, &tally, err) : units_agree(&t, err);
}
