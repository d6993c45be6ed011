/* A *panel* holds PANEL rows of the matrix: their scales, and then [2][quads of columns][HALF][QUAD] codes, each with
 * BIAS added. Both operands are filled up with zeros.
 *
 * Without VNNI, products are summed in 16 bits. A *strand* is the first two terms of each quad in a group, or the last
 * two. Inputs have only 7 bits, so that a pair's sum does not saturate. A strand's sum wraps around, but comes out
 * right once the BIAS is taken back: by Cauchy and Schwarz it fits, since no strand is longer than its limit below. */
#include "matrix/int8.h"

#include "base/sizes.h"
#include "matrix/unrolled.h"

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#define BASE __attribute__((target("avx2,fma")))
enum { BIAS = 128 }; /* its instructions take one factor unsigned */
#else
#define BASE
enum { BIAS = 0 };
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum { QUAD = 4, GROUP = 64, PANEL = 32, HALF = 16, LINE_BYTES = 64, TASK_PRODUCTS = 4 << 20, TASK_INPUTS = 1 << 16 };

/* The largest code, and the longest strand before rounding, which adds less than 3 to it. */
typedef struct {
    float top, length;
} limits;

static const limits WEIGHT_LIMITS = {127, 208}, INPUT_LIMITS = {63, 152};

typedef struct {
    int32_t quads[GROUP / QUAD];
    int32_t start;          /* of a sum of products: it takes back the BIAS of each code */
    uint32_t strand_starts; /* the same for each strand, in 16 bits */
    float scale;
} input_group;

static int64_t half_words(int64_t cols) {
    return HALF * bm_round_up(cols, GROUP) / QUAD;
}

static int64_t panel_floats(int64_t cols) {
    return PANEL + 2 * half_words(cols);
}

int64_t bm_int8_matrix_floats(int64_t rows, int64_t cols) {
    return bm_ceil_div(rows, PANEL) * panel_floats(cols);
}

int64_t bm_int8_scratch_floats(int64_t rows, int64_t cols) {
    return rows * bm_ceil_div(cols, GROUP) * (int64_t)(sizeof(input_group) / sizeof(float));
}

bm_int8_variant bm_int8_best(void) {
#ifdef __x86_64__
    return !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ? BM_INT8_NONE
           : !__builtin_cpu_supports("avx512bw")                             ? BM_INT8_BASE
           : !__builtin_cpu_supports("avx512vnni")                           ? BM_INT8_AVX512
                                                                             : BM_INT8_VNNI;
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? BM_INT8_BASE : BM_INT8_NONE;
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
    return BM_INT8_BASE;
#else
    return BM_INT8_NONE;
#endif
}

/* ---- Rounding ---- */

/* The GROUP values from `first`; those of a short last group are copied to `padded`. */
static const float *group_at(const float *row, int64_t cols, int64_t first, float padded[GROUP]) {
    if (first + GROUP <= cols)
        return row + first;
    memset(padded, 0, GROUP * sizeof *padded);
    return memcpy(padded, row + first, (size_t)(cols - first) * sizeof *padded);
}

/* The least scale that keeps a group within limits, and its largest value exact. It is never so small that its inverse
 * overflows. Compared as integers, a NaN is the largest magnitude. */
BASE static inline float scale_of(const float *values, limits within) {
    enum { LANES = 2 * QUAD };
    int32_t most = 0;
    for (int i = 0; i < GROUP; i++) {
        int32_t bits = 0;
        memcpy(&bits, &values[i], sizeof bits);
        most = (bits & INT32_MAX) > most ? bits & INT32_MAX : most;
    }
    float peak = 0;
    memcpy(&peak, &most, sizeof peak);
    peak = peak < 1e-30F ? 1e-30F : peak;
    typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));
    lanes squares = {0};
    UNROLLED(int i = 0; i < GROUP; i += LANES) {
        lanes shares;
        memcpy(&shares, values + i, sizeof shares);
        shares *= 1 / peak;
        squares += shares * shares;
    }
    const float first = squares[0] + squares[1] + (squares[4] + squares[5]);
    const float second = squares[2] + squares[3] + (squares[6] + squares[7]);
    const float code = within.length / sqrtf(first > second ? first : second);
    return peak / (code < within.top ? floorf(code) : within.top);
}

