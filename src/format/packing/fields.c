/* Packs and unpacks fields (codes or zero points) in each of the arrangements that encoding.h draws. */
#include "format/packing/geometry.h"

#include "base/sizes.h"

#include <string.h>

enum { WORD = 4, WORD_BITS = 32 };

/* From fields [rows][width] to a bit stream for each row, [rows][row_bytes], padded with zeros. */
static void pack_along(const bm_kernels *kernels, const uint8_t *fields, int64_t rows, int64_t width, int bits,
                       uint8_t *streams, int64_t row_bytes) {
    if (width * bits == row_bytes * 8) {
        kernels->pack(fields, (size_t)(rows * width), bits, streams);
        return;
    }
    memset(streams, 0, (size_t)(rows * row_bytes));
    for (int64_t row = 0; row < rows; row++)
        kernels->pack(fields + row * width, (size_t)width, bits, streams + row * row_bytes);
}

static void unpack_along(const bm_kernels *kernels, const uint8_t *streams, int64_t row_bytes, int64_t rows,
                         int64_t width, int bits, uint8_t *fields) {
    if (width * bits == row_bytes * 8) {
        kernels->unpack(streams, (size_t)(rows * width), bits, fields);
        return;
    }
    for (int64_t row = 0; row < rows; row++)
        kernels->unpack(streams + row * row_bytes, (size_t)width, bits, fields + row * width);
}

/* Where a row's field starts in the stream that runs down its column. */
static int64_t bit_of_row(const bm_part_rows *place, int64_t row, int bits) {
    if (place->part->arrangement == BM_BY_COLUMNS_AWQ)
        return row / 8 * WORD_BITS + bm_interleaved_shift((size_t)row % 8);
    return row * bits;
}

static int64_t words_down(const bm_part_rows *place, int bits) {
    return bm_ceil_div(place->rows * bits, WORD_BITS);
}

/* A lone column, such as a band's zero points, is a stream like any other. */
static bool is_one_stream(const bm_part_rows *place) {
    return place->layout.width == 1 && place->part->arrangement != BM_BY_COLUMNS_AWQ;
}

/* From fields [rows][width] to words [words_down][width]: a bit stream down each column. */
static void pack_down(const bm_kernels *kernels, const uint8_t *restrict fields, int bits, const bm_part_rows *place,
                      uint32_t *restrict words) {
    const int64_t width = place->layout.width;
    if (is_one_stream(place)) {
        pack_along(kernels, fields, 1, place->rows, bits, (uint8_t *)words, words_down(place, bits) * WORD);
        return;
    }
    int64_t row = 0;
    for (; place->part->arrangement == BM_BY_COLUMNS_AWQ && row + 8 <= place->rows; row += 8)
        kernels->pack_eight_rows(fields + row * width, (size_t)width, words + row / 8 * width);
    memset(words + row / 8 * width, 0, (size_t)((words_down(place, bits) - row / 8) * width * WORD));
    for (; row < place->rows; row++) {
        int64_t bit = bit_of_row(place, row, bits), shift = bit % WORD_BITS;
        uint32_t *line = words + bit / WORD_BITS * width;
        for (int64_t i = 0; i < width; i++)
            line[i] |= (uint32_t)fields[row * width + i] << shift;
        for (int64_t i = 0; shift + bits > WORD_BITS && i < width; i++)
            line[width + i] |= (uint32_t)fields[row * width + i] >> (WORD_BITS - shift);
    }
}

static void unpack_down(const bm_kernels *kernels, const uint32_t *restrict words, int bits, const bm_part_rows *place,
                        uint8_t *restrict fields) {
    const int64_t width = place->layout.width;
    const uint32_t mask = (1u << bits) - 1;
    if (is_one_stream(place)) {
        kernels->unpack((const uint8_t *)words, (size_t)place->rows, bits, fields);
        return;
    }
    int64_t row = 0;
    for (; place->part->arrangement == BM_BY_COLUMNS_AWQ && row + 8 <= place->rows; row += 8)
        kernels->unpack_eight_rows(words + row / 8 * width, (size_t)width, fields + row * width);
    for (; row < place->rows; row++) {
        int64_t bit = bit_of_row(place, row, bits), shift = bit % WORD_BITS;
        const uint32_t *line = words + bit / WORD_BITS * width;
        for (int64_t i = 0; i < width; i++)
            fields[row * width + i] = (uint8_t)(line[i] >> shift & mask);
        for (int64_t i = 0; shift + bits > WORD_BITS && i < width; i++)
            fields[row * width + i] |= (uint8_t)(line[width + i] << (WORD_BITS - shift) & mask);
    }
}

