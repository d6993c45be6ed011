/* The library's AVX-512 file, unchanged, over SIMDe's emulation of its intrinsics, for CPUs that have only AVX2. */
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these conversions. Each works lane by lane, so it is the AVX2 instruction on each half. */
typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));
typedef uint16_t sixteen_halves __attribute__((vector_size(32)));
typedef uint32_t sixteen_words __attribute__((vector_size(64)));
typedef union sixteen_floats {
    __m512 whole;
    __m256 half[2];
    __m256i half_of_ints[2];
} sixteen_floats;

static inline __m512 widen_each_half(__m256i bits) {
    sixteen_floats values = {
        .half = {_mm256_cvtph_ps(_mm256_castsi256_si128(bits)), _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1))}};
    return values.whole;
}

static inline __m512i round_each_half(__m512 values) {
    sixteen_floats both = {values};
    for (int i = 0; i < 2; i++)
        both.half_of_ints[i] = _mm256_cvtps_epi32(both.half[i]);
    return (__m512i)both.whole;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-suspicious-include)
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepi32_epi16
#define _mm512_cvtph_ps(a) widen_each_half(a)
#define _mm512_cvtps_ph(a, mode)                                         \
    _mm256_set_m128i(_mm256_cvtps_ph((sixteen_floats){a}.half[1], mode), \
                     _mm256_cvtps_ph((sixteen_floats){a}.half[0], mode))
#define _mm512_cvtps_epi32(a) round_each_half(a)
#define _mm512_cvtepu8_epi32(a) ((__m512i) __builtin_convertvector((sixteen_bytes)(a), sixteen_words))
#define _mm512_cvtepu16_epi32(a) ((__m512i) __builtin_convertvector((sixteen_halves)(a), sixteen_words))
#define _mm512_cvtepi32_epi8(a) ((__m128i) __builtin_convertvector((sixteen_words)(a), sixteen_bytes))
#define _mm512_cvtepi32_epi16(a) ((__m256i) __builtin_convertvector((sixteen_words)(a), sixteen_halves))

#define bm_kernels_add_avx512 add_emulated_avx512
#include "kernels/avx512.c"
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-suspicious-include)