/* Adding 1.5 · 2^23 leaves the nearest integer in a float's lowest bits. */
BASE static inline void encode(const float *values, float scale, int32_t quads[GROUP / QUAD]) {
    const float factor = 1 / scale;
    int8_t codes[GROUP];
    for (int i = 0; i < GROUP; i++) {
        const float shifted = values[i] * factor + 0x1.8p23F;
        int32_t bits = 0;
        memcpy(&bits, &shifted, sizeof bits);
        codes[i] = (int8_t)bits;
    }
    memcpy(quads, codes, sizeof codes);
}

typedef struct {
    bm_view matrix;
    float *packed;
} packing;

/* The rows that fill up the last panel repeat the last. */
BASE static void pack_rows(void *context, int64_t first, int64_t end) {
    const packing *work = context;
    const int64_t cols = work->matrix.cols;
    float padded[GROUP];
    for (int64_t row = first; row < end; row++) {
        const float *values = bm_view_at(work->matrix, bm_min(row, work->matrix.rows - 1), 0);
        float *to = work->packed + row / PANEL * panel_floats(cols) + row % PANEL;
        int32_t quads[GROUP / QUAD];
        float scale = 0;
        for (int64_t col = 0; col < cols; col += GROUP) {
            const float least = scale_of(group_at(values, cols, col, padded), WEIGHT_LIMITS);
            scale = least > scale || isnan(least) ? least : scale;
        }
        *to = scale;
        to += PANEL + row % PANEL / HALF * (half_words(cols) - HALF);
        for (int64_t col = 0; col < cols; col += GROUP) {
            encode(group_at(values, cols, col, padded), scale, quads);
            for (int i = 0; i < GROUP / QUAD; i++, to += HALF)
                memcpy(to, &(uint32_t){(uint32_t)quads[i] ^ BIAS * 0x01010101U}, sizeof *to);
        }
    }
}

void bm_int8_pack(bm_pool *pool, bm_view matrix, float *packed) {
    bm_pool_share(pool, bm_round_up(matrix.rows, PANEL), 4 * PANEL, pack_rows, &(packing){matrix, packed});
}

/* ---- Multiplying ---- */

typedef struct {
    bm_int8_variant variant;
    float alpha;
    bm_view x, out;
    const float *packed;
    bool adding;
    input_group *inputs; /* [rows][groups] */
    int64_t groups;
} product;

typedef struct {
    int64_t first; /* of the matrix's rows */
    const float *scales;
    const uint8_t *codes;
    const char *next, *next_end; /* the panel after it, which is empty for the last */
} panel;

/* With the top bit of each byte flipped, codes are positive, and both strands are summed in one word. */
BASE static inline void set_starts(input_group *group) {
    enum { EXCESS = 128 * GROUP / 2 };
    typedef uint32_t words __attribute__((vector_size(16)));
    words lanes = {0};
    UNROLLED(int i = 0; i < GROUP / QUAD; i += 4) {
        words codes;
        memcpy(&codes, group->quads + i, sizeof codes);
        codes ^= 0x80808080U;
        lanes += (codes & 0x00ff00ff) + (codes >> 8 & 0x00ff00ff);
    }
    const uint32_t sums = lanes[0] + lanes[1] + lanes[2] + lanes[3];
    const int32_t first = -BIAS * ((int32_t)(sums & 0xffff) - EXCESS),
                  second = -BIAS * ((int32_t)(sums >> 16) - EXCESS);
    group->start = first + second;
    group->strand_starts = (uint16_t)first | (uint32_t)second << 16;
}

/* In two rounds, so that one group need not wait for its scale. */
BASE static void round_inputs(void *context, int64_t first, int64_t end) {
    const product *p = context;
    float padded[GROUP];
    for (int64_t row = first; row < end; row++) {
        const float *values = bm_view_at(p->x, row, 0);
        input_group *to = &p->inputs[row * p->groups];
        for (int64_t group = 0; group < p->groups; group++)
            to[group].scale = scale_of(group_at(values, p->x.cols, group * GROUP, padded), INPUT_LIMITS);
        for (int64_t group = 0; group < p->groups; group++) {
            encode(group_at(values, p->x.cols, group * GROUP, padded), to[group].scale, to[group].quads);
            set_starts(&to[group]);
        }
    }
}

