/* What SGLang loads on an H100. tests/peers/test_sglang_table.py holds each rule against its loaders, but for those
 * that only a kernel enforces, which were read in its source. It pads fewer shapes than vLLM, and has fewer fallbacks.
 */
#include "base/schema.h"
#include "format/formats/gptq.h"
#include "format/list.h"
#include "format/manifest/writing.h"
#include "runtime/rules.h"

static const bm_ability ABILITIES[] = {
    {"autoround gptq compressed-tensors", BM_MARLIN("int[48]"), BM_IN_LAYERS},
    {"autoround awq", "*int4-g32 *int4-g64 *int4-g128", BM_IN_LAYERS},
    {"autoround awq", "*int4-channel", BM_IN_DENSE},
    {"compressed-tensors", "fp8 fp8-channel", BM_IN_LAYERS},
    {"compressed-tensors", "fp8-block nvfp4*", BM_IN_LINEAR | BM_IN_EXPERT},
    /* It expects experts' zero points transposed, and their MXFP4 codes under another name. */
    {"compressed-tensors", BM_MARLIN("uint4") "int8-channel:dynamic int8-tensor:dynamic fp8:* fp8-channel:*",
     BM_IN_DENSE},
    {"compressed-tensors", "mxfp4*", BM_IN_LINEAR},
    {"modelopt", "nvfp4 nvfp4-a4 fp8", BM_IN_LAYERS}, /* it looks for FP8 blocks' scales under another name */
    {"mxfp4", "mxfp4", BM_IN_EXPERT},
    {0},
};

/* Marlin works on tiles of 64 by 128, either way round. */
enum { SHORT_SIDE = 64, LONG_SIDE = 128, VOCABULARY_STEP = 64 };

#define refuse(target, err, format, ...) \
    bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s " format, (target)->runtime->release, __VA_ARGS__)

/* ---- One matrix ---- */

typedef struct shape {
    int64_t rows, cols;
} shape;

/* One rank's share. Keys and values with fewer heads than ranks are repeated. */
static shape share_of(const bm_target *target, const bm_entry *entry) {
    const bm_module *module = entry->module;
    int64_t ranks = module->is_replicated || bm_role_is_tower(module->role) ? 1 : target->ranks;
    if (module->splits_inputs)
        return (shape){entry->rows, entry->cols / ranks};
    if (bm_has_word("k_proj v_proj", bm_after_last(module->name, '.')))
        ranks = bm_min(ranks, bm_json_get_integer(bm_text_config(target->config), "num_key_value_heads", ranks));
    return (shape){entry->rows / bm_max(ranks, 1), entry->cols};
}

static bool is_packed_integer(bm_scheme scheme) {
    return bm_scheme_is_packed(scheme) && bm_scheme_is_integer(scheme) && !scheme.activations;
}

/* Only `autoround` and `awq` have a fallback for experts that Marlin does not take, and it needs groups. */
static bool takes_experts(const bm_target *target, const bm_entry *entry, bm_error *err) {
    bm_scheme scheme = entry->scheme;
    shape share = share_of(target, entry);
    bool down = entry->module->projection == BM_DOWN;
    int64_t hidden = down ? share.rows : share.cols, width = down ? share.cols : share.rows;
    int64_t step = bm_max(SHORT_SIDE, scheme.group);
    bool needs_marlin =
        bm_has_word("autoround awq", target->format->name)
            ? !scheme.group
            : is_packed_integer(scheme) || (scheme.kind == BM_NVFP4 && target->format == &BM_FORMAT_COMPRESSED_TENSORS);
    return !needs_marlin || (hidden % LONG_SIDE == 0 && width % step == 0) ||
           refuse(target, err,
                  "does not load experts of %lld by %lld a rank as %s in %s: the hidden size must be a multiple of %d, "
                  "and the width of %lld",
                  (long long)hidden, (long long)width, bm_scheme_show(scheme).text, target->format->name, LONG_SIDE,
                  (long long)step);
}

/* `awq` has a slower kernel for the linear layers that Marlin does not take. */
static bool goes_to_marlin(const bm_target *target, const bm_entry *entry) {
    return !entry->module->block && is_packed_integer(entry->scheme) && target->format != &BM_FORMAT_AWQ;
}

