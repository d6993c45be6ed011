#include "tiles.h"

#include "format/packing/blocks.h"
#include "format/packing/packing.h"
#include "rounding/nearest.h"

enum { SENTINEL = 0xA5 };

/* Where the codes and the zero points go. Scales go by columns wherever the codes do. */
static const struct layout {
    bm_arrangement codes, zero_points;
    bm_dtype code_type, zero_type;
    bool less_one;
} LAYOUTS[] = {
    {BM_BY_ROWS, BM_WORDS_DOWN_ROWS, BM_I32, BM_I32, false},
    {BM_BY_ROWS, BM_BY_ROWS_BYTES, BM_U8, BM_U8, false},
    {BM_BY_ROWS_SIGNED, BM_BY_ROWS_SIGNED, BM_I8, BM_I8, false},
    {BM_WORDS_BY_COLUMNS, BM_BY_COLUMNS, BM_I32, BM_I32, false},
    {BM_WORDS_BY_COLUMNS, BM_BY_COLUMNS, BM_I32, BM_I32, true},
    {BM_BY_COLUMNS_AWQ, BM_BY_COLUMNS_AWQ, BM_I32, BM_I32, false},
};
enum { GPTQ_V1 = 4, AWQ = 5 };

static bm_encoding encoding_of(bm_grid grid, struct layout layout) {
    bool by_columns = layout.codes == BM_WORDS_BY_COLUMNS || layout.codes == BM_BY_COLUMNS_AWQ;
    bm_arrangement scales = grid.scheme.block_rows == 0 ? BM_WHOLE : by_columns ? BM_BY_COLUMNS : BM_BY_ROWS;
    bm_dtype scale_type = grid.scale_type == BM_F8_E8M0 ? BM_U8 : grid.scale_type;
    bm_encoding encoding = {.grid = grid, .part_count = 3};
    encoding.parts[0] = (bm_part){.content = BM_CODES, .dtype = layout.code_type, .arrangement = layout.codes};
    encoding.parts[1] = (bm_part){.content = BM_SCALES, .dtype = scale_type, .arrangement = scales};
    encoding.parts[2] = (bm_part){.content = BM_TENSOR_SCALE, .dtype = BM_F32, .arrangement = BM_WHOLE};
    if (grid.scheme.kind == BM_AFFINE)
        encoding.parts[2] = (bm_part){.content = BM_OFFSETS, .dtype = scale_type, .arrangement = scales};
    else if (bm_scheme_is_integer(grid.scheme))
        encoding.parts[2] =
            (bm_part){"", BM_OFFSETS, layout.zero_type, layout.zero_points, .less_one = layout.less_one};
    return encoding;
}

/* Release with free(packed.data[0]). */
static bm_packed new_packed(const bm_encoding *encoding, const bm_tile *matrix, int64_t first, int64_t rows) {
    bm_packed packed = {encoding, matrix->rows, matrix->cols, first, rows, {0}};
    int64_t bytes = bm_packed_bytes(&packed);
    bm_packed_place(&packed, memset(allocate(bytes, 1), SENTINEL, (size_t)bytes));
    return packed;
}

static void check_sizes(const bm_packed *whole) {
    int64_t total = 0;
    for (int part = 0; part < whole->encoding->part_count; part++) {
        int64_t shape[5], bytes = bm_dtype_bytes(whole->encoding->parts[part].dtype);
        for (int axis = bm_part_shape(whole->encoding, part, 0, whole->rows, whole->cols, shape); axis > 0; axis--)
            bytes *= shape[axis - 1];
        bm_region region = bm_packed_region(whole, part);
        assert_true(region.offset == 0 && region.runs == 1 && region.run_bytes == bytes);
        total += bytes;
    }
    assert_int_equal(total, bm_encoded_bytes(whole->encoding, 0, whole->rows, whole->cols));
}

