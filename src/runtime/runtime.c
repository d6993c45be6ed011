#include "runtime/runtime.h"

#include "base/schema.h"
#include "format/manifest/writing.h"
#include "runtime/rules.h"

#include <stdio.h>

static const bm_ability MLX_ABILITIES[] = {
    {"mlx", "*", BM_ANYWHERE},
    {"awq", "*int4-g32 *int4-g64 *int4-g128", BM_IN_LINEAR},
    {0},
};

static const bm_runtime MLX = {"mlx", "mlx-lm 0.32", MLX_ABILITIES, &BM_FORMAT_MLX, .fuses_units = false};

static const bm_ability MLX_VLM_ABILITIES[] = {{"mlx", "*", BM_ANYWHERE}, {0}};
static const bm_runtime MLX_VLM = {"mlx-vlm", "mlx-vlm 0.8", MLX_VLM_ABILITIES, &BM_FORMAT_MLX, .runs_towers = true};

static const bm_ability GGUF_ABILITIES[] = {{"gguf", "*", BM_ANYWHERE}, {0}};
static const bm_runtime LLAMA_CPP = {"llama.cpp", "llama.cpp b9222", GGUF_ABILITIES, &BM_FORMAT_GGUF,
                                     .refuses_floats = true};
static const bm_runtime OLLAMA = {"ollama", "Ollama 0.24", GGUF_ABILITIES, &BM_FORMAT_GGUF, .refuses_floats = true};

static const bm_runtime *const RUNTIMES[] = {
    &BM_RUNTIME_VLLM, &BM_RUNTIME_SGLANG, &BM_RUNTIME_TRANSFORMERS, &MLX, &MLX_VLM, &LLAMA_CPP, &OLLAMA};

bool bm_runtime_needs_index(const bm_runtime *runtime) {
    return runtime == &OLLAMA;
}

