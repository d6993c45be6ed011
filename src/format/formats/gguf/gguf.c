#include "format/formats/gguf/gguf.h"

#include "format/formats/gguf/formulas.h"
#include "format/manifest/writing.h"
#include "format/packing/blocks.h"
#include "store/gguf.h"

/* The version of the blocks' layouts. */
enum { QUANTIZATION_VERSION = 2 };

enum { SMALLEST_BLOCK = 32 };

/* Narrowest first. */
static const char *const CANDIDATES[] = {"q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "q4_1",
                                         "q5_0", "q5_k", "q5_1",   "q6_k",   "q8_0", NULL};

/* Every architecture loads a tensor scale, but in b9222 only these multiply by it, only in their layers, and
 * partly after adding the bias. */
static const char SCALED_ARCHITECTURES[] = "llama qwen3 qwen3moe";

static bool takes_tensor_scale(const bm_request *request) {
    if (request->kept && request->kept->parts[0].block)
        return request->kept->grid.tensor_scale; /* it stays as llama.cpp had it */
    const char *architecture =
        request->metadata ? bm_json_get_string(request->metadata->values, "general.architecture") : NULL;
    return request->scheme.kind == BM_NVFP4 && (!request->kept || request->kept->grid.tensor_scale) &&
           bm_role_is_body(request->module->role) && !request->has_bias && architecture &&
           bm_has_word(SCALED_ARCHITECTURES, architecture);
}

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = request->scheme;
    if (scheme.decoded || scheme.f32_scales || scheme.activations || !bm_layout_gguf(scheme, encoding))
        return bm_cannot_store(
            "gguf", request,
            "it holds q2_k to q6_k, q4_0, q4_1, q5_0, q5_1, q8_0, iq4_nl, iq4_xs, mxfp4 and nvfp4, without suffixes",
            err);
    if (takes_tensor_scale(request))
        bm_layout_gguf_tensor_scale(request->rows, encoding);
    else if (request->kept && request->kept->grid.tensor_scale)
        return bm_cannot_store("gguf", request, "llama.cpp would pass over the source's tensor scale there", err);
    return bm_require_whole_blocks(request, err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    static const char *const BY_BITS[] = {"q2_k", "q2_k", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_0", "q8_0"};
    (void)base;
    if (!bm_scheme_is_quantized(scheme))
        return scheme;
    return scheme.in_blocks || scheme.kind == BM_MXFP4 ? bm_block_scheme(bm_block_type_of(scheme))
                                                       : bm_scheme_named(BY_BITS[bm_min(scheme.bits, 8)]);
}

/* As llama-quantize replaces the types whose blocks have 256 weights. */
static bm_scheme fit(bm_scheme scheme, int64_t cols) {
    static const int32_t INSTEAD[][2] = {{BM_Q2_K, BM_Q4_0},      {BM_Q3_K, BM_Q4_0}, {BM_Q4_K, BM_Q5_0},
                                         {BM_Q5_K, BM_Q5_1},      {BM_Q6_K, BM_Q8_0}, {BM_IQ4_XS, BM_IQ4_NL},
                                         {BM_GGUF_NVFP4, BM_Q5_0}};
    const bm_block_type *type = bm_scheme_is_packed(scheme) ? bm_block_type_of(scheme) : NULL;
    if (type && cols % SMALLEST_BLOCK)
        return (bm_scheme){0};
    for (size_t i = 0; type && cols % type->weights && i < BM_COUNT(INSTEAD); i++)
        if (INSTEAD[i][0] == type->id)
            return bm_block_scheme(bm_block_type_by_id(INSTEAD[i][1]));
    return scheme;
}

static bool admits(const bm_store *store, const bm_family *family, bm_error *err) {
    if (store->container == BM_FORMAT_GGUF.container)
        return bm_json_has(store->metadata.values, BM_GGUF_TOKENIZER "model") ||
               bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s has no tokenizer, so it is no language model; bitmill does not "
                       "rewrite an mmproj or an adapter",
                       store->path);
    if (bm_lineage_setting(bm_gguf_naming(family), "architecture"))
        return true;
    const char *type = bm_json_get_string(bm_text_config(store->config), "model_type");
    return bm_fail(
        err, BITMILL_ERROR_UNSUPPORTED,
        "%s: bitmill does not write GGUF for models of type '%.100s', since a guess at llama.cpp's names and "
        "settings would give a worse model and no error. docs/gguf-models.md lists the types that it writes, "
        "and says how a --family file describes another",
        store->path, type ? type : "");
}

static bool describe(const bm_describing *model, bm_metadata *metadata, bm_error *err) {
    bm_json *values = metadata->values = bm_json_new_object();
    bm_json_put_null(values, "general.architecture"); /* so that it comes first */
    bm_json_put_string(values, "general.type", "model");
    bm_json_put_string(values, "general.name", model->name);
    bm_json_put_integer(values, "general.quantization_version", QUANTIZATION_VERSION);
    return bm_json_check(values, err) && bm_gguf_write_settings(model, metadata, err) &&
           bm_gguf_write_scalars(model, metadata, err) && bm_gguf_write_tokenizer(model, metadata, err) &&
           bm_json_check(values, err);
}

static bool interpret(bm_store *store, const bm_names *family_files, bm_observer *observer, bm_error *err) {
    bm_place_isolate(&store->place, store->container->ending);
    if (!bm_gguf_read_settings(store, family_files, err))
        return false;
    return bm_gguf_read_tokenizer(store, observer, err) && bm_gguf_make_side_files(store, err);
}

const bm_format BM_FORMAT_GGUF = {
    .name = "gguf",
    .default_scheme = "q4_k",
    .container = &BM_CONTAINER_GGUF,
    .convention = &BM_CONVENTIONS[BM_CONVENTION_GGUF],
    .experts = BM_EXPERTS_STACKED,
    .quantizes_ends = true,
    .encode = encode,
    .adapt = adapt,
    .candidates = CANDIDATES,
    .fit = fit,
    .preset_at = bm_gguf_preset_at,
    .apply_preset = bm_gguf_apply_preset,
    .admits = admits,
    .describe = describe,
    .interpret = interpret,
    .write_chat = bm_gguf_write_chat,
};
