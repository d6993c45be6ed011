/* Each type's layout is one function, which moves a block's fields in either direction. Between the tile and a block
 * stand arrays in the tile's scratch, so that scales are converted many at a time:
 *
 *   tile                              scratch                                        block
 *   scales, or super-scales     <->   d: an F16 for each block                 <->   2 bytes
 *   offsets, or super-offsets   <->   m: likewise                              <->   2 bytes
 *   scales, in units of d       <->   a: a byte for each group                 <->   4, 6 or 8 bits each
 *   offsets, in units of -m     <->   b: likewise                              <->   4 or 6 bits each
 *   codes                       <---------------------------------------------->     planes
 *
 * MXFP4 and NVFP4 have only `a`, their scales' bytes. A signed `a` is held with 2^(scale_bits-1) added.
 *
 * A plane holds some bits of every code, laid out for vector instructions. It is made of runs of `span` bytes. The low
 * bits of a run's bytes belong to `span` consecutive codes, the next bits to the next `span`, and so on. Q4_0's 32
 * codes are one run of 16 bytes, so a byte pairs distant weights, not neighbours:
 *
 *   byte          0    1    2   …   15
 *   bits 4-7    w16  w17  w18   …  w31
 *   bits 0-3     w0   w1   w2   …  w15 */
#include "format/packing/blocks.h"

#include "base/sizes.h"

/* Widths and places become constants in each type's own loop. */
#define INLINE static inline __attribute__((always_inline))

#define EACH_BYTE 0x0101010101010101ULL

bool bm_layout_gguf(bm_scheme scheme, bm_encoding *encoding) {
    const bm_block_type *type = bm_block_type_of(scheme);
    if (!type)
        return false;
    const bool byte_scales = bm_scheme_has_byte_scales(scheme);
    *encoding = (bm_encoding){.grid = {.scheme = bm_block_scheme(type),
                                       .rule = BM_RULE_GGML,
                                       .input_type = BM_F32,
                                       .scale_type = byte_scales ? bm_traits_of(scheme.kind)->scale_type : BM_F16,
                                       .signed_scales = !byte_scales,
                                       .least_code = type->id == BM_Q8_0}, /* llama.cpp's own never holds -128 */
                              .part_count = 1,
                              .parts = {{".weight", BM_CODES, BM_U8, BM_IN_BLOCKS, .block = type}}};
    encoding->grid.scheme.decoded = scheme.decoded;
    return true;
}

void bm_layout_gguf_tensor_scale(int64_t rows, bm_encoding *encoding) {
    encoding->grid.tensor_scale = BM_TENSOR_SCALE_MULTIPLIES;
    encoding->parts[encoding->part_count++] =
        (bm_part){".scale", BM_TENSOR_SCALE, BM_F32, BM_WHOLE, .matrix_rows = rows};
}

/* ---- Fields ---- */

/* One block, and what it stands for. */
typedef struct block {
    bool packing;
    uint8_t *bytes;
    uint8_t *codes, *a, *b;
    uint16_t *d, *m;
} block;

INLINE void move_bytes(block k, int at, void *loose, size_t count) {
    memcpy(k.packing ? k.bytes + at : loose, k.packing ? loose : k.bytes + at, count);
}

/* Bytes in two's complement, which the tile holds with 128 added. */
INLINE void move_signed(block k, int at, uint8_t *loose, int count) {
    const uint8_t *restrict from = k.packing ? loose : k.bytes + at;
    uint8_t *restrict to = k.packing ? k.bytes + at : loose;
    for (int i = 0; i < count; i++)
        to[i] = from[i] ^ 0x80;
}

/* Of `count` bytes, at most 8. */
INLINE uint64_t load_word(const uint8_t *from, int count) {
    uint64_t word = 0;
    memcpy(&word, from, (size_t)count);
    return word;
}

/* A plane at byte `at`, of `width` bits from bit `shift` of each of `count` fields. The plane with shift 0 must be
 * unpacked first. */
