/* No quantization: every tensor is its own values. */
#include "format/manifest/writing.h"

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    if (request->scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    return bm_cannot_store("dense", request,
                           "it holds bf16, f16 and f32; add :decoded to a scheme to store its rounded values", err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    (void)base;
    return bm_scheme_is_packed(scheme) ? bm_unquantized() : scheme;
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    (void)contents;
    return bm_json_check(bm_config_document(documents, 2), err);
}

const bm_format BM_FORMAT_DENSE = {
    .name = "dense",
    .container = &BM_CONTAINER_SAFETENSORS,
    .default_scheme = "bf16",
    .experts = BM_EXPERTS_SEPARATE,
    .metadata = "pt",
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