/* Some rows, packed as two tiles by the portable kernels, are the whole matrix's bytes at their region. */
static void check_rows(const bm_tile *matrix, const bm_packed *whole, int64_t first, int64_t rows) {
    const bm_kernels scalar = kernels_of("scalar");
    const int64_t cut = bm_round_down(rows / 2, bm_row_alignment(whole->encoding));
    bm_packed packed = new_packed(whole->encoding, matrix, first, rows);
    bm_tile top = bm_tile_rows(matrix, first, cut), rest = bm_tile_rows(matrix, first + cut, rows - cut);
    bm_pack(&scalar, &rest, first + cut, &packed);
    bm_pack(&scalar, &top, first, &packed);
    for (int part = 0; part < whole->encoding->part_count; part++) {
        bm_region region = bm_packed_region(&packed, part);
        for (int64_t run = 0; run < region.runs; run++)
            assert_memory_equal(packed.data[part] + run * region.run_bytes,
                                whole->data[part] + region.offset + run * region.stride, region.run_bytes);
    }
    int64_t skip = bm_round_down(rows / 3, bm_read_alignment(whole->encoding));
    bm_tile back = new_tile(matrix->grid, rows - skip, matrix->cols),
            expected = bm_tile_rows(matrix, first + skip, back.rows);
    const bm_kernels best = kernels_of(NULL);
    assert_true(bm_unpack(&best, &packed, first + skip, &back));
    assert_same_tiles(&expected, &back);
    free(back.codes);
    free(packed.data[0]);
}

static void check_round_trip(const bm_encoding *encoding, dice *d) {
    const bm_kernels kernels = kernels_of(NULL);
    const int64_t rows = 1 + roll_below(d, 100), alignment = bm_row_alignment(encoding);
    const bm_block_type *block = encoding->parts[0].block;
    const int64_t cols = block              ? block->weights * (1 + roll_below(d, 3))
                         : roll_below(d, 2) ? 32 * (1 + roll_below(d, 8))
                                            : 1 + roll_below(d, 200);
    float peak, *values = new_values(roll(d), roll_below(d, 4) ? BELL : ONE_SIGNED, rows * cols, &peak);
    bm_tile matrix = new_tile(&encoding->grid, rows, cols);
    assert_true(bm_round_nearest(&kernels, values, BM_BF16, peak, &matrix));
    bm_packed whole = new_packed(encoding, &matrix, 0, rows);
    bm_pack(&kernels, &matrix, 0, &whole);
    check_sizes(&whole);
    int64_t first = bm_round_down(roll_below(d, (uint32_t)rows), alignment);
    check_rows(&matrix, &whole, first, bm_min(rows - first, alignment * (1 + roll_below(d, 9))));
    check_rows(&matrix, &whole, 0, rows);
    free(whole.data[0]);
    free(matrix.codes);
    free(values);
}

static void integers_survive_every_layout_and_width(void **state) {
    (void)state;
    static const int GROUPS[] = {0, 16, 32, 128};
    dice d = {1};
    for (int round = 0; round < 1000; round++) {
        size_t layout = (size_t)round % BM_COUNT(LAYOUTS);
        bm_grid grid = grid_of(BM_RULE_AUTOROUND, "int4-g32");
        grid.scheme = bm_scheme_integer((bm_kind)(BM_INT + roll_below(&d, 3)), layout == AWQ ? 4 : 2 + round % 7,
                                        GROUPS[roll_below(&d, 4)]);
        grid.scale_type = (bm_dtype)roll_below(&d, 3);
        grid.least_zero_point = LAYOUTS[layout].less_one;
        const bm_encoding encoding = encoding_of(grid, LAYOUTS[layout]);
        check_round_trip(&encoding, &d);
    }
}

static void every_grid_survives_by_rows(void **state) {
    (void)state;
    dice d = {2};
    for (size_t round = 0; round < 10 * BM_COUNT(TEST_GRIDS); round++) {
        const bm_encoding encoding = encoding_of(test_grid(round % BM_COUNT(TEST_GRIDS)), LAYOUTS[1]);
        if (encoding.grid.rule != BM_RULE_GGML)
            check_round_trip(&encoding, &d);
    }
}

static void every_gguf_type_survives_in_blocks(void **state) {
    (void)state;
    dice d = {3};
    int types = 0;
    for (int id = 0; id < 64; id++) {
        bm_encoding encoding;
        const bm_block_type *type = bm_block_type_by_id(id);
        if (!type || !bm_layout_gguf(bm_block_scheme(type), &encoding))
            continue;
        types++;
        assert_true(bm_scheme_width(encoding.grid.scheme) == 8.0 * type->bytes / type->weights);
        assert_true(bm_scheme_equal(bm_scheme_named(bm_scheme_show(encoding.grid.scheme).text), encoding.grid.scheme));
        for (int round = 0; round < 5; round++)
            check_round_trip(&encoding, &d);
    }
    assert_int_equal(types, 14);
}