INLINE void move_plane(block k, int at, uint8_t *fields, int count, int shift, int width, int span) {
    const int layers = 8 / width, step = span < 8 ? span : 8;
    const uint64_t mask = EACH_BYTE * ((1u << width) - 1);
#pragma GCC unroll 16
    for (int byte = 0; byte < count / layers; byte += step) {
        uint8_t *first = fields + (ptrdiff_t)(byte / span * layers * span + byte % span);
        uint64_t word = k.packing ? 0 : load_word(k.bytes + at + byte, step);
#pragma GCC unroll 8
        for (int layer = 0; layer < layers; layer++) {
            uint8_t *place = first + (ptrdiff_t)layer * span;
            if (k.packing) {
                word |= (load_word(place, step) >> shift & mask) << layer * width;
            } else {
                const uint64_t bits = (word >> layer * width & mask) << shift | (shift ? load_word(place, step) : 0);
                memcpy(place, &bits, (size_t)step);
            }
        }
        if (k.packing)
            memcpy(k.bytes + at + byte, &word, (size_t)step);
    }
}

/* Bit 4 of each of 32 codes, as the bits of a little-endian word. A product gathers or spreads eight at once. */
INLINE void move_fifth_bits(block k, int at) {
    for (ptrdiff_t byte = 0; byte < 4; byte++) {
        uint64_t eight = load_word(k.codes + 8 * byte, 8);
        if (k.packing) {
            k.bytes[at + byte] = (uint8_t)((eight >> 4 & EACH_BYTE) * 0x0102040810204080ULL >> 56);
        } else {
            const uint64_t own_bits = k.bytes[at + byte] * EACH_BYTE & 0x8040201008040201ULL;
            eight |= (own_bits + 0x7F * EACH_BYTE) >> 3 & 0x10 * EACH_BYTE;
            memcpy(k.codes + 8 * byte, &eight, sizeof eight);
        }
    }
}

/* Q4_K's and Q5_K's eight a and eight b, of 6 bits each, in 12 bytes. For j from 0 to 3:
 *
 *                bits 7-6           bits 5-0
 *   byte j       a[j+4] bits 5-4    a[j]
 *   byte j+4     b[j+4] bits 5-4    b[j]
 *   byte j+8     b[j+4] bits 3-0 in the high half, a[j+4] bits 3-0 in the low */
INLINE void move_six_bit_pairs(block k, int at) {
    uint8_t *s = k.bytes + at;
    for (int j = 0; j < 4; j++) {
        if (k.packing) {
            s[j] = (uint8_t)(k.a[j] | k.a[j + 4] >> 4 << 6);
            s[j + 4] = (uint8_t)(k.b[j] | k.b[j + 4] >> 4 << 6);
            s[j + 8] = (uint8_t)((k.a[j + 4] & 15) | k.b[j + 4] << 4);
        } else {
            k.a[j] = s[j] & 63;
            k.b[j] = s[j + 4] & 63;
            k.a[j + 4] = (uint8_t)((s[j + 8] & 15) | s[j] >> 6 << 4);
            k.b[j + 4] = (uint8_t)(s[j + 8] >> 4 | s[j + 4] >> 6 << 4);
        }
    }
}

/* ---- The types. Each comment gives the block's fields in order, with their bytes. ---- */

/* d 2 | codes 16. IQ4_NL too. */
INLINE void q4_0(block k) {
    move_bytes(k, 0, k.d, 2);
    move_plane(k, 2, k.codes, 32, 0, 4, 16);
}

/* d 2 | m 2 | codes 16 */
INLINE void q4_1(block k) {
    move_bytes(k, 0, k.d, 2);
    move_bytes(k, 2, k.m, 2);
    move_plane(k, 4, k.codes, 32, 0, 4, 16);
}

/* d 2 | fifth bits 4 | low bits 16 */
INLINE void q5_0(block k) {
    move_bytes(k, 0, k.d, 2);
    move_plane(k, 6, k.codes, 32, 0, 4, 16);
    move_fifth_bits(k, 2);
}

/* d 2 | m 2 | fifth bits 4 | low bits 16 */
INLINE void q5_1(block k) {
    move_bytes(k, 0, k.d, 2);
    move_bytes(k, 2, k.m, 2);
    move_plane(k, 8, k.codes, 32, 0, 4, 16);
    move_fifth_bits(k, 4);
}

/* d 2 | signed codes 32 */
INLINE void q8_0(block k) {
    move_bytes(k, 0, k.d, 2);
    move_signed(k, 2, k.codes, 32);
}

/* b and a, the halves of a byte, 16 | codes 64 | d 2 | m 2 */
INLINE void q2_k(block k) {
    for (int g = 0; k.packing && g < 16; g++)
        k.bytes[g] = (uint8_t)(k.a[g] | k.b[g] << 4);
    for (int g = 0; !k.packing && g < 16; g++) {
        k.a[g] = k.bytes[g] & 15;
        k.b[g] = k.bytes[g] >> 4;
    }
    move_plane(k, 16, k.codes, 256, 0, 2, 32);
    move_bytes(k, 80, k.d, 2);
    move_bytes(k, 82, k.m, 2);
}

