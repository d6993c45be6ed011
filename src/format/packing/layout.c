#include "format/packing/layout.h"

static bm_part *add(bm_encoding *encoding, const char *suffix, bm_content content, bm_dtype dtype,
                    bm_arrangement arrangement) {
    bm_part *part = &encoding->parts[encoding->part_count++];
    *part = (bm_part){.suffix = suffix, .content = content, .dtype = dtype, .arrangement = arrangement};
    return part;
}

static bm_encoding start(bm_scheme scheme, bm_plain_rule rule, bm_dtype floats) {
    bm_dtype scale_type = bm_scheme_has_byte_scales(scheme) ? bm_traits_of(scheme.kind)->scale_type : floats;
    return (bm_encoding){.grid = {.scheme = scheme,
                                  .rule = rule,
                                  .input_type = BM_F32,
                                  .scale_type = scale_type,
                                  .signed_scales = bm_scheme_is_integer(scheme)}};
}

static bm_dtype float_codes(bm_scheme scheme) {
    return bm_scheme_element(scheme) == BM_E4M3 ? BM_F8_E4M3 : BM_U8;
}

/* Scales by rows, or one for the tensor. E8M0 goes as bytes, since most loaders have no such type. */
static bm_part *add_scales(bm_encoding *encoding, const char *suffix) {
    bm_dtype type = encoding->grid.scale_type;
    return add(encoding, suffix, BM_SCALES, type == BM_F8_E8M0 ? BM_U8 : type,
               encoding->grid.scheme.block_rows ? BM_BY_ROWS : BM_WHOLE);
}

static bool is_static(bm_scheme scheme) {
    return scheme.activations == BM_ACTIVATIONS_STATIC;
}

bm_encoding bm_layout_mlx(bm_scheme scheme, bm_dtype floats) {
    bm_encoding encoding = start(scheme, BM_RULE_MLX, floats);
    add(&encoding, ".weight", BM_CODES, BM_U32, BM_BY_ROWS);
    add(&encoding, ".scales", BM_SCALES, bm_scheme_has_byte_scales(scheme) ? BM_U8 : floats, BM_BY_ROWS);
    if (bm_scheme_has_biases(scheme))
        add(&encoding, ".biases", BM_OFFSETS, floats, BM_BY_ROWS);
    return encoding;
}

bm_encoding bm_layout_compressed_tensors(bm_scheme scheme, bm_dtype floats) {
    bm_encoding encoding = start(scheme, BM_RULE_COMPRESSED_TENSORS, floats);
    bool words = bm_scheme_is_integer(scheme) && !bm_is_byte_integer(scheme);
    if (words)
        add(&encoding, ".weight_packed", BM_CODES, BM_I32, BM_BY_ROWS);
    else if (bm_is_byte_integer(scheme))
        add(&encoding, ".weight", BM_CODES, BM_I8, BM_BY_ROWS_SIGNED);
    else
        add(&encoding, bm_scheme_element(scheme) == BM_E2M1 ? ".weight_packed" : ".weight", BM_CODES,
            float_codes(scheme), BM_BY_ROWS);
    add_scales(&encoding, ".weight_scale");
    if (words)
        add(&encoding, ".weight_shape", BM_SHAPE, BM_I64, BM_WHOLE);
    if (bm_scheme_has_zero_points(scheme))
        add(&encoding, ".weight_zero_point", BM_OFFSETS, BM_I32, BM_WORDS_DOWN_ROWS);
    if (scheme.kind == BM_NVFP4) {
        encoding.grid.tensor_scale = BM_TENSOR_SCALE_DIVIDES;
        add(&encoding, ".weight_global_scale", BM_TENSOR_SCALE, BM_F32, BM_WHOLE);
    }
    if (is_static(scheme) && encoding.grid.tensor_scale)
        add(&encoding, ".input_global_scale", BM_INPUT_SCALE, BM_F32, BM_WHOLE);
    else if (is_static(scheme))
        add(&encoding, ".input_scale", BM_INPUT_SCALE, floats, BM_WHOLE);
    return encoding;
}

