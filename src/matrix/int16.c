/* A *line* is a row of the left operand or a column of the right, cut to at most DEPTH terms. Each is scaled
 * to a length of LENGTH and rounded. No term then exceeds 16 bits, and by Cauchy and Schwarz no sum of products exceeds
 * 31, whatever the values. A term's error is under 2e-4 of its line's root mean square, on average: an eighth of
 * BF16's.
 *
 * A *panel* holds LANES lines as [pairs of terms][LANES][2], so one vector has one pair of each. */
#include "matrix/int16.h"

#include "base/sizes.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <stdlib.h>

#define VNNI __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define INLINE_VNNI static inline __attribute__((always_inline)) VNNI
#define UNROLLED _Pragma("GCC unroll 24") for

#define LENGTH 32760.0F
#define LEAST_SQUARE 1e-34F /* starts a sum of squares, and stands for any that are too small for a float */

enum {
    LANES = BM_INT16_LANES,
    DEPTH = 384,         /* the most terms of a sum that share a scale */
    STRETCH = 2 * LANES, /* terms that are packed at a time */
    ROWS = 8,            /* a patch of the result is ROWS by up to PANELS panels: 24 of the 32 registers */
    PANELS = 3
};

typedef struct {
    __m512i *panels; /* [lines / LANES][pitch] */
    float *scales;   /* [lines]: what a line's integers are multiples of */
    float *spare;    /* [lines] */
    int64_t pitch;
} packed;

bool bm_int16_is_present(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
}

/* ---- Packing. The last panel and the last pair are filled up with zeros. ---- */

INLINE_VNNI __mmask16 first_lanes(int64_t count) {
    return (__mmask16)((1U << bm_max(bm_min(count, LANES), 0)) - 1);
}

/* Replaces LANES sums of squares by their lines' scales, and gives the inverses. One that is not finite stays so. */
INLINE_VNNI __m512 settle_scales(float *squares) {
    const __m512 scales = _mm512_mul_ps(_mm512_sqrt_ps(_mm512_load_ps(squares)), _mm512_set1_ps(1 / LENGTH));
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

/* One panel, from lines that each lie together in memory. The next panel's lines are fetched meanwhile. */
VNNI static void pack_panel(bm_view lines, __m512i *panel, float *scales) {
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
    UNROLLED(int i = 0; i < LANES; i++) scales[i] = LEAST_SQUARE + _mm512_reduce_add_ps(squares[i]);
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

/* All panels, from `terms`, whose columns are the lines. */
VNNI static void pack_across(bm_view terms, const packed *to) {
    float *factors = to->spare;
    for (int64_t line = 0; line < terms.cols; line += LANES)
        _mm512_store_ps(to->scales + line, _mm512_set1_ps(LEAST_SQUARE));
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
                to->panels[line / LANES * to->pitch + term / 2] = _mm512_shuffle_epi8(
                    narrow(_mm512_maskz_loadu_ps(inside, even), odd, _mm512_load_ps(factors + line)), by_pairs);
            }
        }
}

/* The rows of `lines`. */
static void pack(bm_view lines, const packed *to) {
    if (lines.transposed)
        pack_across(bm_view_transpose(lines), to);
    for (int64_t first = 0; !lines.transposed && first < lines.rows; first += LANES)
        pack_panel(bm_view_rows(lines, first, lines.rows - first), to->panels + first / LANES * to->pitch,
                   to->scales + first);
}

/* ---- Multiplying ---- */

typedef struct {
    packed left, right;
    int64_t pairs;
    float alpha, beta;
    bm_view out;
} product;