typedef void panel_work(const product *p, panel at);

#ifdef __x86_64__

typedef int32_t ints8 __attribute__((vector_size(32)));
typedef float floats8 __attribute__((vector_size(32)));
typedef int32_t ints16 __attribute__((vector_size(64)));
typedef float floats16 __attribute__((vector_size(64)));

/* In assembly, since GCC reorders and copies the sums until some spill. */
#define ADD_TO_STRANDS(sums, weights, inputs)                         \
    do {                                                              \
        INTS products;                                                \
        __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" \
                         : "+v"(sums), "=&v"(products)                \
                         : "v"(weights), "v"(inputs));                \
    } while (0)

#define ROWS 6
#define LANES 8
#define INTS ints8
#define FLOATS floats8
#define ADD_SCALED(totals, values, scale) _mm256_fmadd_ps(values, _mm256_set1_ps(scale), totals)
#define NAME(name) name##_base
#define TARGET BASE
#define ADD_QUADS ADD_TO_STRANDS
#define START(group) (int32_t)(group).strand_starts
#define TOTAL(sums) (ints8) _mm256_madd_epi16((__m256i)(sums), _mm256_set1_epi16(1))
#include "matrix/int8_patch.h"
#undef ROWS
#undef LANES
#undef INTS
#undef FLOATS
#undef ADD_SCALED

#define ROWS 8
#define LANES 16
#define INTS ints16
#define FLOATS floats16
#define ADD_SCALED(totals, values, scale) _mm512_fmadd_ps(values, _mm512_set1_ps(scale), totals)
#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define ADD_QUADS ADD_TO_STRANDS
#define START(group) (int32_t)(group).strand_starts
#define TOTAL(sums) (ints16) _mm512_madd_epi16((__m512i)(sums), _mm512_set1_epi16(1))
#include "matrix/int8_patch.h"

#define NAME(name) name##_vnni
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
/* In assembly, since GCC copies every sum to another register around the intrinsic. */
#define ADD_QUADS(sums, weights, inputs) __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs))
#include "matrix/int8_patch.h"

static panel_work *const VARIANTS[] = {NULL, panel_base, panel_avx512, panel_vnni};

#elif defined(__aarch64__)

#include <arm_neon.h>

typedef int32_t ints4 __attribute__((vector_size(16)));
typedef float floats4 __attribute__((vector_size(16)));

#define ROWS 8
#define LANES 4
#define INTS ints4
#define FLOATS floats4
#define ADD_SCALED vfmaq_n_f32
#define NAME(name) name##_base
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
/* In assembly, since older compilers declare the intrinsic only where the whole file is built for it. */
#define ADD_QUADS(sums, weights, inputs) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(inputs))
#include "matrix/int8_patch.h"

static panel_work *const VARIANTS[] = {NULL, panel_base};

#else

static panel_work *const VARIANTS[] = {NULL};

#endif

static void multiply_panels(void *context, int64_t first, int64_t end) {
    const product *p = context;
    const int64_t floats = panel_floats(p->x.cols);
    for (int64_t i = first; i < end; i++) {
        const float *start = p->packed + i * floats, *next = start + floats;
        VARIANTS[p->variant](p, (panel){i * PANEL, start, (const uint8_t *)(start + PANEL), (const char *)next,
                                        (const char *)(next + ((i + 1) * PANEL < p->out.cols ? floats : 0))});
    }
}

/* With few rows the time goes into reading the matrix, which is as long as multiplying by 16. */
void bm_int8_multiply(bm_int8_variant variant, bm_pool *pool, float alpha, bm_view x, const float *packed, bool adding,
                      bm_view out, float *scratch) {
    product p = {variant, alpha, x, out, packed, adding, (input_group *)scratch, bm_ceil_div(x.cols, GROUP)};
    if (!x.rows)
        return;
    bm_pool_share(pool, x.rows, bm_ceil_div(TASK_INPUTS, x.cols), round_inputs, &p);
    bm_pool_share(pool, bm_ceil_div(out.cols, PANEL), bm_ceil_div(TASK_PRODUCTS, bm_max(x.rows, 16) * x.cols * PANEL),
                  multiply_panels, &p);
}
