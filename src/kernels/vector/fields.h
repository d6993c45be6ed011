/* Bit streams. Eight codes are one 64-bit lane, and `bits` bytes of a stream. */
#pragma once

#include "kernels/vector/lanes.h"

enum { BLOCK = 16, CODES = 4 * LANES };

#define LOW_NIBBLES 0x0F0F0F0F0F0F0F0FULL

/* Ones in the low `bits` of each span of 16, 32 or 64 bits. */
INLINE uint64_t low_bits(int bits, int span) {
    return (((uint64_t)1 << bits) - 1) * (span == 64 ? 1 : span == 32 ? 0x100000001u : 0x1000100010001u);
}

/* Each span holds a field of `bits` bits in each half. These bring the upper field down to the lower, and back. */
INLINE longs join_fields(longs lanes, int bits, int span) {
    return (lanes & low_bits(bits, span)) | (lanes >> (span / 2 - bits) & low_bits(bits, span) << bits);
}

INLINE longs split_fields(longs lanes, int bits, int span) {
    return (lanes & low_bits(bits, span)) | (lanes << (span / 2 - bits) & low_bits(bits, span) << span / 2);
}

/* How many codes can go by whole vectors, each of which touches BLOCK bytes from its last block's start. */
INLINE size_t vector_codes(size_t count, int bits) {
    size_t spare = BLOCK * 8 / (size_t)bits;
    return count > spare ? (count - spare) / CODES * CODES : 0;
}