const bm_runtime *bm_runtime_find(const char *name, bm_error *err) {
    const char *names[BM_COUNT(RUNTIMES)];
    for (size_t i = 0; i < BM_COUNT(RUNTIMES); i++)
        names[i] = RUNTIMES[i]->name;
    int index = bm_choose("runtime", name, names, BM_COUNT(RUNTIMES), err);
    return index < 0 ? NULL : RUNTIMES[index];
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

bool bm_runtime_needs_fused_names(const bm_runtime *runtime, const bm_format *format) {
    return runtime && runtime->fused_names && bm_has_word(runtime->fused_names, format->name);
}

bool bm_runtime_joins_experts(const bm_runtime *runtime) {
    return runtime->joins_experts;
}

bool bm_runtime_is_unverified(const bm_runtime *runtime) {
    return runtime->unverified;
}

bool bm_runtime_runs_towers(const bm_runtime *runtime) {
    return runtime && runtime->runs_towers;
}

const bm_format *bm_runtime_format(const bm_runtime *runtime) {
    return runtime->format;
}

const bm_format *bm_runtime_fallback(const bm_runtime *runtime, size_t index) {
    return index < BM_COUNT(runtime->fallbacks) ? runtime->fallbacks[index] : NULL;
}

static bool reads(const bm_runtime *runtime, const bm_format *format) {
    for (const bm_ability *line = runtime->abilities; line->formats; line++)
        if (bm_has_word(line->formats, format->name))
            return true;
    return format == &BM_FORMAT_DENSE && !runtime->refuses_floats;
}

const bm_runtime *bm_format_runtime_at(const bm_format *format, size_t index) {
    for (size_t i = 0; format != &BM_FORMAT_DENSE && i < BM_COUNT(RUNTIMES); i++)
        if (reads(RUNTIMES[i], format) && !RUNTIMES[i]->runs_towers && index-- == 0)
            return RUNTIMES[i];
    return NULL;
}

const bm_runtime *bm_tower_runtime(const bm_format *format, const bm_family *family, const bm_json *config) {
    bm_error ignored;
    const char *name = format->convention ? format->convention->tower_target : NULL;
    const bm_json *inner = bm_targets_setting(&family->targets, name, "wraps");
    bool tested = bm_targets_tested(&family->targets, name, bm_json_get_string(config, "model_type")) &&
                  (!inner || bm_json_lists(inner, bm_json_get_string(bm_text_config(config), "model_type")));
    return tested ? bm_runtime_find(name, &ignored) : NULL;
}

const bm_runtime *bm_model_runtime(const bm_format *format, const bm_family *family, const bm_json *config,
                                   bool has_towers) {
    const bm_runtime *other = bm_tower_runtime(format, family, config);
    return other && (has_towers || !bm_family_naming(family, format->convention)->loader) ? other
                                                                                          : bm_format_runtime(format);
}

bool bm_family_check_targets(const bm_family *family, bm_error *err) {
    const bm_family_targets *targets = &family->targets;
    bool ok = true;
    for (size_t i = 0; ok && i < targets->sections.count; i++) {
        const char *format = bm_json_get_string(targets->sections.items[i].json, "format");
        ok = bm_runtime_find(targets->sections.items[i].runtime, err) && (!format || bm_format_find(format, err));
    }
    for (size_t i = 0; ok && i < targets->limits.count; i++)
        for (size_t j = 0; ok && j < bm_json_count(targets->limits.items[i].formats); j++)
            ok = bm_format_find(bm_json_string(bm_json_at(targets->limits.items[i].formats, j)), err) != NULL;
    if (!ok && err->status == BITMILL_ERROR_USAGE)
        err->status = BITMILL_ERROR_INPUT; /* the wrong word was in a file */
    return ok || bm_fail_within(err, "\"targets\" of the family %.100s", family->name);
}

static unsigned place_of(const bm_module *module) {
    static const unsigned BY_ROLE[BM_ROLE_COUNT] = {
        [BM_ROLE_HEAD] = BM_IN_HEAD, [BM_ROLE_EMBEDDING] = BM_IN_EMBEDDING, [BM_ROLE_ROUTER] = BM_IN_ROUTER};
    return module->block ? BM_IN_EXPERT : BY_ROLE[module->role] ? BY_ROLE[module->role] : BM_IN_LINEAR;
}

static const char *place_name(unsigned place) {
    return place == BM_IN_EXPERT      ? "routed experts"
           : place == BM_IN_HEAD      ? "the head"
           : place == BM_IN_EMBEDDING ? "an embedding"
           : place == BM_IN_ROUTER    ? "a router"
                                      : "linear layers";
}

static bool has_kernel(const bm_runtime *runtime, const bm_format *format, bm_scheme scheme, unsigned place) {
    scheme.f32_scales = false;
    bm_scheme_text name = bm_scheme_show(scheme);
    for (const bm_ability *line = runtime->abilities; line->formats; line++) {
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
    bool regroups = entry->module->block && scheme.bits % 4 == 0 && scheme.group % 32 == 0 &&
                    bm_has_word("autoround gptq awq", format->name);
    bool in_words = bm_scheme_is_integer(scheme) && !scheme.activations;
    int64_t word_run = in_words ? 32 / (scheme.bits & -scheme.bits) : 1; /* the fewest codes that fill whole words */
    return regroups ? 32 : bm_max(scheme.group, word_run);
}

static bool can_cut(const bm_format *format, const bm_entry *entry, int ranks) {
    const bm_module *module = entry->module;
    int64_t unit = cut_unit(format, entry), size = module->splits_inputs ? entry->cols : entry->rows;
    if (ranks <= 1 || module->is_replicated || module->role == BM_ROLE_EMBEDDING || bm_role_is_tower(module->role) ||
        module->role == BM_ROLE_ROUTER)
        return true;
    if (module->block && format == &BM_FORMAT_MXFP4) /* its loaders deal out whole groups, and pad the last share */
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
    if (!runtime->fuses_units || scheme.block_rows <= 1)
        return true;
    bool outputs = entry->module->is_followed && entry->rows % scheme.block_rows;
    bool inputs = format == &BM_FORMAT_MODELOPT && !entry->module->block && entry->cols % bm_max(scheme.group, 1);
    return !(outputs || inputs) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load it as %s: its %lld %s do not fill whole blocks",
                   runtime->release, bm_scheme_show(scheme).text, (long long)(outputs ? entry->rows : entry->cols),
                   outputs ? "outputs, which it fuses with others," : "inputs");
}

static bool fail_unread(const bm_target *target, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load the format %s", target->runtime->release,
                   target->format->name);
}