bm_encoding bm_layout_modelopt(bm_scheme scheme) {
    bm_encoding encoding = start(scheme, BM_RULE_MODELOPT, BM_F32);
    add(&encoding, ".weight", BM_CODES, float_codes(scheme), BM_BY_ROWS);
    bm_part *scales = add_scales(&encoding, ".weight_scale");
    if (scheme.kind == BM_FP8)
        scales->dimensions = scheme.group ? BM_BLOCK_GRID : BM_SQUEEZED;
    if (scheme.kind == BM_NVFP4) {
        encoding.grid.tensor_scale = BM_TENSOR_SCALE_MULTIPLIES;
        add(&encoding, ".weight_scale_2", BM_TENSOR_SCALE, BM_F32, BM_WHOLE)->dimensions = BM_SQUEEZED;
    }
    if (is_static(scheme))
        add(&encoding, ".input_scale", BM_INPUT_SCALE, BM_F32, BM_WHOLE)->dimensions = BM_SQUEEZED;
    return encoding;
}

bm_encoding bm_layout_gptq(bm_scheme scheme, bool less_one, bool group_index) {
    bm_encoding encoding = start(scheme, BM_RULE_AUTOROUND, BM_F16);
    encoding.grid.least_zero_point = less_one;
    add(&encoding, ".qweight", BM_CODES, BM_I32, BM_WORDS_BY_COLUMNS);
    add(&encoding, ".qzeros", BM_OFFSETS, BM_I32, BM_BY_COLUMNS)->less_one = less_one;
    add(&encoding, ".scales", BM_SCALES, BM_F16, BM_BY_COLUMNS);
    if (group_index)
        add(&encoding, ".g_idx", BM_GROUP_INDEX, BM_I32, BM_WHOLE);
    return encoding;
}

bm_encoding bm_layout_awq(bm_scheme scheme) {
    bm_encoding encoding = start(scheme, BM_RULE_AUTOROUND, BM_F16);
    add(&encoding, ".qweight", BM_CODES, BM_I32, BM_BY_COLUMNS_AWQ);
    add(&encoding, ".qzeros", BM_OFFSETS, BM_I32, BM_BY_COLUMNS_AWQ);
    add(&encoding, ".scales", BM_SCALES, BM_F16, BM_BY_COLUMNS);
    return encoding;
}

bm_encoding bm_layout_int4_map(bm_scheme scheme) {
    bm_encoding encoding = start(scheme, BM_RULE_AUTOROUND, BM_F16);
    add(&encoding, ".weight", BM_CODES, BM_U8, BM_BY_ROWS);
    add(&encoding, ".scale", BM_SCALES, BM_F16, BM_BY_ROWS);
    add(&encoding, ".zero_point", BM_OFFSETS, BM_U8, BM_BY_ROWS_BYTES);
    return encoding;
}

bm_encoding bm_layout_release(bm_scheme scheme, const char *scale_suffix, bm_dtype scale_type) {
    bm_plain_rule rule = scheme.kind == BM_MXFP4 ? BM_RULE_COMPRESSED_TENSORS : BM_RULE_MODELOPT;
    bm_encoding encoding = start(scheme, rule, scale_type);
    add(&encoding, ".weight", BM_CODES, bm_scheme_element(scheme) == BM_E4M3 ? BM_F8_E4M3 : BM_I8, BM_BY_ROWS);
    add_scales(&encoding, scale_suffix)->dtype = scale_type;
    if (is_static(scheme))
        add(&encoding, ".input_scale", BM_INPUT_SCALE, BM_F32, BM_WHOLE);
    return encoding;
}

bm_encoding bm_layout_blocks(const char *blocks_suffix, const char *scales_suffix) {
    bm_encoding encoding = start(bm_scheme_named("mxfp4"), BM_RULE_COMPRESSED_TENSORS, BM_F32);
    add(&encoding, blocks_suffix, BM_CODES, BM_U8, BM_BY_ROWS)->dimensions = BM_GROUP_BYTES;
    add_scales(&encoding, scales_suffix);
    return encoding;
}
