#include "matrix/one_row.h"

#include "base/sizes.h"

#ifdef __x86_64__

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define UNROLLED _Pragma("GCC unroll 8") for

enum { LANES = 8, ROWS = 8, VECTORS = 8 };

/* out[r] = alpha x · rows[r], ROWS at a time. */
AVX2 static void dot_rows(float alpha, const float *x, bm_view rows, float *out) {
    for (int64_t first = 0; first < rows.rows; first += ROWS) {
        const int count = (int)bm_min(ROWS, rows.rows - first);
        const float *starts[ROWS];
        __m256 sums[ROWS];
        UNROLLED(int r = 0; r < ROWS; r++) {
            starts[r] = rows.data + (first + (r < count ? r : 0)) * rows.stride;
            sums[r] = _mm256_setzero_ps();
        }
        for (int64_t at = 0; at < rows.cols; at += LANES) {
            const __m256 terms = _mm256_loadu_ps(x + at);
            UNROLLED(int r = 0; r < ROWS; r++)
            sums[r] = _mm256_fmadd_ps(terms, _mm256_loadu_ps(starts[r] + at), sums[r]);
        }
        const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
        const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(sums[4], sums[5]), _mm256_hadd_ps(sums[6], sums[7]));
        const __m256 dots = _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
        _mm256_maskstore_ps(out + first,
                            _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)),
                            dots * _mm256_set1_ps(alpha));
    }
}

/* out = alpha Σ x[r] rows[r], for so many vectors of the columns. */
static inline __attribute__((always_inline)) AVX2 void mix_columns(float alpha, const float *x, bm_view rows,
                                                                   float *out, const int vectors) {
    __m256 sums[VECTORS];
    UNROLLED(int v = 0; v < vectors; v++) sums[v] = _mm256_setzero_ps();
    for (int64_t r = 0; r < rows.rows; r++) {
        const float *row = rows.data + r * rows.stride;
        UNROLLED(int v = 0; v < vectors; v++) {
            sums[v] = _mm256_fmadd_ps(_mm256_set1_ps(x[r]), _mm256_loadu_ps(row + v * LANES), sums[v]);
        }
    }
    UNROLLED(int v = 0; v < vectors; v++) _mm256_storeu_ps(out + v * LANES, sums[v] * _mm256_set1_ps(alpha));
}

AVX2 static void mix_rows(float alpha, const float *x, bm_view rows, float *out) {
    int64_t at = 0;
    for (; at + VECTORS * LANES <= rows.cols; at += VECTORS * LANES)
        mix_columns(alpha, x, bm_view_cols(rows, at, VECTORS * LANES), out + at, VECTORS);
    for (; at < rows.cols; at += LANES)
        mix_columns(alpha, x, bm_view_cols(rows, at, LANES), out + at, 1);
}

bool bm_multiply_one_row(float alpha, bm_view a, bm_view b, bm_view out) {
    const bm_view rows = b.transposed ? bm_view_transpose(b) : b;
    if (a.rows != 1 || a.transposed || out.transposed || rows.cols % LANES || !__builtin_cpu_supports("avx2") ||
        !__builtin_cpu_supports("fma"))
        return false;
    (b.transposed ? dot_rows : mix_rows)(alpha, a.data, rows, out.data);
    return true;
}

#else

bool bm_multiply_one_row(float alpha, bm_view a, bm_view b, bm_view out) {
    (void)alpha, (void)a, (void)b, (void)out;
    return false;
}

#endif
