/* Packs a tile into its parts and back: scales, biases, zero points, the shape and the group index here, and the bit
 * streams in fields.c. */
#include "format/packing/geometry.h"

#include "base/sizes.h"
#include "format/packing/blocks.h"

#include <string.h>

/* The type of a part's floats: its own, or for one that is stored as plain bytes, the grid's scale type. */
static bm_dtype float_type(const bm_tile *tile, const bm_part *part) {
    return (int)part->dtype < BM_KERNEL_DTYPES ? part->dtype : tile->grid->scale_type;
}

static inline void turn_as(const bm_part_rows *place, uint8_t *by_rows, int64_t size, bool to_place) {
    const int64_t rows = place->rows, groups = place->layout.width;
    for (int64_t group = 0; group < groups; group++) {
        uint8_t *line = place->data + group * place->pitch, *column = by_rows + group * size;
        for (int64_t row = 0; to_place && row < rows; row++)
            memcpy(line + row * size, column + row * groups * size, (size_t)size);
        for (int64_t row = 0; !to_place && row < rows; row++)
            memcpy(column + row * groups * size, line + row * size, (size_t)size);
    }
}

/* Between floats [rows][groups] and a BM_BY_COLUMNS place, whose lines lie far apart and so are taken one by one. */
static void turn_floats(const bm_part_rows *place, uint8_t *by_rows, bool to_place) {
    if (place->layout.unit_bytes == 2) /* the usual size, made a constant */
        turn_as(place, by_rows, 2, to_place);
    else
        turn_as(place, by_rows, place->layout.unit_bytes, to_place);
}

static void pack_floats(const bm_kernels *kernels, const bm_tile *tile, const float *values,
                        const bm_part_rows *place) {
    const bm_layout layout = place->layout;
    const bm_dtype type = float_type(tile, place->part);
    const size_t count = (size_t)(tile->rows * tile->groups);
    if (place->part->arrangement == BM_WHOLE) {
        kernels->narrow[type](values, place->data, 1);
    } else if (place->part->arrangement == BM_BY_COLUMNS) {
        kernels->narrow[type](values, tile->scratch, count);
        turn_floats(place, tile->scratch, true);
    } else if (layout.per_rows == 1) {
        kernels->narrow[type](values, place->data, count);
    } else {
        for (int64_t row = 0; row < tile->rows; row += layout.per_rows)
            kernels->narrow[type](values + row * tile->groups, place->data + row / layout.per_rows * layout.unit_bytes,
                                  (size_t)tile->groups);
    }
}

static void unpack_floats(const bm_kernels *kernels, const bm_part_rows *place, const bm_tile *tile, float *values) {
    const bm_layout layout = place->layout;
    const bm_dtype type = float_type(tile, place->part);
    const size_t count = (size_t)(tile->rows * tile->groups);
    if (place->part->arrangement == BM_WHOLE) {
        kernels->widen[type](place->data, values, 1);
        for (size_t i = 1; i < count; i++)
            values[i] = values[0];
    } else if (place->part->arrangement == BM_BY_COLUMNS) {
        turn_floats(place, tile->scratch, false);
        kernels->widen[type](tile->scratch, values, count);
    } else if (layout.per_rows == 1) {
        kernels->widen[type](place->data, values, count);
    } else {
        for (int64_t row = 0; row < tile->rows; row++)
            kernels->widen[type](place->data + (place->skipped + row) / layout.per_rows * layout.unit_bytes,
                                 values + row * tile->groups, (size_t)tile->groups);
    }
}

/* Zero points pass through the start of the scratch, one a byte, and their words follow. */
static uint32_t *words_after_zero_points(const bm_tile *tile) {
    return (uint32_t *)tile->scratch + bm_ceil_div(tile->rows * tile->groups, sizeof(uint32_t));
}

static void pack_zero_points(const bm_kernels *kernels, const bm_tile *tile, const bm_part_rows *place) {
    const int bits = tile->grid->scheme.bits, less = place->part->less_one, mask = (1 << bits) - 1;
    const int64_t count = tile->rows * tile->groups;
    const float *offsets = tile->offsets;
    uint8_t *restrict fields = tile->scratch;
    if (bm_scheme_is_symmetric(tile->grid->scheme))
        memset(fields, (1 << (bits - 1)) - less, (size_t)count);
    else
        for (int64_t i = 0; i < count; i++)
            fields[i] = (uint8_t)(((int)offsets[i] - less) & mask);
    bm_pack_fields(kernels, fields, bits, words_after_zero_points(tile), place);
}

/* Undoes GPTQ's "zero point less one" in fields [rows][groups]. Its writers subtract 0x11111111 from a whole word, so
 * a zero point of 0 is stored as all ones and has borrowed from the next row's. */
static void add_one(uint8_t *fields, int64_t rows, int64_t groups, int bits) {
    const int64_t per_word = 32 % bits == 0 ? 32 / bits : 1;
    if (!memchr(fields, (1 << bits) - 1, (size_t)(rows * groups))) { /* none has */
        for (int64_t i = 0; i < rows * groups; i++)
            fields[i]++;
        return;
    }
    for (int64_t g = 0; g < groups; g++) {
        for (int64_t first = 0; first < rows; first += per_word) {
            int carry = 0;
            for (int64_t row = first; row < bm_min(first + per_word, rows); row++) {
                int sum = fields[row * groups + g] + 1 + carry;
                fields[row * groups + g] = (uint8_t)(sum & ((1 << bits) - 1));
                carry = sum >> bits;
            }
        }
    }
}

