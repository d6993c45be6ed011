/* What vLLM loads. */
#include "format/list.h"
#include "runtime/rules.h"

static const bm_ability ABILITIES[] = {
    {"autoround gptq", BM_MARLIN("int[48]"), BM_IN_LAYERS},
    {"autoround awq", BM_MARLIN("uint4") BM_MARLIN("int4"), BM_IN_LAYERS},
    {"compressed-tensors", BM_MARLIN("int[48]") BM_MARLIN("uint4"), BM_IN_LAYERS | BM_IN_EMBEDDING},
    {"compressed-tensors", "int8-channel:dynamic int8-tensor:dynamic nvfp4* mxfp4* mxfp8*", BM_IN_LAYERS},
    {"compressed-tensors", "fp8 fp8:dynamic fp8-channel", BM_IN_LAYERS},
    {"compressed-tensors", "fp8:a16 fp8-channel:*", BM_IN_DENSE},
    {"compressed-tensors", "fp8-block", BM_IN_LINEAR | BM_IN_EXPERT}, /* the head's loader wants a scale for each row */
    {"compressed-tensors", "fp8-block:a16", BM_IN_LINEAR},
    {"modelopt", "nvfp4 nvfp4-a4 fp8 mxfp8*", BM_IN_LAYERS},
    {"modelopt", "fp8-block*", BM_IN_LINEAR}, /* for experts, it wants the scales under another name */
    {"modelopt", "fp8-channel*", BM_IN_DENSE},
    {"mxfp4", "mxfp4", BM_IN_EXPERT},
    {0},
};

const bm_runtime BM_RUNTIME_VLLM = {"vllm", "vLLM 0.35", ABILITIES, &BM_FORMAT_COMPRESSED_TENSORS, .fuses_units = true};