/* In assembly, since GCC copies every sum to another register around the intrinsic. */
INLINE_VNNI __m512i add_pair_products(__m512i sums, __m512i a, __m512i b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE_VNNI void multiply_patch(const product *p, int64_t row, int64_t col, const int panels) {
    const int64_t pitch = p->right.pitch, rows = bm_min(ROWS, p->out.rows - row), stride = p->out.stride;
    const int32_t *left = (const int32_t *)(p->left.panels + row / LANES * p->left.pitch) + row % LANES;
    const __m512i *right = p->right.panels + col / LANES * pitch, *const end = right + p->pairs;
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
                break;
            float *at = out + r * stride + c * LANES;
            const __m512 sum = _mm512_mul_ps(_mm512_cvtepi32_ps(sums[r * PANELS + c]), scales);
            _mm512_mask_storeu_ps(at, inside,
                                  _mm512_fmadd_ps(sum, _mm512_set1_ps(p->left.scales[row + r]),
                                                  _mm512_mul_ps(_mm512_maskz_loadu_ps(kept, at), beta)));
        }
    }
}

/* The rows of one left panel, which stays in the nearest cache, up to the column `end`. */
VNNI static void multiply_panel(const product *p, int64_t top, int64_t end) {
    for (int64_t col = 0; col < end; col += PANELS * LANES)
        for (int64_t row = top; row < bm_min(top + LANES, p->out.rows); row += ROWS)
            if (end - col > 2 * LANES)
                multiply_patch(p, row, col, 3);
            else if (end - col > LANES)
                multiply_patch(p, row, col, 2);
            else
                multiply_patch(p, row, col, 1);
}

/* ---- Memory. Each panel has two more vectors than its pitch: its scales, and spare floats for packing. ---- */

/* Odd, so that panels fall into different sets of the cache. */
static int64_t pitch_for(int64_t terms) {
    return bm_round_up(terms, STRETCH) / 2 + 1;
}

static int64_t vectors_for(int64_t lines, int64_t pitch) {
    return bm_ceil_div(lines, LANES) * (pitch + 2);
}

static packed packed_at(__m512i *memory, int64_t lines, int64_t pitch) {
    const int64_t panels = bm_ceil_div(lines, LANES);
    return (packed){memory, (float *)(memory + panels * pitch), (float *)(memory + panels * (pitch + 1)), pitch};
}

static __m512i *allocate(int64_t vectors) {
    return aligned_alloc(sizeof(__m512i), (size_t)vectors * sizeof(__m512i));
}

/* ---- Two operands in floats ---- */

bool bm_int16_multiply(float alpha, bm_view a, bm_view b, float beta, bm_view out, bool gram) {
    const int64_t depth = bm_round_up(bm_ceil_div(a.cols, bm_ceil_div(a.cols, DEPTH)), STRETCH);
    const int64_t pitch = pitch_for(depth), left_vectors = vectors_for(out.rows, pitch);
    __m512i *memory = allocate(left_vectors + vectors_for(out.cols, pitch));
    if (!memory)
        return false;
    const packed left = packed_at(memory, out.rows, pitch), right = packed_at(memory + left_vectors, out.cols, pitch);
    for (int64_t first = 0; first < a.cols; first += depth) {
        const int64_t count = bm_min(depth, a.cols - first);
        const product p = {left, gram ? left : right, bm_ceil_div(count, 2), alpha, first ? 1 : beta, out};
        pack(bm_view_cols(a, first, count), &left);
        if (!gram)
            pack(bm_view_transpose(bm_view_rows(b, first, count)), &right);
        for (int64_t top = 0; top < out.rows; top += LANES)
            multiply_panel(&p, top, gram ? bm_min(top + LANES, out.cols) : out.cols);
    }
    free(memory);
    return true;
}

/* ---- A square that is packed once, as slabs of DEPTH rows, one after the other ---- */

struct bm_int16_square {
    int64_t side;
    bool lower; /* a slab ends at the column of its last row */
    __m512i slabs[];
};

static int64_t slab_cols(const bm_int16_square *square, int64_t slab) {
    return square->lower ? bm_min((slab + 1) * DEPTH, square->side) : square->side;
}

static int64_t slab_pitch(const bm_int16_square *square, int64_t slab) {
    return pitch_for(bm_min(DEPTH, square->side - slab * DEPTH));
}