/* Codes that count 0 to 7 along both rows and columns, under the midpoint as zero point. */
static void check_words(size_t layout, const char *scheme, const uint32_t *codes, const uint32_t *zero_points,
                        int count) {
    const bm_kernels kernels = kernels_of(NULL);
    const bm_encoding encoding = encoding_of(grid_of(BM_RULE_AUTOROUND, scheme), LAYOUTS[layout]);
    bm_tile tile = new_tile(&encoding.grid, 32, 32);
    for (int i = 0; i < 32 * 32; i++)
        tile.codes[i] = (uint8_t)((i / 32 + i) % 8);
    bm_packed packed = new_packed(&encoding, &tile, 0, 32);
    bm_pack(&kernels, &tile, 0, &packed);
    for (int i = 0; i < count; i++) {
        assert_memory_equal(packed.data[0] + i * 32 * sizeof *codes, codes + i, sizeof *codes);
        assert_memory_equal(packed.data[2] + i * sizeof *codes, zero_points + i, sizeof *codes);
    }
    free(packed.data[0]);
    free(tile.codes);
}

static void words_are_those_of_gptq_and_awq(void **state) {
    (void)state;
    check_words(GPTQ_V1, "int3-g32", (const uint32_t[]){0x88FAC688, 0xC688FAC6, 0xFAC688FA},
                (const uint32_t[]){0xDB6DB6DB, 0xB6DB6DB6, 0x6DB6DB6D}, 3);
    check_words(GPTQ_V1, "int4-g32", (const uint32_t[]){0x76543210}, (const uint32_t[]){0x77777777}, 1);
    check_words(AWQ, "int4-g32", (const uint32_t[]){0x75316420}, (const uint32_t[]){0x88888888}, 1);
}

static void gptq_borrows_and_group_indices_are_read(void **state) {
    (void)state;
    const bm_kernels kernels = kernels_of(NULL);
    bm_encoding encoding = encoding_of(grid_of(BM_RULE_AUTOROUND, "uint4-g4"), LAYOUTS[GPTQ_V1]);
    encoding.parts[encoding.part_count++] =
        (bm_part){.content = BM_GROUP_INDEX, .dtype = BM_I32, .arrangement = BM_WHOLE};
    bm_tile tile = new_tile(&encoding.grid, 8, 8);
    for (int i = 0; i < 16; i++)
        tile.scales[i] = i % 2 ? 10 : 1;
    bm_packed packed = new_packed(&encoding, &tile, 0, 8);
    bm_pack(&kernels, &tile, 0, &packed);
    const uint32_t zero_points[2] = {0x22222503u - 0x11111111u, 0};
    memcpy(packed.data[2], zero_points, sizeof zero_points);
    assert_true(bm_unpack(&kernels, &packed, 0, &tile));
    assert_true(tile.offsets[0] == 3 && tile.offsets[2] == 0 && tile.offsets[4] == 5 && tile.offsets[6] == 2);
    assert_null(tile.group_of);

    int32_t index[8] = {1, 0, 0, 0, 0, 1, 1, 1};
    float values[64];
    memcpy(packed.data[3], index, sizeof index);
    assert_true(bm_unpack(&kernels, &packed, 0, &tile));
    bm_tile_decode(&kernels, &tile, values);
    assert_true(values[0] == -10 && values[1] == -3 && values[4] == -3 && values[5] == -10);
    index[7] = 2;
    memcpy(packed.data[3], index, sizeof index);
    assert_false(bm_unpack(&kernels, &packed, 0, &tile));
    free(packed.data[0]);
    free(tile.codes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(integers_survive_every_layout_and_width), cmocka_unit_test(every_grid_survives_by_rows),
        cmocka_unit_test(every_gguf_type_survives_in_blocks),      cmocka_unit_test(words_are_those_of_gptq_and_awq),
        cmocka_unit_test(gptq_borrows_and_group_indices_are_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