static bool takes_matrix(const bm_target *target, const bm_entry *entry, bm_error *err) {
    const bm_format *format = target->format;
    if (entry->module->block)
        return takes_experts(target, entry, err);
    if (!goes_to_marlin(target, entry))
        return true;
    if (entry->module->role == BM_ROLE_HEAD && format != &BM_FORMAT_COMPRESSED_TENSORS && entry->rows % VOCABULARY_STEP)
        return refuse(target, err, "does not load a packed head in %s unless the vocabulary is a multiple of %d",
                      format->name, VOCABULARY_STEP);
    int64_t inputs = share_of(target, entry).cols;
    int step = format == &BM_FORMAT_GPTQ ? LONG_SIDE : SHORT_SIDE;
    return inputs % step == 0 ||
           refuse(target, err, "does not load it as %s in %s: a rank's %lld inputs are no multiple of %d",
                  bm_scheme_show(entry->scheme).text, format->name, (long long)inputs, step);
}

/* ---- A whole output ---- */

static const bm_entry *end_of(const bm_contents *contents) {
    return contents->entries + contents->entry_count;
}

static const char *product_of(const bm_entry *entry) {
    return entry->module->fused ? entry->module->fused : entry->name;
}

/* A product's outputs are those of all its fused members. Only compressed-tensors pads them. */
static bool fills_tiles(const bm_target *target, const bm_contents *contents, bm_error *err) {
    bm_map outputs = {0};
    bool ok = true;
    for (const bm_entry *entry = contents->entries; ok && entry < end_of(contents); entry++)
        if (goes_to_marlin(target, entry))
            ok = bm_map_put(&outputs, product_of(entry),
                            bm_max(bm_map_get(&outputs, product_of(entry)), 0) + share_of(target, entry).rows, err);
    for (const bm_entry *entry = contents->entries; ok && entry < end_of(contents); entry++) {
        if (!goes_to_marlin(target, entry))
            continue;
        int64_t rows = bm_map_get(&outputs, product_of(entry)), cols = share_of(target, entry).cols;
        bool pads = target->format == &BM_FORMAT_COMPRESSED_TENSORS;
        int64_t padded = pads ? (rows + SHORT_SIDE - 1) / SHORT_SIDE * SHORT_SIDE : rows;
        ok = padded % (cols % LONG_SIDE ? LONG_SIDE : SHORT_SIDE) == 0 ||
             refuse(target, err,
                    "has no kernel for %s as %s in %s: a rank's %lld outputs by %lld inputs do not fill tiles of %d by "
                    "%d; this would load: --format awq --scheme uint4-g32",
                    product_of(entry), bm_scheme_show(entry->scheme).text, target->format->name, (long long)rows,
                    (long long)cols, SHORT_SIDE, LONG_SIDE);
    }
    bm_map_free(&outputs);
    return ok;
}

static bool is_routed(const bm_entry *entry) {
    return entry->module->role == BM_ROLE_EXPERT;
}

/* Whether the two would share one buffer in different schemes. */
static bool clashes(const bm_target *target, const bm_json *blind_in, const bm_entry *routed, const bm_entry *shared) {
    if (routed->rows != shared->rows || routed->cols != shared->cols || bm_loads_alike(routed->scheme, shared->scheme))
        return false;
    if (bm_json_lists(blind_in, target->format->name))
        return true;
    /* In compressed-tensors it looks only at what is ignored. */
    return target->format == &BM_FORMAT_COMPRESSED_TENSORS && bm_scheme_is_packed(routed->scheme) &&
           bm_scheme_is_packed(shared->scheme);
}

static bm_name layer_key(const bm_entry *entry) {
    return bm_name_of("%d %d", entry->module->layer, entry->module->projection);
}

/* In some families a shared expert of the routed ones' shape is loaded as one more of them. */
static bool shared_experts_agree(const bm_target *target, const bm_contents *contents, bm_error *err) {
    const bm_json *blind_in =
        bm_targets_setting(&target->family->targets, target->runtime->name, "joins_shared_experts");
    if (!bm_json_count(blind_in))
        return true;
    bm_map shared = {0};
    bm_arena keys = {0};
    bool ok = true;
    for (const bm_entry *entry = contents->entries; ok && entry < end_of(contents); entry++) {
        if (entry->module->role != BM_ROLE_SHARED_EXPERT)
            continue;
        const char *key = bm_arena_copy(&keys, layer_key(entry).text, err);
        ok = key && bm_map_put(&shared, key, entry - contents->entries, err);
    }
    for (const bm_entry *entry = contents->entries; ok && entry < end_of(contents); entry++) {
        int64_t index = is_routed(entry) ? bm_map_get(&shared, layer_key(entry).text) : -1;
        const bm_entry *other = index < 0 ? entry : &contents->entries[index];
        ok = !clashes(target, blind_in, entry, other) ||
             refuse(target, err,
                    "loads %s, which is %s, among the routed experts, which are %s; give them the same with --set, or "
                    "start it with --disable-shared-experts-fusion",
                    other->name, bm_scheme_show(other->scheme).text, bm_scheme_show(entry->scheme).text);
    }
    bm_map_free(&shared);
    bm_arena_free(&keys);
    return ok;
}

