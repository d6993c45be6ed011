#include "matrix/int16_loops.h"

#ifdef __x86_64__

#include "base/sizes.h"
#include "matrix/unrolled.h"

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define INLINE_AVX2 static inline __attribute__((always_inline)) AVX2

enum {
    LANES = BM_INT16_LANES,
    HALF = LANES / 2, /* of a panel's lines, in a register */
    ROWS = 6,         /* a patch of the result is up to ROWS by one panel: 12 of the 16 registers */
    TERMS = 8         /* rows of a matrix that are read side by side */
};

INLINE_AVX2 __m256i first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int32_t)bm_min(count, HALF)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

/* Of `count` floats, those from `first`, with zeros past the end. */
INLINE_AVX2 __m256 load(const float *values, int64_t first, int64_t count) {
    return first + HALF <= count ? _mm256_loadu_ps(values + first)
           : first < count       ? _mm256_maskload_ps(values + first, first_lanes(count - first))
                                 : _mm256_setzero_ps();
}

INLINE_AVX2 __m256i *half_of(bm_int16_pairs *pairs, int64_t line) {
    return (__m256i *)&pairs->of_line[line % LANES];
}

/* ---- Packing ---- */

/* Stores the scales of lines with these sums of squares, and gives the inverses. One that is not finite stays so. */
INLINE_AVX2 __m256 settle_scales(__m256 squares, float *scales) {
    const __m256 found = _mm256_sqrt_ps(squares) * (1 / BM_INT16_LENGTH);
    _mm256_store_ps(scales, found);
    return 1 / found;
}

/* Within each half of the result come four integers of `low`, then four of `high`. */
INLINE_AVX2 __m256i narrow(__m256 low, __m256 high, __m256 factors) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(low * factors), _mm256_cvtps_epi32(high * factors));
}

INLINE_AVX2 __m256 sum_each(const __m256 v[HALF]) {
    const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

/* Four lines that `narrow` made become their pairs 0 and 2, 1 and 3, 4 and 6, and 5 and 7, one in each half. */
INLINE_AVX2 void transpose_four(__m256i v[4]) {
    const __m256i t[] = {_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpacklo_epi32(v[2], v[3]),
                         _mm256_unpackhi_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[2], v[3])};
    UNROLLED(int i = 0; i < 4; i += 2) {
        v[i] = _mm256_unpacklo_epi64(t[i], t[i + 1]);
        v[i + 1] = _mm256_unpackhi_epi64(t[i], t[i + 1]);
    }
}

/* The LANES terms from `at` of HALF lines with `cols` terms. */
INLINE_AVX2 void pack_square(const float *const *starts, const float *factors, int64_t at, int64_t cols,
                             bm_int16_pairs *panel, int64_t line) {
    __m256i v[HALF];
    UNROLLED(int i = 0; i < HALF; i++) {
        v[i] = narrow(load(starts[i] + at, 0, cols - at), load(starts[i] + at, HALF, cols - at),
                      _mm256_set1_ps(factors[i]));
    }
    transpose_four(v);
    transpose_four(v + 4);
    UNROLLED(int i = 0; i < 4; i++) {
        bm_int16_pairs *pairs = panel + at / 2 + (i & 1) + 2 * (i & 2);
        *half_of(pairs, line) = _mm256_permute2x128_si256(v[i], v[i + 4], 0x20);
        *half_of(pairs + 2, line) = _mm256_permute2x128_si256(v[i], v[i + 4], 0x31);
    }
}

/* Lines past the last repeat it. The next lines are fetched meanwhile. */
AVX2 static void pack_panel(bm_view lines, bm_int16_pairs *panel, float *scales) {
    for (int64_t line = 0; line < LANES; line += HALF) {
        const int64_t ahead = lines.rows >= line + LANES ? HALF * lines.stride : 0;
        const float *starts[HALF];
        __m256 squares[HALF];
        UNROLLED(int i = 0; i < HALF; i++) {
            starts[i] = bm_view_at(lines, bm_min(line + i, lines.rows - 1), 0);
            squares[i] = _mm256_setzero_ps();
        }
        for (int64_t at = 0; at < lines.cols; at += HALF)
            UNROLLED(int i = 0; i < HALF; i++) {
                const __m256 terms = load(starts[i], at, lines.cols);
                squares[i] = _mm256_fmadd_ps(terms, terms, squares[i]);
            }
        _Alignas(32) float factors[HALF];
        _mm256_store_ps(factors, settle_scales(sum_each(squares) + BM_INT16_LEAST_SQUARE, scales + line));
        int64_t at = 0;
        for (; at + LANES <= lines.cols; at += LANES) {
            UNROLLED(int i = 0; i < HALF; i++) _mm_prefetch(starts[i] + ahead + at, _MM_HINT_T1);
            pack_square(starts, factors, at, at + LANES, panel, line);
        }
        if (at < lines.cols)
            pack_square(starts, factors, at, lines.cols, panel, line);
    }
}

