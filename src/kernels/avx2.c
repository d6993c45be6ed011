/* The primitives of vector/lanes.h in AVX2, FMA and F16C. */
#include "kernels/levels.h"

#if defined(__x86_64__)
#define LANES 8
#include "kernels/loops.h"
#include "kernels/vector/coding.h"
#include "kernels/vector/convert.h"
#include "kernels/vector/fields.h"
#include "kernels/vector/ranges.h"
#include "kernels/vector/transpose.h"
#include "kernels/vector/trials.h"

#include <immintrin.h>

INLINE floats lesser(floats a, floats b) {
    return _mm256_min_ps(a, b);
}

INLINE floats greater(floats a, floats b) {
    return _mm256_max_ps(a, b);
}

INLINE ints greater_ints(ints a, ints b) {
    return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE run_bytes greater_bytes(run_bytes a, run_bytes b) {
    return (run_bytes)_mm_max_epu8((__m128i)a, (__m128i)b);
}

INLINE chars lesser_chars(chars a, chars b) {
    return (chars)_mm256_min_epu8((__m256i)a, (__m256i)b);
}

INLINE chars greater_chars(chars a, chars b) {
    return (chars)_mm256_max_epu8((__m256i)a, (__m256i)b);
}

INLINE words greater_halves(words a, words b) {
    return (words)_mm256_max_epu16((__m256i)a, (__m256i)b);
}

INLINE words greater_signed_halves(words a, words b) {
    return (words)_mm256_max_epi16((__m256i)a, (__m256i)b);
}

INLINE words add_signed_halves(words a, words b) {
    return (words)_mm256_adds_epi16((__m256i)a, (__m256i)b);
}

INLINE bool any_negative(ints values) {
    return _mm256_movemask_ps((floats)values) != 0;
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE floats splat(float value) {
    return _mm256_set1_ps(value);
}

INLINE floats nearest_whole(floats values) {
    return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

INLINE ints nearest_ints(floats values) {
    return (ints)_mm256_cvtps_epi32(values);
}

INLINE floats from_f16(halves bits) {
    return _mm256_cvtph_ps((__m128i)bits);
}

INLINE halves to_f16(floats values) {
    return (halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

INLINE floats look_up(const float *table, ints indexes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), (__m256i)indexes),
                            _mm256_permutevar8x32_ps(load(table + LANES), (__m256i)indexes),
                            (floats)((words)indexes << 28));
}

INLINE words load_bytes(const uint8_t *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

INLINE halves load_signed_bytes(const uint8_t *from) {
    return (halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
}

INLINE floats load_bf16(const void *from) {
    const words upper_halves = (words){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return (floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), (__m256i)upper_halves);
}

INLINE words saturate_to_halves(ints a, ints b) {
    return (words)_mm256_packs_epi32((__m256i)a, (__m256i)b);
}

INLINE chars saturate_to_chars(words a, words b, bool is_signed) {
    return (chars)(is_signed ? _mm256_packs_epi16((__m256i)a, (__m256i)b)
                             : _mm256_packus_epi16((__m256i)a, (__m256i)b));
}

INLINE chars in_order(chars saturated) {
    return (chars)_mm256_permutevar8x32_epi32((__m256i)saturated, (__m256i)(ints){0, 4, 1, 5, 2, 6, 3, 7});
}

INLINE chars pair_nibbles(chars a, chars b) {
    const __m256i places = _mm256_set1_epi16(0x1001);
    __m256i blocks =
        _mm256_packus_epi16(_mm256_maddubs_epi16((__m256i)a, places), _mm256_maddubs_epi16((__m256i)b, places));
    return (chars)_mm256_permute4x64_epi64(blocks, 0xD8);
}

INLINE void store_bytes(uint8_t *to, const words run[RUN_VECTORS]) {
    __m256i pairs = _mm256_packus_epi32((__m256i)run[0], (__m256i)run[1]);
    __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    _mm_storeu_si128((void *)to, _mm_shuffle_epi32(bytes, 0xD8));
}

INLINE void store_halves(void *to, const words run[RUN_VECTORS]) {
    _mm256_storeu_si256(to, _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)run[0], (__m256i)run[1]), 0xD8));
}

INLINE void stream(void *to, floats values) {
    _mm256_stream_ps(to, values);
}

INLINE void end_streaming(void) {
    _mm_sfence();
}

INLINE void unzip(floats a, floats b, int stage, floats *first, floats *second) {
    *first = stage < 2 ? _mm256_shuffle_ps(a, b, 0x88) : _mm256_permute2f128_ps(a, b, 0x20);
    *second = stage < 2 ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_permute2f128_ps(a, b, 0x31);
}

INLINE longs load_blocks(const uint8_t *from, size_t step) {
    return (longs)_mm256_loadu2_m128i((const void *)(from + step), (const void *)from);
}

INLINE void store_blocks(uint8_t *to, size_t step, longs blocks) {
    _mm_storeu_si128((void *)to, _mm256_castsi256_si128((__m256i)blocks));
    _mm_storeu_si128((void *)(to + step), _mm256_extracti128_si256((__m256i)blocks, 1));
}

INLINE longs shuffle_blocks(longs blocks, longs pattern) {
    return (longs)_mm256_shuffle_epi8((__m256i)blocks, (__m256i)pattern);
}

void bm_kernels_add_avx2(bm_kernels *kernels) {
    add_conversions(kernels);
    add_ranges(kernels);
    add_coding(kernels);
    add_trials(kernels);
    add_fields(kernels);
    add_loops(kernels);
    add_transpose(kernels);
}
#endif