static void unpack_zero_points(const bm_kernels *kernels, const bm_part_rows *place, bm_tile *tile) {
    const int bits = tile->grid->scheme.bits;
    const int64_t count = tile->rows * tile->groups;
    uint8_t *fields = tile->scratch;
    bm_unpack_fields(kernels, place, bits, words_after_zero_points(tile), fields);
    if (place->part->less_one)
        add_one(fields, tile->rows, tile->groups, bits);
    for (int64_t i = 0; i < count; i++)
        tile->offsets[i] = fields[i];
}

static void pack_shape(const bm_packed *packed, const bm_part_rows *place) {
    const size_t size = (size_t)bm_dtype_bytes(place->part->dtype);
    memcpy(place->data, &packed->matrix_rows, size);
    memcpy(place->data + size, &packed->cols, size);
}

static void pack_group_index(const bm_tile *tile, int32_t *index) {
    const int64_t size = bm_grid_group_size(tile->grid, tile->cols), before = tile->first_col / size;
    if (tile->group_of) {
        memmove(index, tile->group_of, (size_t)tile->cols * sizeof *index);
        return;
    }
    for (int64_t g = 0; g < tile->groups; g++)
        for (int64_t col = g * size, end = bm_min(col + size, tile->cols); col < end; col++)
            index[col] = (int32_t)(before + g);
}

static bool unpack_group_index(const int32_t *index, int64_t matrix_cols, bm_tile *tile) {
    const int64_t size = bm_grid_group_size(tile->grid, tile->cols), before = tile->first_col / size;
    const int64_t groups = bm_scheme_groups(tile->grid->scheme, matrix_cols);
    int32_t moved = 0;
    for (int64_t g = 0; g < tile->groups; g++)
        for (int64_t col = g * size, end = bm_min(col + size, tile->cols); col < end; col++)
            moved |= index[col] ^ (int32_t)(before + g);
    for (int64_t col = 0; moved && col < tile->cols; col++)
        if (index[col] < 0 || index[col] >= groups)
            return false;
    tile->group_of = moved ? index : NULL;
    return true;
}

void bm_pack(const bm_kernels *kernels, const bm_tile *tile, int64_t row, const bm_packed *packed) {
    for (int i = 0; i < packed->encoding->part_count && tile->rows > 0; i++) {
        const bm_part_rows place = bm_place_of(packed, i, row, tile);
        const bm_content content = place.part->content;
        if (place.part->block)
            bm_pack_blocks(kernels, tile, place.part->block, place.data);
        else if (content == BM_CODES)
            bm_pack_fields(kernels, tile->codes, tile->grid->scheme.bits, tile->scratch, &place);
        else if (bm_part_holds_floats(packed->encoding, place.part))
            pack_floats(kernels, tile, content == BM_SCALES ? tile->scales : tile->offsets, &place);
        else if (content == BM_OFFSETS)
            pack_zero_points(kernels, tile, &place);
        else if (content == BM_SHAPE)
            pack_shape(packed, &place);
        else if (content == BM_GROUP_INDEX)
            pack_group_index(tile, (int32_t *)place.data);
        else
            pack_floats(kernels, tile, content == BM_TENSOR_SCALE ? &tile->tensor_scale : &tile->input_scale, &place);
    }
}

uint8_t *bm_packed_codes(const bm_packed *packed, int64_t row) {
    const bm_part *part = &packed->encoding->parts[0];
    const bool as_held = part->content == BM_CODES && part->arrangement == BM_BY_ROWS &&
                         packed->encoding->grid.scheme.bits == 8 && bm_dtype_bits(part->dtype) == 8;
    return as_held ? packed->data[0] + (row - packed->first_row) * packed->cols : NULL;
}

bool bm_unpack(const bm_kernels *kernels, const bm_packed *packed, int64_t row, bm_tile *tile) {
    tile->tensor_scale = tile->input_scale = 1;
    tile->group_of = NULL;
    for (int i = 0; i < packed->encoding->part_count && tile->rows > 0; i++) {
        const bm_part_rows place = bm_place_of(packed, i, row, tile);
        const bm_content content = place.part->content;
        if (place.data == tile->codes)
            continue;
        if (place.part->block)
            bm_unpack_blocks(kernels, place.data, place.part->block, tile);
        else if (content == BM_CODES)
            bm_unpack_fields(kernels, &place, tile->grid->scheme.bits, tile->scratch, tile->codes);
        else if (bm_part_holds_floats(packed->encoding, place.part))
            unpack_floats(kernels, &place, tile, content == BM_SCALES ? tile->scales : tile->offsets);
        else if (content == BM_OFFSETS)
            unpack_zero_points(kernels, &place, tile);
        else if (content == BM_TENSOR_SCALE || content == BM_INPUT_SCALE)
            kernels->widen[float_type(tile, place.part)](
                place.data, content == BM_TENSOR_SCALE ? &tile->tensor_scale : &tile->input_scale, 1);
        else if (content == BM_GROUP_INDEX && !unpack_group_index((const int32_t *)place.data, packed->cols, tile))
            return false;
    }
    return true;
}
