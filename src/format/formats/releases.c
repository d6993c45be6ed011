/* The FP8 and MXFP4 configs with which models' makers release them. bitmill reads these and writes their schemes in
 * compressed-tensors, which the same runtimes load, or for gpt-oss as mxfp4.c does. */
#include "format/manifest/writing.h"

#include <strings.h>

static bool read_exclusions(bm_declaration *declaration, bm_error *err) {
    static const char *const KEYS[] = {"modules_to_not_convert", "ignored_layers"};
    for (size_t i = 0; i < BM_COUNT(KEYS); i++)
        if (!bm_read_list(declaration->facts.manifest, KEYS[i], BM_MATCH_SEGMENTS | BM_MATCH_GLOB, bm_unquantized(),
                          &declaration->exclusions, err))
            return false;
    return true;
}

/* An entry also covers the modules within the one that it names. */
static bm_clause *find_exclusion(bm_declaration *declaration, const bm_module *module) {
    bm_clause *clause = bm_clauses_find_any(&declaration->exclusions, module);
    char parent[1024];
    size_t length = (size_t)bm_min(bm_after_last(module->name, '.') - module->name, sizeof parent);
    if (clause || !length)
        return clause;
    memcpy(parent, module->name, length - 1);
    parent[length - 1] = 0;
    return bm_clauses_find(&declaration->exclusions, parent);
}

static bool detect_fp8(const bm_json *manifest) {
    return bm_method_is(manifest, "fp8") || bm_method_is(manifest, "fbgemm-fp8") || bm_method_is(manifest, "mxfp8");
}

static bool read_block(const bm_json *block, bm_scheme *scheme, bm_error *err) {
    int64_t rows = bm_json_integer(bm_json_at(block, 0), 0), cols = bm_json_integer(bm_json_at(block, 1), 0);
    if (bm_json_count(block) != 2 || bm_min(rows, cols) < 1 || bm_max(rows, cols) > BM_LARGEST_GROUP)
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"weight_block_size\" must be two sizes, such as [128, 128]");
    scheme->block_rows = (int32_t)rows;
    scheme->group = (int32_t)cols;
    return true;
}

/* Makers write "e4m3", "float8_e4m3fn", "torch.float8_e4m3fn", "F8_E4M3" and so on. "e4m3fnuz" is another type. */
static bool is_e4m3(const char *type) {
    const char *last = bm_after_last(type, '_');
    return !strcasecmp(last, "e4m3") || !strcasecmp(last, "e4m3fn");
}

static bool read_fp8(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest, *block = bm_json_get(manifest, "weight_block_size");
    const char *type = bm_json_get_string(manifest, "fmt");
    bm_scheme *base = &declaration->facts.base;
    if (type && !is_e4m3(type))
        return bm_refuse_feature(err, "FP8 of fmt \"%.100s\"; only e4m3 is read", type);
    *base = bm_scheme_named(bm_method_is(manifest, "fp8")     ? "fp8"
                            : bm_method_is(manifest, "mxfp8") ? "mxfp8"
                                                              : "fp8-channel");
    bool is_static = bm_equal(bm_json_get_string(manifest, "activation_scheme"), "static");
    base->activations = is_static ? BM_ACTIVATIONS_STATIC : BM_ACTIVATIONS_DYNAMIC;
    return (!block || base->kind != BM_FP8 || read_block(block, base, err)) && read_exclusions(declaration, err);
}

/* These configs list few of their exceptions, or none: the model's code knows the rest. */
static bm_ruling resolve_fp8(bm_declaration *declaration, const bm_module *module) {
    bm_clause *clause = find_exclusion(declaration, module);
    if (clause)
        return bm_ruling_by(clause);
    if (module->block && bm_equal(bm_json_get_string(declaration->facts.manifest, "expert_dtype"), "fp4"))
        return bm_ruling_of(bm_scheme_named("mxfp4"));
    bool spared = module->role == BM_ROLE_HEAD || module->role == BM_ROLE_ROUTER || module->role == BM_ROLE_GATE ||
                  module->role == BM_ROLE_VISION || module->role == BM_ROLE_AUDIO;
    return bm_ruling_of(bm_is_linear(module) && !spared ? declaration->facts.base : bm_unquantized());
}

const bm_dialect BM_DIALECT_FP8 = {
    .kind = "fp8",
    .format = &BM_FORMAT_COMPRESSED_TENSORS,
    .traits = BM_RELEASE | BM_FLOATS_NEED_NO_WORD | BM_OVER_RELEASE | BM_FILE_BEFORE_CONFIG,
    .also_reads = "fp8 mxfp4",
    .tensors_decide = true,
    .detect = detect_fp8,
    .read = read_fp8,
    .resolve = resolve_fp8,
};

static bool detect_mxfp4(const bm_json *manifest) {
    return bm_method_is(manifest, "mxfp4");
}

static bool read_mxfp4(bm_declaration *declaration, bm_error *err) {
    declaration->facts.base = bm_scheme_named("mxfp4");
    return read_exclusions(declaration, err);
}

/* Its loaders replace routed experts and nothing else. */
static bm_ruling resolve_mxfp4(bm_declaration *declaration, const bm_module *module) {
    bm_clause *clause = find_exclusion(declaration, module);
    return clause ? bm_ruling_by(clause) : bm_ruling_of(module->block ? declaration->facts.base : bm_unquantized());
}

const bm_dialect BM_DIALECT_MXFP4 = {
    .kind = "mxfp4",
    .format = &BM_FORMAT_COMPRESSED_TENSORS,
    .detect = detect_mxfp4,
    .read = read_mxfp4,
    .resolve = resolve_mxfp4,
};