INLINE void pack_as(const uint8_t *codes, size_t count, int bits, uint8_t *stream) {
    uint8_t order[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        order[i] = (uint8_t)(i < bits ? i : i < 2 * bits ? i - bits + 8 : 0x80);
    const longs pattern = load_blocks(order, 0);
    const size_t whole = vector_codes(count, bits);
    for (size_t i = 0; i < whole; i += CODES, stream += CODES / 8 * bits) {
        longs lanes =
            join_fields(join_fields(join_fields((longs)load(codes + i), bits, 16), 2 * bits, 32), 4 * bits, 64);
        store_blocks(stream, 2 * (size_t)bits, shuffle_blocks(lanes, pattern));
    }
    BM_PORTABLE.pack(codes + whole, count - whole, bits, stream);
}

INLINE void unpack_as(const uint8_t *stream, size_t count, int bits, uint8_t *codes) {
    uint8_t order[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        order[i] = (uint8_t)(i % 8 < bits ? i / 8 * bits + i % 8 : 0x80);
    const longs pattern = load_blocks(order, 0);
    const size_t whole = vector_codes(count, bits);
    for (size_t i = 0; i < whole; i += CODES, stream += CODES / 8 * bits) {
        longs lanes = shuffle_blocks(load_blocks(stream, 2 * (size_t)bits), pattern);
        store(codes + i, (floats)split_fields(split_fields(split_fields(lanes, 4 * bits, 64), 2 * bits, 32), bits, 16));
    }
    BM_PORTABLE.unpack(stream, count - whole, bits, codes + whole);
}

static void pack_nibbles(const uint8_t *codes, size_t count, uint8_t *stream) {
    const size_t step = 2 * (size_t)CODES, whole = count / step * step;
    for (size_t i = 0; i < whole; i += step)
        store(stream + i / 2, (floats)pair_nibbles((chars)load(codes + i), (chars)load(codes + i + CODES)));
    BM_PORTABLE.pack(codes + whole, count - whole, 4, stream + whole / 2);
}

static void unpack_nibbles(const uint8_t *stream, size_t count, uint8_t *codes) {
    static const uint8_t SPREAD[BLOCK] = {0, 0x80, 1, 0x80, 2, 0x80, 3, 0x80, 4, 0x80, 5, 0x80, 6, 0x80, 7, 0x80};
    const longs pattern = load_blocks(SPREAD, 0);
    const size_t whole = vector_codes(count, 4);
    for (size_t i = 0; i < whole; i += CODES) {
        longs lanes = shuffle_blocks(load_blocks(stream + i / 2, BLOCK / 2), pattern);
        store(codes + i, (floats)((lanes | lanes << 4) & LOW_NIBBLES));
    }
    BM_PORTABLE.unpack(stream + whole / 2, count - whole, 4, codes + whole);
}

static void pack(const uint8_t *codes, size_t count, int bits, uint8_t *stream) {
    if (bits == 8)
        memcpy(stream, codes, count);
    else if (bits == 4)
        pack_nibbles(codes, count, stream);
    else
        pack_as(codes, count, bits, stream);
}

static void unpack(const uint8_t *stream, size_t count, int bits, uint8_t *codes) {
    if (bits == 8)
        memcpy(codes, stream, count);
    else if (bits == 4)
        unpack_nibbles(stream, count, codes);
    else
        unpack_as(stream, count, bits, codes);
}

/* In each span of 2 * `bits` bits, the upper half of `a` changes places with the lower half of `b`. */
INLINE void exchange(longs *a, longs *b, int bits) {
    longs changed = (*a >> bits ^ *b) & low_bits(bits, 2 * bits);
    *a ^= changed << bits;
    *b ^= changed;
}

/* Byte j of each word of vector i goes to byte i of that word of vector j. */
INLINE void transpose_bytes(longs four[4]) {
    exchange(&four[0], &four[1], 8);
    exchange(&four[2], &four[3], 8);
    exchange(&four[0], &four[2], 16);
    exchange(&four[1], &four[3], 16);
}

/* Byte j of a column's word holds these two rows. A block of a row is 16 columns, whose words are four blocks. */
static const size_t LOW_ROW[4] = {0, 4, 1, 5}, HIGH_ROW[4] = {2, 6, 3, 7};
static const uint8_t TRANSPOSED_BLOCK[BLOCK] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};

static void pack_eight_rows(const uint8_t *codes, size_t cols, uint32_t *to) {
    if (cols % CODES) {
        BM_PORTABLE.pack_eight_rows(codes, cols, to);
        return;
    }
    const longs pattern = load_blocks(TRANSPOSED_BLOCK, 0);
    for (size_t col = 0; col < cols; col += CODES) {
        longs four[4];
        for (size_t j = 0; j < 4; j++)
            four[j] = shuffle_blocks((longs)load(codes + LOW_ROW[j] * cols + col) |
                                         (longs)load(codes + HIGH_ROW[j] * cols + col) << 4,
                                     pattern);
        transpose_bytes(four);
        for (size_t i = 0; i < 4; i++)
            store_blocks((uint8_t *)(to + col) + i * BLOCK, 4 * (size_t)BLOCK, four[i]);
    }
}

static void unpack_eight_rows(const uint32_t *from, size_t cols, uint8_t *codes) {
    if (cols % CODES) {
        BM_PORTABLE.unpack_eight_rows(from, cols, codes);
        return;
    }
    const longs pattern = load_blocks(TRANSPOSED_BLOCK, 0);
    for (size_t col = 0; col < cols; col += CODES) {
        longs four[4];
        for (size_t i = 0; i < 4; i++)
            four[i] = load_blocks((const uint8_t *)(from + col) + i * BLOCK, 4 * (size_t)BLOCK);
        transpose_bytes(four);
        for (size_t j = 0; j < 4; j++) {
            longs pairs = shuffle_blocks(four[j], pattern);
            store(codes + LOW_ROW[j] * cols + col, (floats)(pairs & LOW_NIBBLES));
            store(codes + HIGH_ROW[j] * cols + col, (floats)(pairs >> 4 & LOW_NIBBLES));
        }
    }
}

INLINE void add_fields(bm_kernels *k) {
    k->pack = pack;
    k->unpack = unpack;
    k->pack_eight_rows = pack_eight_rows;
    k->unpack_eight_rows = unpack_eight_rows;
}