AVX2 static void pack_across(bm_view terms, const bm_int16_lines *to) {
    const int64_t lines = bm_round_up(terms.cols, LANES);
    float *factors = to->spare;
    for (int64_t line = 0; line < lines; line += HALF)
        _mm256_store_ps(to->scales + line, _mm256_set1_ps(BM_INT16_LEAST_SQUARE));
    for (int64_t first = 0; first < terms.rows; first += TERMS)
        for (int64_t line = 0; line < lines; line += HALF) {
            __m256 squares = _mm256_load_ps(to->scales + line);
            for (int64_t term = first; term < bm_min(first + TERMS, terms.rows); term++) {
                const __m256 values = load(terms.data + term * terms.stride, line, terms.cols);
                squares = _mm256_fmadd_ps(values, values, squares);
            }
            _mm256_store_ps(to->scales + line, squares);
        }
    for (int64_t line = 0; line < lines; line += HALF)
        _mm256_store_ps(factors + line, settle_scales(_mm256_load_ps(to->scales + line), to->scales + line));
    const __m256i by_pairs =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15));
    for (int64_t first = 0; first < terms.rows; first += TERMS)
        for (int64_t line = 0; line < lines; line += HALF)
            for (int64_t term = first; term < bm_min(first + TERMS, terms.rows); term += 2) {
                const float *even = terms.data + term * terms.stride;
                const __m256 odd =
                    term + 1 < terms.rows ? load(even + terms.stride, line, terms.cols) : _mm256_setzero_ps();
                *half_of(&to->panels[line / LANES * to->pitch + term / 2], line) = _mm256_shuffle_epi8(
                    narrow(load(even, line, terms.cols), odd, _mm256_load_ps(factors + line)), by_pairs);
            }
}

/* ---- Multiplying ---- */

/* In assembly, since there is no register to spare, and compilers reorder the sums until some spill. */
INLINE_AVX2 void add_pair_products(__m256i sums[2], const int32_t *pair, __m256i low, __m256i high) {
    __m256i copies, products;
    __asm__("vbroadcastss %4, %2\n\t"
            "vpmaddwd %5, %2, %3\n\t"
            "vpmaddwd %6, %2, %2\n\t"
            "vpaddd %3, %0, %0\n\t"
            "vpaddd %2, %1, %1"
            : "+x"(sums[0]), "+x"(sums[1]), "=&x"(copies), "=&x"(products)
            : "m"(*pair), "x"(low), "x"(high));
}

/* One row of a patch, of which `cols` columns lie within the result. */
INLINE_AVX2 void store_row(const bm_int16_product *p, const __m256i sums[2], int64_t row, int64_t col, int64_t cols) {
    float *out = p->out.data + row * p->out.stride + col;
    UNROLLED(int at = 0; at < LANES; at += HALF) {
        const __m256 scales = _mm256_load_ps(p->right.scales + col + at) * p->alpha;
        const __m256 kept = load(out, at, p->beta != 0 ? cols : 0) * p->beta;
        const __m256 result =
            _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[at / HALF]) * scales, _mm256_set1_ps(p->left.scales[row]), kept);
        if (at + HALF <= cols)
            _mm256_storeu_ps(out + at, result);
        else if (at < cols)
            _mm256_maskstore_ps(out + at, first_lanes(cols - at), result);
    }
}

INLINE_AVX2 void multiply_patch(const bm_int16_product *p, int64_t row, int64_t col, const int rows) {
    const int32_t *left = p->left.panels[row / LANES * p->left.pitch].of_line + row % LANES;
    const __m256i *right = (const __m256i *)(p->right.panels + col / LANES * p->right.pitch);
    const __m256i *const end = right + 2 * p->pairs;
    const int64_t inside = bm_min(rows, p->out.rows - row), cols = p->out.cols - col;
    for (int64_t r = 0; r < inside; r++)
        _mm_prefetch(p->out.data + (row + r) * p->out.stride + col, _MM_HINT_T0);
    __m256i sums[ROWS][2];
    UNROLLED(int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = _mm256_setzero_si256();
    _Pragma("GCC unroll 2") for (; right < end; right += 2, left += LANES) {
        const __m256i low = right[0], high = right[1];
        UNROLLED(int r = 0; r < rows; r++) add_pair_products(sums[r], left + r, low, high);
    }
    UNROLLED(int r = 0; r < rows; r++) {
        if (inside == rows && cols >= LANES)
            store_row(p, sums[r], row + r, col, LANES);
        else if (r < inside)
            store_row(p, sums[r], row + r, col, cols);
    }
}

/* A panel's rows are taken as 6, 5 and 5. */
AVX2 static void multiply_panel(const bm_int16_product *product, int64_t top, int64_t end) {
    const bm_int16_product p = *product; /* which no store can then be thought to change */
    for (int64_t col = 0; col < end; col += LANES) {
        multiply_patch(&p, top, col, ROWS);
        for (int64_t row = top + ROWS; row < bm_min(top + LANES, p.out.rows); row += ROWS - 1)
            multiply_patch(&p, row, col, ROWS - 1);
    }
}

const bm_int16_loops BM_INT16_AVX2_LOOPS = {pack_panel, pack_across, multiply_panel};

#endif
