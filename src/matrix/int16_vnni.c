#include "matrix/int16_loops.h"

#ifdef __x86_64__

#include "base/sizes.h"
#include "matrix/unrolled.h"

#include <immintrin.h>

#define VNNI __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define INLINE_VNNI static inline __attribute__((always_inline)) VNNI

enum {
    LANES = BM_INT16_LANES,
    STRETCH = BM_INT16_STRETCH,
    ROWS = 8, /* a patch of the result is ROWS by up to PANELS panels: 24 of the 32 registers */
    PANELS = 3
};

/* ---- Packing ---- */

INLINE_VNNI __mmask16 first_lanes(int64_t count) {
    return (__mmask16)((1U << bm_max(bm_min(count, LANES), 0)) - 1);
}

/* Replaces LANES sums of squares by their lines' scales, and gives the inverses. One that is not finite stays so. */
INLINE_VNNI __m512 settle_scales(float *squares) {
    const __m512 scales = _mm512_mul_ps(_mm512_sqrt_ps(_mm512_load_ps(squares)), _mm512_set1_ps(1 / BM_INT16_LENGTH));
    _mm512_store_ps(squares, scales);
    return _mm512_div_ps(_mm512_set1_ps(1), scales);
}

/* Within each quarter of the result come four integers of `low`, then four of `high`. */
INLINE_VNNI __m512i narrow(__m512 low, __m512 high, __m512 factors) {
    return _mm512_packs_epi32(_mm512_cvtps_epi32(_mm512_mul_ps(low, factors)),
                              _mm512_cvtps_epi32(_mm512_mul_ps(high, factors)));
}

/* Of LANES by LANES pairs. */
INLINE_VNNI void transpose(__m512i *v) {
    __m512i t[LANES];
    UNROLLED(int i = 0; i < LANES; i += 2) {
        t[i] = _mm512_unpacklo_epi32(v[i], v[i + 1]);
        t[i + 1] = _mm512_unpackhi_epi32(v[i], v[i + 1]);
    }
    UNROLLED(int i = 0; i < LANES; i += 2) {
        const int from = (i & ~3) + (i >> 1 & 1);
        v[i] = _mm512_unpacklo_epi64(t[from], t[from + 2]);
        v[i + 1] = _mm512_unpackhi_epi64(t[from], t[from + 2]);
    }
    UNROLLED(int i = 0; i < LANES / 2; i++) {
        const int from = (i & 3) + 2 * (i & 4);
        t[from] = _mm512_shuffle_i32x4(v[from], v[from + 4], 0x88);
        t[from + 4] = _mm512_shuffle_i32x4(v[from], v[from + 4], 0xdd);
    }
    UNROLLED(int i = 0; i < LANES / 2; i++) {
        v[i] = _mm512_shuffle_i32x4(t[i], t[i + 8], 0x88);
        v[i + 8] = _mm512_shuffle_i32x4(t[i], t[i + 8], 0xdd);
    }
}

/* The next panel's lines are fetched meanwhile. */
VNNI static void pack_panel(bm_view lines, bm_int16_pairs *to, float *scales) {
    __m512i *panel = (__m512i *)to;
    const int64_t count = bm_min(lines.rows, LANES);
    __m512 squares[LANES];
    UNROLLED(int i = 0; i < LANES; i++) squares[i] = _mm512_setzero_ps();
    const float *starts[LANES];
    UNROLLED(int i = 0; i < LANES; i++) starts[i] = bm_view_at(lines, bm_min(i, count - 1), 0);
    for (int64_t at = 0; at < lines.cols; at += LANES) {
        const __mmask16 inside = first_lanes(lines.cols - at);
        UNROLLED(int i = 0; i < LANES; i++) {
            const __m512 terms = _mm512_maskz_loadu_ps(inside, starts[i] + at);
            squares[i] = _mm512_fmadd_ps(terms, terms, squares[i]);
        }
    }
    UNROLLED(int i = 0; i < LANES; i++) scales[i] = BM_INT16_LEAST_SQUARE + _mm512_reduce_add_ps(squares[i]);
    _Alignas(64) float factors[LANES];
    _mm512_store_ps(factors, settle_scales(scales));
    const int64_t ahead = lines.rows >= 2 * LANES ? LANES * lines.stride : 0;
    const __m512i in_order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    for (int64_t at = 0; at < lines.cols; at += STRETCH, panel += LANES) {
        const __mmask16 low = first_lanes(lines.cols - at), high = first_lanes(lines.cols - at - LANES);
        const int64_t second = high ? at + LANES : at;
        __m512i pairs[LANES];
        UNROLLED(int i = 0; i < LANES; i++) {
            _mm_prefetch(starts[i] + ahead + at, _MM_HINT_T1);
            _mm_prefetch(starts[i] + ahead + second, _MM_HINT_T1);
            pairs[i] = _mm512_permutexvar_epi64(in_order, narrow(_mm512_maskz_loadu_ps(low, starts[i] + at),
                                                                 _mm512_maskz_loadu_ps(high, starts[i] + second),
                                                                 _mm512_set1_ps(factors[i])));
        }
        transpose(pairs);
        UNROLLED(int i = 0; i < LANES; i++) panel[i] = pairs[i];
    }
}