static bool needs_one_scheme(const bm_target *target, const bm_module *expert) {
    (void)expert;
    return target->format == &BM_FORMAT_GPTQ;
}

/* For experts it reads neither overrides nor exclusions. */
static bool takes_gptq(const bm_target *target, const bm_contents *contents, bm_error *err) {
    bm_scheme general = bm_gptq_general(contents);
    for (const bm_entry *entry = contents->entries; entry < end_of(contents); entry++)
        if (is_routed(entry) && !bm_loads_alike(entry->scheme, general))
            return refuse(target, err,
                          "gives gptq's general setting, %s, to every expert, and %s is %s; this would load: --format "
                          "autoround",
                          bm_scheme_show(general).text, entry->name, bm_scheme_show(entry->scheme).text);
    return true;
}

/* Two of its loaders go by what the config says of the whole model, and not by their own group. */
static bool takes_compressed_tensors(const bm_target *target, const bm_contents *contents, bm_error *err) {
    const bm_entry *integer_expert = NULL, *no_integer = NULL;
    bool uniform = bm_is_uniform(contents, bm_main_scheme(contents));
    for (const bm_entry *entry = contents->entries; entry < end_of(contents); entry++) {
        bm_scheme scheme = entry->scheme;
        if (!bm_scheme_is_packed(scheme))
            continue;
        if (!uniform && scheme.kind == BM_FP8 && scheme.group && entry->module->fused && !entry->module->block)
            return refuse(target, err, "loads %s as %s only where the model has no other scheme; make it bf16",
                          entry->module->fused, bm_scheme_show(scheme).text);
        integer_expert = !integer_expert && is_routed(entry) && is_packed_integer(scheme) ? entry : integer_expert;
        no_integer = !no_integer && !is_packed_integer(scheme) ? entry : no_integer;
    }
    return !integer_expert || !no_integer ||
           refuse(
               target, err, "loads experts as %s only beside other packed integers, and %s is %s; make it int8 or bf16",
               bm_scheme_show(integer_expert->scheme).text, no_integer->name, bm_scheme_show(no_integer->scheme).text);
}

/* Without NVFP4 it knows only plain FP8, and takes any mix for another layout. */
static bool takes_modelopt(const bm_target *target, const bm_contents *contents, bm_error *err) {
    for (const bm_entry *entry = contents->entries; entry < end_of(contents); entry++)
        if (bm_scheme_is_packed(entry->scheme) && entry->scheme.kind == BM_NVFP4)
            return true;
    bm_scheme main = bm_main_scheme(contents);
    bool by_layer = bm_recipe_manifest(contents, &BM_DIALECT_MODELOPT) && !contents->recipe->general;
    bool plain_fp8 = main.kind && !by_layer;
    return plain_fp8 || (!main.kind && !contents->fp8_kv_cache) ||
           refuse(target, err, "loads modelopt only with some NVFP4, or all in fp8; this would load: --format %s",
                  BM_FORMAT_COMPRESSED_TENSORS.name);
}

static bool takes_output(const bm_target *target, const bm_contents *contents, bm_error *err) {
    const bm_format *format = target->format;
    if (format == &BM_FORMAT_MODELOPT && !takes_modelopt(target, contents, err))
        return false;
    return !bm_main_scheme(contents).kind ||
           ((format != &BM_FORMAT_GPTQ || takes_gptq(target, contents, err)) &&
            (format != &BM_FORMAT_COMPRESSED_TENSORS || takes_compressed_tensors(target, contents, err)) &&
            fills_tiles(target, contents, err) && shared_experts_agree(target, contents, err));
}

const bm_runtime BM_RUNTIME_SGLANG = {
    .name = "sglang",
    .release = "SGLang 1.0",
    .abilities = ABILITIES,
    .format = &BM_FORMAT_COMPRESSED_TENSORS,
    .fused_names = "autoround modelopt",
    .fuses_units = true,
    .unverified = true,
    .takes_matrix = takes_matrix,
    .takes_output = takes_output,
    .needs_one_scheme = needs_one_scheme,
};