const bm_limit *bm_target_limit(const bm_target *target, const bm_module *module, bm_scheme scheme) {
    return bm_targets_limit(&target->family->targets, target->runtime->name, target->format->name, target->ranks,
                            module, scheme);
}

static bool takes_packed(const bm_target *target, const bm_entry *entry, bm_error *err) {
    const bm_runtime *runtime = target->runtime;
    const bm_format *format = target->format;
    const bm_limit *limit = bm_target_limit(target, entry->module, entry->scheme);
    unsigned place = place_of(entry->module);
    if (limit)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load it as %s in %s: %s", runtime->release,
                       bm_scheme_show(entry->scheme).text, format->name, limit->why);
    if (!has_kernel(runtime, format, entry->scheme, place))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load %s as %s in %s", runtime->release,
                       place_name(place), bm_scheme_show(entry->scheme).text, format->name);
    return has_whole_blocks(runtime, format, entry, err) &&
           (!runtime->takes_matrix || runtime->takes_matrix(target, entry, err));
}

/* Only a rule that names a float type among its schemes concerns a matrix in floats. */
static bool takes_floats(const bm_target *target, const bm_entry *entry, bm_error *err) {
    const bm_limit *limit = bm_target_limit(target, entry->module, entry->scheme);
    return !limit || !limit->schemes ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load it as %s in %s: %s", target->runtime->release,
                   bm_scheme_show(entry->scheme).text, target->format->name, limit->why);
}

bool bm_target_accepts(const bm_target *target, const bm_entry *entry, bm_error *err) {
    return (reads(target->runtime, target->format) || fail_unread(target, err)) &&
           (bm_scheme_is_packed(entry->scheme) ? takes_packed : takes_floats)(target, entry, err) &&
           bm_target_cuts(target, entry, err);
}

bool bm_target_cuts(const bm_target *target, const bm_entry *entry, bm_error *err) {
    bool inputs = entry->module->splits_inputs;
    return can_cut(target->format, entry, target->ranks) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s cannot cut its %lld %s over %d ranks: as %s, each share must be a multiple of %lld",
                   target->runtime->release, (long long)(inputs ? entry->cols : entry->rows),
                   inputs ? "inputs" : "outputs", target->ranks, bm_scheme_show(entry->scheme).text,
                   (long long)cut_unit(target->format, entry));
}

bool bm_target_reads_format(const bm_target *target) {
    return reads(target->runtime, target->format);
}

bool bm_target_lacks_model(const bm_target *target) {
    const bm_limit *limit = bm_target_limit(target, NULL, (bm_scheme){0});
    return limit && !limit->formats;
}

bool bm_target_joins_experts(const bm_target *target, const bm_module *expert) {
    const bm_runtime *runtime = target->runtime;
    return (runtime->joins_experts && target->format == runtime->format) ||
           (runtime->needs_one_scheme && runtime->needs_one_scheme(target, expert));
}

bool bm_target_loads_model(const bm_target *target, bm_error *err) {
    const bm_limit *limit = bm_target_limit(target, NULL, (bm_scheme){0});
    if (!reads(target->runtime, target->format))
        return fail_unread(target, err);
    return !limit || bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not run %s models in %s: %s",
                             target->runtime->release, target->family->name, target->format->name, limit->why);
}

bool bm_heads_divide(const bm_json *config, int ranks) {
    const bm_json *text_config = bm_text_config(config);
    int64_t heads = bm_json_get_integer(text_config, "num_attention_heads", ranks);
    int64_t shared = bm_json_get_integer(text_config, "num_key_value_heads", heads);
    return heads % ranks == 0 && (shared % ranks == 0 || (shared > 0 && ranks % shared == 0));
}