/* third bits 32 | low bits 64 | a's low bits 8 | a's high bits 4 | d 2 */
INLINE void q3_k(block k) {
    move_plane(k, 32, k.codes, 256, 0, 2, 32);
    move_plane(k, 0, k.codes, 256, 2, 1, 32);
    move_plane(k, 96, k.a, 16, 0, 4, 8);
    move_plane(k, 104, k.a, 16, 4, 2, 4);
    move_bytes(k, 108, k.d, 2);
}

/* d 2 | m 2 | a and b 12 | codes 128 */
INLINE void q4_k(block k) {
    move_bytes(k, 0, k.d, 2);
    move_bytes(k, 2, k.m, 2);
    move_six_bit_pairs(k, 4);
    move_plane(k, 16, k.codes, 256, 0, 4, 32);
}

/* d 2 | m 2 | a and b 12 | fifth bits 32 | low bits 128 */
INLINE void q5_k(block k) {
    move_bytes(k, 0, k.d, 2);
    move_bytes(k, 2, k.m, 2);
    move_six_bit_pairs(k, 4);
    move_plane(k, 48, k.codes, 256, 0, 4, 32);
    move_plane(k, 16, k.codes, 256, 4, 1, 32);
}

/* low bits 128 | high bits 64 | signed a 16 | d 2 */
INLINE void q6_k(block k) {
    move_plane(k, 0, k.codes, 256, 0, 4, 64);
    move_plane(k, 128, k.codes, 256, 4, 2, 32);
    move_signed(k, 192, k.a, 16);
    move_bytes(k, 208, k.d, 2);
}

/* d 2 | a's high bits 2 | a's low bits 4 | codes 128 */
INLINE void iq4_xs(block k) {
    move_bytes(k, 0, k.d, 2);
    move_plane(k, 4, k.a, 8, 0, 4, 1);
    move_plane(k, 2, k.a, 8, 4, 2, 1);
    move_plane(k, 8, k.codes, 256, 0, 4, 16);
}

/* E8M0 scale 1 | codes 16 */
INLINE void mxfp4(block k) {
    move_bytes(k, 0, k.a, 1);
    move_plane(k, 1, k.codes, 32, 0, 4, 16);
}

/* E4M3 scales 4 | codes 32 */
INLINE void nvfp4(block k) {
    move_bytes(k, 0, k.a, 4);
    move_plane(k, 4, k.codes, 64, 0, 4, 8);
    for (int g = 0; !k.packing && g < 4; g++) /* llama.cpp reads E4M3's NaN as zero */
        k.a[g] = k.a[g] == 0x7F ? 0 : k.a[g];
}

/* ---- A tile ---- */

INLINE void move_each(block k, bool packing, const bm_tile *tile, bm_block_type type, void (*layout)(block)) {
    const int64_t groups = type.weights / tile->grid->scheme.group;
    k.packing = packing;
    for (int64_t left = tile->rows * tile->cols; left > 0; left -= type.weights) {
        layout(k);
        k = (block){packing, k.bytes + type.bytes, k.codes + type.weights, k.a + groups, k.b + groups, k.d + 1,
                    k.m + 1};
    }
}

#define MOVER(layout)                                                                        \
    static void move_##layout(block first, const bm_tile *tile, const bm_block_type *type) { \
        if (first.packing)                                                                   \
            move_each(first, true, tile, *type, layout);                                     \
        else                                                                                 \
            move_each(first, false, tile, *type, layout);                                    \
    }

MOVER(q4_0)
MOVER(q4_1)
MOVER(q5_0)
MOVER(q5_1)
MOVER(q8_0)
MOVER(q2_k)
MOVER(q3_k)
MOVER(q4_k)
MOVER(q5_k)
MOVER(q6_k)
MOVER(iq4_xs)
MOVER(mxfp4)
MOVER(nvfp4)

