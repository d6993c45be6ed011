/* The primitives of vector/lanes.h in AVX-512 F and BW. Transposes stay with AVX2, whose squares fit smaller tiles. */
#include "kernels/levels.h"

#if defined(__x86_64__)
#define LANES 16
#include "kernels/loops.h"
#include "kernels/vector/coding.h"
#include "kernels/vector/convert.h"
#include "kernels/vector/fields.h"
#include "kernels/vector/ranges.h"
#include "kernels/vector/trials.h"

#include <immintrin.h>

INLINE __m128i load_block(const void *from) {
    return _mm_loadu_si128(from);
}

INLINE floats lesser(floats a, floats b) {
    return _mm512_min_ps(a, b);
}

INLINE floats greater(floats a, floats b) {
    return _mm512_max_ps(a, b);
}

INLINE ints greater_ints(ints a, ints b) {
    return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE run_bytes greater_bytes(run_bytes a, run_bytes b) {
    return (run_bytes)_mm_max_epu8((__m128i)a, (__m128i)b);
}

INLINE chars lesser_chars(chars a, chars b) {
    return (chars)_mm512_min_epu8((__m512i)a, (__m512i)b);
}

INLINE chars greater_chars(chars a, chars b) {
    return (chars)_mm512_max_epu8((__m512i)a, (__m512i)b);
}

INLINE words greater_halves(words a, words b) {
    return (words)_mm512_max_epu16((__m512i)a, (__m512i)b);
}

INLINE words greater_signed_halves(words a, words b) {
    return (words)_mm512_max_epi16((__m512i)a, (__m512i)b);
}

INLINE words add_signed_halves(words a, words b) {
    return (words)_mm512_adds_epi16((__m512i)a, (__m512i)b);
}

INLINE bool any_negative(ints values) {
    return _mm512_cmpgt_epi32_mask(_mm512_setzero_si512(), (__m512i)values) != 0;
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE floats splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE floats nearest_whole(floats values) {
    return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEAREST_INT);
}

INLINE ints nearest_ints(floats values) {
    return (ints)_mm512_cvtps_epi32(values);
}

INLINE floats from_f16(halves bits) {
    return _mm512_cvtph_ps((__m256i)bits);
}

INLINE halves to_f16(floats values) {
    return (halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

INLINE floats look_up(const float *table, ints indexes) {
    return _mm512_permutexvar_ps((__m512i)indexes, load(table));
}

INLINE words load_bytes(const uint8_t *from) {
    return (words)_mm512_cvtepu8_epi32(load_block(from));
}

INLINE halves load_signed_bytes(const uint8_t *from) {
    return (halves)_mm256_cvtepi8_epi16(load_block(from));
}

INLINE floats load_bf16(const void *from) {
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE words saturate_to_halves(ints a, ints b) {
    return (words)_mm512_packs_epi32((__m512i)a, (__m512i)b);
}

INLINE chars saturate_to_chars(words a, words b, bool is_signed) {
    return (chars)(is_signed ? _mm512_packs_epi16((__m512i)a, (__m512i)b)
                             : _mm512_packus_epi16((__m512i)a, (__m512i)b));
}

INLINE chars in_order(chars saturated) {
    const ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (chars)_mm512_permutexvar_epi32((__m512i)order, (__m512i)saturated);
}

INLINE chars pair_nibbles(chars a, chars b) {
    const __m512i places = _mm512_set1_epi16(0x1001);
    __m512i blocks =
        _mm512_packus_epi16(_mm512_maddubs_epi16((__m512i)a, places), _mm512_maddubs_epi16((__m512i)b, places));
    const longs order = {0, 2, 4, 6, 1, 3, 5, 7};
    return (chars)_mm512_permutexvar_epi64((__m512i)order, blocks);
}

INLINE void store_bytes(uint8_t *to, const words run[RUN_VECTORS]) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)run[0]));
}

INLINE void store_halves(void *to, const words run[RUN_VECTORS]) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)run[0]));
}

INLINE void unzip(floats a, floats b, int stage, floats *first, floats *second) {
    (void)stage;
    const ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    *first = _mm512_permutex2var_ps(a, (__m512i)even, b);
    *second = _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}

INLINE longs load_blocks(const uint8_t *from, size_t step) {
    __m512i blocks = _mm512_inserti32x4(_mm512_castsi128_si512(load_block(from)), load_block(from + step), 1);
    blocks = _mm512_inserti32x4(blocks, load_block(from + 2 * step), 2);
    return (longs)_mm512_inserti32x4(blocks, load_block(from + 3 * step), 3);
}

INLINE void store_blocks(uint8_t *to, size_t step, longs blocks) {
    _mm_storeu_si128((void *)to, _mm512_extracti32x4_epi32((__m512i)blocks, 0));
    _mm_storeu_si128((void *)(to + step), _mm512_extracti32x4_epi32((__m512i)blocks, 1));
    _mm_storeu_si128((void *)(to + 2 * step), _mm512_extracti32x4_epi32((__m512i)blocks, 2));
    _mm_storeu_si128((void *)(to + 3 * step), _mm512_extracti32x4_epi32((__m512i)blocks, 3));
}

INLINE longs shuffle_blocks(longs blocks, longs pattern) {
    return (longs)_mm512_shuffle_epi8((__m512i)blocks, (__m512i)pattern);
}

void bm_kernels_add_avx512(bm_kernels *kernels) {
    add_conversions(kernels);
    add_ranges(kernels);
    add_coding(kernels);
    add_trials(kernels);
    add_fields(kernels);
    add_loops(kernels);
}
#endif