static void shift_bytes(const uint8_t *restrict from, int64_t count, int addend, uint8_t mask, uint8_t *restrict to) {
    for (int64_t i = 0; i < count; i++)
        to[i] = (uint8_t)(from[i] + addend) & mask;
}

/* What a field stored as a whole byte has been lowered by. */
static int byte_offset(const bm_part *part, int bits) {
    bool is_signed = part->arrangement == BM_BY_ROWS_SIGNED || (part->arrangement == BM_WHOLE && part->dtype == BM_I8);
    return is_signed ? 1 << (bits - 1) : 0;
}

void bm_pack_fields(const bm_kernels *kernels, const uint8_t *fields, int bits, uint32_t *words,
                    const bm_part_rows *place) {
    const bm_layout layout = place->layout;
    const size_t lines = (size_t)layout.lines, pitch = (size_t)place->pitch / WORD;
    switch (place->part->arrangement) {
    case BM_BY_ROWS:
        pack_along(kernels, fields, place->rows, layout.width, bits, place->data, layout.unit_bytes);
        break;
    case BM_WORDS_BY_COLUMNS:
        pack_along(kernels, fields, place->rows, layout.width, bits, (uint8_t *)words, layout.lines * WORD);
        kernels->transpose_words(words, lines, place->data, pitch, (size_t)place->rows, lines);
        break;
    case BM_BY_COLUMNS:
    case BM_BY_COLUMNS_AWQ:
        pack_down(kernels, fields, bits, place, words);
        kernels->transpose_words(words, lines, place->data, pitch, (size_t)words_down(place, bits), lines);
        break;
    case BM_WORDS_DOWN_ROWS:
        pack_down(kernels, fields, bits, place, words);
        memcpy(place->data, words, (size_t)(words_down(place, bits) * layout.unit_bytes));
        break;
    default:
        shift_bytes(fields, layout.units ? place->rows * layout.width : 1, -byte_offset(place->part, bits), 0xFF,
                    place->data);
    }
}

void bm_unpack_fields(const bm_kernels *kernels, const bm_part_rows *place, int bits, uint32_t *words,
                      uint8_t *fields) {
    const bm_layout layout = place->layout;
    const size_t lines = (size_t)layout.lines, pitch = (size_t)place->pitch / WORD;
    const uint8_t mask = (uint8_t)((1 << bits) - 1);
    switch (place->part->arrangement) {
    case BM_BY_ROWS:
        unpack_along(kernels, place->data, layout.unit_bytes, place->rows, layout.width, bits, fields);
        break;
    case BM_WORDS_BY_COLUMNS:
        kernels->transpose_words(place->data, pitch, words, lines, lines, (size_t)place->rows);
        unpack_along(kernels, (const uint8_t *)words, layout.lines * WORD, place->rows, layout.width, bits, fields);
        break;
    case BM_BY_COLUMNS:
    case BM_BY_COLUMNS_AWQ:
        kernels->transpose_words(place->data, pitch, words, lines, lines, (size_t)words_down(place, bits));
        unpack_down(kernels, words, bits, place, fields);
        break;
    case BM_WORDS_DOWN_ROWS:
        memcpy(words, place->data, (size_t)(words_down(place, bits) * layout.unit_bytes));
        unpack_down(kernels, words, bits, place, fields);
        break;
    case BM_WHOLE:
        memset(fields, (place->data[0] + byte_offset(place->part, bits)) & mask, (size_t)place->rows);
        break;
    default:
        shift_bytes(place->data, place->rows * layout.width, byte_offset(place->part, bits), mask, fields);
    }
}
