#include "matrix/int16.h"

#include "base/sizes.h"
#include "matrix/int16_loops.h"

#include <stdlib.h>

enum { LANES = BM_INT16_LANES, DEPTH = 384 /* the most terms of a sum that share a scale */ };

static const bm_int16_loops *const LOOPS[] = {
    NULL,
#ifdef __x86_64__
    &BM_INT16_AVX2_LOOPS,
    &BM_INT16_VNNI_LOOPS,
#endif
};

bm_int16_variant bm_int16_best(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni") ? BM_INT16_VNNI
                                                                                          : BM_INT16_AVX2;
#endif
    return BM_INT16_NONE;
}

bool bm_int16_is_faster(void) {
#ifdef __x86_64__
    return bm_int16_best() == (__builtin_cpu_supports("avx512f") ? BM_INT16_VNNI : BM_INT16_AVX2);
#else
    return false;
#endif
}

/* The rows of `lines`. */
static void pack(bm_int16_variant variant, bm_view lines, const bm_int16_lines *to) {
    if (lines.transposed)
        LOOPS[variant]->pack_across(bm_view_transpose(lines), to);
    for (int64_t first = 0; !lines.transposed && first < lines.rows; first += LANES)
        LOOPS[variant]->pack_panel(bm_view_rows(lines, first, lines.rows - first),
                                   to->panels + first / LANES * to->pitch, to->scales + first);
}

/* ---- Memory. Each panel has two more vectors than its pitch: its scales, and spare floats for packing. ---- */

/* Odd, so that panels fall into different sets of the cache. */
static int64_t pitch_for(int64_t terms) {
    return bm_round_up(terms, BM_INT16_STRETCH) / 2 + 1;
}

static int64_t vectors_for(int64_t lines, int64_t pitch) {
    return bm_ceil_div(lines, LANES) * (pitch + 2);
}

static bm_int16_lines packed_at(bm_int16_pairs *memory, int64_t lines, int64_t pitch) {
    const int64_t panels = bm_ceil_div(lines, LANES);
    return (bm_int16_lines){memory, (float *)(memory + panels * pitch), (float *)(memory + panels * (pitch + 1)),
                            pitch};
}

static bm_int16_pairs *allocate(int64_t vectors) {
    return aligned_alloc(sizeof(bm_int16_pairs), (size_t)vectors * sizeof(bm_int16_pairs));
}

/* ---- Two operands in floats ---- */

bool bm_int16_multiply(bm_int16_variant variant, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                       bool gram) {
    const int64_t depth = bm_round_up(bm_ceil_div(a.cols, bm_ceil_div(a.cols, DEPTH)), BM_INT16_STRETCH);
    const int64_t pitch = pitch_for(depth), left_vectors = vectors_for(out.rows, pitch);
    bm_int16_pairs *memory = allocate(left_vectors + vectors_for(out.cols, pitch));
    if (!memory)
        return false;
    const bm_int16_lines left = packed_at(memory, out.rows, pitch),
                         right = packed_at(memory + left_vectors, out.cols, pitch);
    for (int64_t first = 0; first < a.cols; first += depth) {
        const int64_t count = bm_min(depth, a.cols - first);
        const bm_int16_product p = {left, gram ? left : right, bm_ceil_div(count, 2), alpha, first ? 1 : beta, out};
        pack(variant, bm_view_cols(a, first, count), &left);
        if (!gram)
            pack(variant, bm_view_transpose(bm_view_rows(b, first, count)), &right);
        for (int64_t top = 0; top < out.rows; top += LANES)
            LOOPS[variant]->multiply_panel(&p, top, gram ? bm_min(top + LANES, out.cols) : out.cols);
    }
    free(memory);
    return true;
}

/* ---- A square that is packed once, as slabs of DEPTH rows, one after the other ---- */

struct bm_int16_square {
    int64_t side;
    bool lower; /* a slab ends at the column of its last row */
    bm_int16_variant variant;
    bm_int16_pairs slabs[];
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

static bm_int16_lines slab_of(const bm_int16_square *square, int64_t slab) {
    return packed_at((bm_int16_pairs *)square->slabs + vectors_before(square, slab), slab_cols(square, slab),
                     slab_pitch(square, slab));
}

int64_t bm_int16_square_bytes(int64_t side, bool lower) {
    return (1 + vectors_before(&(bm_int16_square){side, .lower = lower}, bm_ceil_div(side, DEPTH))) *
           (int64_t)sizeof(bm_int16_pairs);
}

typedef struct {
    bm_view from;
    const bm_int16_square *to;
} squaring;

static void pack_slabs(void *context, int64_t first, int64_t end) {
    const squaring *s = context;
    for (int64_t slab = first; slab < end; slab++) {
        const bm_int16_lines to = slab_of(s->to, slab);
        const int64_t top = slab * DEPTH, rows = bm_min(DEPTH, s->from.rows - top);
        pack(s->to->variant, bm_view_transpose(bm_view_part(s->from, top, rows, 0, slab_cols(s->to, slab))), &to);
    }
}

bm_int16_square *bm_int16_square_new(bm_int16_variant variant, bm_pool *pool, bm_view square, bool lower,
                                     bm_error *err) {
    bm_int16_square *to = aligned_alloc(sizeof(bm_int16_pairs), (size_t)bm_int16_square_bytes(square.rows, lower));
    if (!to) {
        bm_error_set(err, BITMILL_ERROR_MEMORY, "out of memory for a matrix product");
        return NULL;
    }
    *to = (bm_int16_square){square.rows, lower, variant};
    bm_pool_share(pool, bm_ceil_div(square.rows, DEPTH), 1, pack_slabs, &(squaring){square, to});
    return to;
}

bool bm_int16_multiply_square(bm_view a, const bm_int16_square *square, int64_t row, int64_t col, bm_view out,
                              bm_error *err) {
    bm_int16_pairs *memory = allocate(vectors_for(out.rows, pitch_for(DEPTH)));
    if (!memory)
        return bm_fail(err, BITMILL_ERROR_MEMORY, "out of memory for a matrix product");
    const bm_int16_lines left = packed_at(memory, out.rows, pitch_for(DEPTH));
    for (int64_t done = 0, count = 0; done < a.cols; done += count) {
        const int64_t within = (row + done) % DEPTH;
        count = bm_min(DEPTH - within, a.cols - done);
        bm_int16_product p = {left, slab_of(square, (row + done) / DEPTH), bm_ceil_div(count, 2), 1, done ? 1 : 0, out};
        p.right.panels += col / LANES * p.right.pitch + within / 2;
        p.right.scales += col;
        pack(square->variant, bm_view_cols(a, done, count), &left);
        for (int64_t top = 0; top < out.rows; top += LANES)
            LOOPS[square->variant]->multiply_panel(&p, top, out.cols);
    }
    free(memory);
    return true;
}