VNNI static void pack_across(bm_view terms, const bm_int16_lines *to) {
    float *factors = to->spare;
    for (int64_t line = 0; line < terms.cols; line += LANES)
        _mm512_store_ps(to->scales + line, _mm512_set1_ps(BM_INT16_LEAST_SQUARE));
    for (int64_t first = 0; first < terms.rows; first += ROWS)
        for (int64_t line = 0; line < terms.cols; line += LANES) {
            const __mmask16 inside = first_lanes(terms.cols - line);
            __m512 squares = _mm512_load_ps(to->scales + line);
            for (int64_t term = first; term < bm_min(first + ROWS, terms.rows); term++) {
                const __m512 values = _mm512_maskz_loadu_ps(inside, terms.data + term * terms.stride + line);
                squares = _mm512_fmadd_ps(values, values, squares);
            }
            _mm512_store_ps(to->scales + line, squares);
        }
    for (int64_t line = 0; line < terms.cols; line += LANES)
        _mm512_store_ps(factors + line, settle_scales(to->scales + line));
    const __m512i by_pairs =
        _mm512_broadcast_i32x4(_mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15));
    for (int64_t first = 0; first < terms.rows; first += ROWS)
        for (int64_t line = 0; line < terms.cols; line += LANES) {
            const __mmask16 inside = first_lanes(terms.cols - line);
            for (int64_t term = first; term < bm_min(first + ROWS, terms.rows); term += 2) {
                const float *even = terms.data + term * terms.stride + line;
                const __m512 odd =
                    term + 1 < terms.rows ? _mm512_maskz_loadu_ps(inside, even + terms.stride) : _mm512_setzero_ps();
                ((__m512i *)to->panels)[line / LANES * to->pitch + term / 2] = _mm512_shuffle_epi8(
                    narrow(_mm512_maskz_loadu_ps(inside, even), odd, _mm512_load_ps(factors + line)), by_pairs);
            }
        }
}

/* ---- Multiplying ---- */

/* In assembly, since GCC copies every sum to another register around the intrinsic. */
INLINE_VNNI __m512i add_pair_products(__m512i sums, __m512i a, __m512i b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE_VNNI void multiply_patch(const bm_int16_product *p, int64_t row, int64_t col, const int panels) {
    const int64_t pitch = p->right.pitch, rows = bm_min(ROWS, p->out.rows - row), stride = p->out.stride;
    const int32_t *left = (const int32_t *)(p->left.panels + row / LANES * p->left.pitch) + row % LANES;
    const __m512i *right = (const __m512i *)p->right.panels + col / LANES * pitch, *const end = right + p->pairs;
    float *out = p->out.data + row * stride + col;
    for (int64_t r = 0; r < rows; r++)
        UNROLLED(int c = 0; c < panels; c++) _mm_prefetch(out + r * stride + c * LANES, _MM_HINT_T1);
    __m512i sums[ROWS * PANELS];
    UNROLLED(int i = 0; i < ROWS * PANELS; i++) sums[i] = _mm512_setzero_si512();
    for (; right < end; right++, left += LANES) {
        __m512i columns[PANELS];
        UNROLLED(int c = 0; c < panels; c++) columns[c] = right[c * pitch];
        UNROLLED(int r = 0; r < ROWS; r++) {
            const __m512i pair = _mm512_set1_epi32(left[r]);
            UNROLLED(int c = 0; c < panels; c++) {
                sums[r * PANELS + c] = add_pair_products(sums[r * PANELS + c], pair, columns[c]);
            }
        }
    }
    const __m512 beta = _mm512_set1_ps(p->beta);
    UNROLLED(int c = 0; c < panels; c++) {
        const __mmask16 inside = first_lanes(p->out.cols - col - c * LANES), kept = p->beta != 0 ? inside : 0;
        const __m512 scales =
            _mm512_mul_ps(_mm512_load_ps(p->right.scales + col + c * LANES), _mm512_set1_ps(p->alpha));
        UNROLLED(int r = 0; r < ROWS; r++) {
            if (r >= rows)
                continue;
            float *at = out + r * stride + c * LANES;
            const __m512 sum = _mm512_mul_ps(_mm512_cvtepi32_ps(sums[r * PANELS + c]), scales);
            _mm512_mask_storeu_ps(at, inside,
                                  _mm512_fmadd_ps(sum, _mm512_set1_ps(p->left.scales[row + r]),
                                                  _mm512_mul_ps(_mm512_maskz_loadu_ps(kept, at), beta)));
        }
    }
}

VNNI static void multiply_panel(const bm_int16_product *p, int64_t top, int64_t end) {
    for (int64_t col = 0; col < end; col += PANELS * LANES)
        for (int64_t row = top; row < bm_min(top + LANES, p->out.rows); row += ROWS)
            if (end - col > 2 * LANES)
                multiply_patch(p, row, col, 3);
            else if (end - col > LANES)
                multiply_patch(p, row, col, 2);
            else
                multiply_patch(p, row, col, 1);
}

const bm_int16_loops BM_INT16_VNNI_LOOPS = {pack_panel, pack_across, multiply_panel};

#endif
