/* What SGLang loads. Read in its source, and never run. */
#include "format/list.h"
#include "runtime/rules.h"

static const bm_ability ABILITIES[] = {
    {"autoround gptq", BM_MARLIN("int[48]"), BM_IN_LAYERS},
    {"autoround awq", BM_MARLIN("uint4") BM_MARLIN("int4"), BM_IN_LAYERS},
    {"compressed-tensors", BM_MARLIN("int[48]") BM_MARLIN("uint4") "nvfp4* mxfp4 fp8 fp8:dynamic fp8-channel",
     BM_IN_LAYERS},
    {"compressed-tensors", "fp8-block", BM_IN_LINEAR | BM_IN_EXPERT},
    {"compressed-tensors", BM_MARLIN("uint8") "int8-channel:dynamic mxfp8:dynamic fp8:a16 fp8-channel:*", BM_IN_DENSE},
    {"modelopt", "nvfp4 nvfp4-a4 fp8 mxfp8* fp8-block*", BM_IN_LAYERS},
    {"mxfp4", "mxfp4", BM_IN_EXPERT},
    {0},
};

const bm_runtime BM_RUNTIME_SGLANG = {
    "sglang",          "SGLang 1.0 (unverified)", ABILITIES, &BM_FORMAT_COMPRESSED_TENSORS, .fuses_units = true,
    .unverified = true};
