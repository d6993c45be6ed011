#include "store/manifests.h"

const bm_manifest_file BM_MANIFEST_FILES[] = {
    {"optiq/metadata.json", BM_ONLY_A_RECIPE, false},    {"optiq_metadata.json", BM_ONLY_A_RECIPE, false},
    {"per_linear_quant.json", BM_BEFORE_CONFIG, false},  {"hf_quant_config.json", BM_BEFORE_CONFIG, true},
    {"quantization_config.json", BM_AFTER_CONFIG, true}, {"quantize_config.json", BM_AFTER_CONFIG, true},
    {"quant_config.json", BM_AFTER_CONFIG, true},        {0},
};