static int64_t vectors_before(const bm_int16_square *square, int64_t slab) {
    int64_t vectors = 0;
    for (int64_t i = 0; i < slab; i++)
        vectors += vectors_for(slab_cols(square, i), slab_pitch(square, i));
    return vectors;
}

static packed slab_of(const bm_int16_square *square, int64_t slab) {
    return packed_at((__m512i *)square->slabs + vectors_before(square, slab), slab_cols(square, slab),
                     slab_pitch(square, slab));
}

int64_t bm_int16_square_bytes(int64_t side, bool lower) {
    return (1 + vectors_before(&(bm_int16_square){side, lower}, bm_ceil_div(side, DEPTH))) * (int64_t)sizeof(__m512i);
}

typedef struct {
    bm_view from;
    const bm_int16_square *to;
} squaring;

static void pack_slabs(void *context, int64_t first, int64_t end) {
    const squaring *s = context;
    for (int64_t slab = first; slab < end; slab++) {
        const packed to = slab_of(s->to, slab);
        const int64_t top = slab * DEPTH, rows = bm_min(DEPTH, s->from.rows - top);
        pack(bm_view_transpose(bm_view_part(s->from, top, rows, 0, slab_cols(s->to, slab))), &to);
    }
}

bm_int16_square *bm_int16_square_new(bm_pool *pool, bm_view square, bool lower, bm_error *err) {
    bm_int16_square *to = aligned_alloc(sizeof(__m512i), (size_t)bm_int16_square_bytes(square.rows, lower));
    if (!to) {
        bm_error_set(err, BITMILL_ERROR_MEMORY, "out of memory for a matrix product");
        return NULL;
    }
    *to = (bm_int16_square){square.rows, lower};
    bm_pool_share(pool, bm_ceil_div(square.rows, DEPTH), 1, pack_slabs, &(squaring){square, to});
    return to;
}

bool bm_int16_multiply_square(bm_view a, const bm_int16_square *square, int64_t row, int64_t col, bm_view out,
                              bm_error *err) {
    __m512i *memory = allocate(vectors_for(out.rows, pitch_for(DEPTH)));
    if (!memory)
        return bm_fail(err, BITMILL_ERROR_MEMORY, "out of memory for a matrix product");
    const packed left = packed_at(memory, out.rows, pitch_for(DEPTH));
    for (int64_t done = 0, count = 0; done < a.cols; done += count) {
        const int64_t within = (row + done) % DEPTH;
        count = bm_min(DEPTH - within, a.cols - done);
        product p = {left, slab_of(square, (row + done) / DEPTH), bm_ceil_div(count, 2), 1, done ? 1 : 0, out};
        p.right.panels += col / LANES * p.right.pitch + within / 2;
        p.right.scales += col;
        pack(bm_view_cols(a, done, count), &left);
        for (int64_t top = 0; top < out.rows; top += LANES)
            multiply_panel(&p, top, out.cols);
    }
    free(memory);
    return true;
}

#else /* nothing below is called, since the products are not present */

bool bm_int16_is_present(void) {
    return false;
}

bool bm_int16_multiply(float alpha, bm_view a, bm_view b, float beta, bm_view out, bool gram) {
    (void)alpha, (void)a, (void)b, (void)beta, (void)out, (void)gram;
    return false;
}

int64_t bm_int16_square_bytes(int64_t side, bool lower) {
    (void)side, (void)lower;
    return 0;
}

bm_int16_square *bm_int16_square_new(bm_pool *pool, bm_view square, bool lower, bm_error *err) {
    (void)pool, (void)square, (void)lower, (void)err;
    return NULL;
}

bool bm_int16_multiply_square(bm_view a, const bm_int16_square *square, int64_t row, int64_t col, bm_view out,
                              bm_error *err) {
    (void)a, (void)square, (void)row, (void)col, (void)out, (void)err;
    return false;
}

#endif
