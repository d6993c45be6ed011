/* The layouts of quantized modules. Writers and the recogniser take them from here, so they cannot drift apart. */
#pragma once

#include "format/packing/encoding.h"

/* `floats` is the type of scales that are plain floats. A scheme with static activations gets an input scale. */
bm_encoding bm_layout_mlx(bm_scheme scheme, bm_dtype floats);
bm_encoding bm_layout_compressed_tensors(bm_scheme scheme, bm_dtype floats);
bm_encoding bm_layout_modelopt(bm_scheme scheme);
bm_encoding bm_layout_gptq(bm_scheme scheme, bool less_one, bool group_index);
bm_encoding bm_layout_awq(bm_scheme scheme);
bm_encoding bm_layout_int4_map(bm_scheme scheme);

/* FP8 and MXFP4 as models' makers release them: ".weight" beside one tensor of scales. */
bm_encoding bm_layout_release(bm_scheme scheme, const char *scale_suffix, bm_dtype scale_type);

/* gpt_oss's MXFP4, in which each group's bytes are a dimension. */
bm_encoding bm_layout_blocks(const char *blocks_suffix, const char *scales_suffix);

/* compressed-tensors stores integers one a byte when activations are quantized too. */
static inline bool bm_is_byte_integer(bm_scheme scheme) {
    return bm_scheme_is_symmetric(scheme) && scheme.bits == 8 && scheme.activations != BM_ACTIVATIONS_FLOAT;
}