static void (*const MOVERS[])(block first, const bm_tile *tile, const bm_block_type *type) = {
    [BM_Q4_0] = move_q4_0,        [BM_Q4_1] = move_q4_1,       [BM_Q5_0] = move_q5_0,     [BM_Q5_1] = move_q5_1,
    [BM_Q8_0] = move_q8_0,        [BM_Q2_K] = move_q2_k,       [BM_Q3_K] = move_q3_k,     [BM_Q4_K] = move_q4_k,
    [BM_Q5_K] = move_q5_k,        [BM_Q6_K] = move_q6_k,       [BM_IQ4_XS] = move_iq4_xs, [BM_IQ4_NL] = move_q4_0,
    [BM_GGUF_MXFP4] = move_mxfp4, [BM_GGUF_NVFP4] = move_nvfp4};

/* The scratch has room for two floats a group, and no type has more blocks than groups. */
static block first_block(const bm_tile *tile, const uint8_t *blocks, bool packing) {
    const int64_t groups = tile->rows * tile->groups;
    uint16_t *halves = tile->scratch;
    uint8_t *bytes = (uint8_t *)(halves + 2 * groups);
    return (block){packing, (uint8_t *)blocks, tile->codes, bytes, bytes + groups, halves, halves + groups};
}

/* What is added to `a` so that it is never negative. */
static float scale_excess(bm_scheme scheme) {
    return bm_scheme_has_biases(scheme) ? 0 : (float)(1 << (scheme.scale_bits - 1));
}

/* From multiples of each super-group's unit, `sign` times `supers`, to how many units each is. Of a unit of 0, none. */
static void count_units(const bm_tile *tile, const float *restrict multiples, const float *supers, float sign,
                        uint8_t *restrict counts) {
    const int64_t groups = tile->groups / tile->supers, count = tile->rows * tile->supers;
    const float excess = scale_excess(tile->grid->scheme) + 0.5f;
    for (int64_t s = 0; s < count; s++) {
        const float per_unit = supers[s] == 0 ? 0 : sign / supers[s];
        for (int64_t g = s * groups; g < (s + 1) * groups; g++)
            counts[g] = (uint8_t)(multiples[g] * per_unit + excess);
    }
}

static void multiply_units(const bm_tile *tile, const uint8_t *restrict counts, const float *supers, float sign,
                           float *restrict multiples) {
    const int64_t groups = tile->groups / tile->supers, count = tile->rows * tile->supers;
    const float excess = scale_excess(tile->grid->scheme);
    for (int64_t s = 0; s < count; s++)
        for (int64_t g = s * groups; g < (s + 1) * groups; g++)
            multiples[g] = sign * supers[s] * ((float)counts[g] - excess) + 0.0f;
}

void bm_pack_blocks(const bm_kernels *kernels, const bm_tile *tile, const bm_block_type *type, uint8_t *blocks) {
    const bm_grid *grid = tile->grid;
    const block first = first_block(tile, blocks, true);
    const size_t count = (size_t)(tile->rows * (tile->supers ? tile->supers : tile->groups));
    kernels->narrow[grid->scale_type](tile->supers ? tile->super_scales : tile->scales,
                                      bm_scheme_has_byte_scales(grid->scheme) ? (void *)first.a : first.d, count);
    if (bm_scheme_has_biases(grid->scheme))
        kernels->narrow[grid->scale_type](tile->supers ? tile->super_offsets : tile->offsets, first.m, count);
    if (tile->supers)
        count_units(tile, tile->scales, tile->super_scales, 1, first.a);
    if (tile->supers && bm_scheme_has_biases(grid->scheme))
        count_units(tile, tile->offsets, tile->super_offsets, -1, first.b);
    MOVERS[type->id](first, tile, type);
}

void bm_unpack_blocks(const bm_kernels *kernels, const uint8_t *blocks, const bm_block_type *type, bm_tile *tile) {
    const bm_grid *grid = tile->grid;
    const block first = first_block(tile, blocks, false);
    const size_t count = (size_t)(tile->rows * (tile->supers ? tile->supers : tile->groups));
    MOVERS[type->id](first, tile, type);
    kernels->widen[grid->scale_type](bm_scheme_has_byte_scales(grid->scheme) ? (void *)first.a : first.d,
                                     tile->supers ? tile->super_scales : tile->scales, count);
    if (bm_scheme_has_biases(grid->scheme))
        kernels->widen[grid->scale_type](first.m, tile->supers ? tile->super_offsets : tile->offsets, count);
    if (tile->supers)
        multiply_units(tile, first.a, tile->super_scales, 1, tile->scales);
    if (tile->supers && bm_scheme_has_biases(grid->scheme))
        multiply_units(tile, first.b, tile->super_offsets, -1, tile->offsets);
}
