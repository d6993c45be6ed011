#include "matrix/halves.h"

#include "kernels/numbers.h"
#include "matrix/unrolled.h"

#include <string.h>

#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma")))
#else
#define TARGET
#endif

enum { LANES = BM_HALVES_LANES, HALF = LANES / 2, ROWS = 4 };

typedef uint32_t words8 __attribute__((vector_size(32)));
typedef float floats8 __attribute__((vector_size(32)));

static uint32_t *word_at(bm_halves matrix, int64_t term, int64_t col) {
    return matrix.words + term / 2 * matrix.pair_step + col / LANES * matrix.panel_step + col % LANES;
}

/* The words are written whole, since reading them first would wait for memory. */
TARGET void bm_halves_put_column(bm_halves matrix, int64_t col, const float *values, int64_t terms) {
    uint32_t *word = word_at(matrix, 0, col);
    for (int64_t term = 0; term < terms; term += 2, word += matrix.pair_step)
        *word = bm_to_bf16(values[term]) | (term + 1 < terms ? (uint32_t)bm_to_bf16(values[term + 1]) << 16 : 0);
}

TARGET void bm_halves_put_term(bm_halves matrix, int64_t term, const float *values, int64_t cols) {
    for (int64_t first = 0; first < cols; first += LANES) {
        uint32_t *line = word_at(matrix, term, first);
        const int count = (int)bm_min(LANES, cols - first), shift = term % 2 ? 16 : 0;
        for (int i = 0; i < count; i++)
            line[i] = (shift ? line[i] : 0) | (uint32_t)bm_to_bf16(values[first + i]) << shift;
    }
}

/* `rows` by one line's columns. */
static inline __attribute__((always_inline)) TARGET void multiply_patch(bm_view a, const uint32_t *line, int64_t step,
                                                                        bm_view out, uintptr_t ahead, const int rows) {
    floats8 sums[ROWS][2];
    UNROLLED(int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (floats8){0};
    for (int64_t term = 0; term < a.cols; term += 2, line += step, ahead += LANES * sizeof *line) {
        __builtin_prefetch((const void *)ahead, 0, 2); /* NOLINT(performance-no-int-to-ptr): it may pass any array */
        UNROLLED(int half = 0; half < 2; half++) {
            words8 pairs;
            memcpy(&pairs, line + half * HALF, sizeof pairs);
            const floats8 even = (floats8)(pairs << 16), odd = (floats8)(pairs & 0xffff0000);
            UNROLLED(int r = 0; r < rows; r++) {
                sums[r][half] += even * a.data[r * a.stride + term];
                sums[r][half] += odd * a.data[r * a.stride + term + 1];
            }
        }
    }
    UNROLLED(int i = 0; i < 2 * rows; i++) {
        const floats8 sum = sums[i / 2][i % 2];
        memcpy(out.data + i / 2 * out.stride + i % 2 * HALF, &sum, sizeof sum);
    }
}

TARGET void bm_halves_multiply(bm_view a, bm_halves matrix, bm_view out, const uint32_t *ahead) {
    for (int64_t col = 0; col < out.cols; col += LANES)
        for (int64_t row = 0; row < a.rows; row += ROWS) {
            const bm_view some = bm_view_rows(a, row, bm_min(ROWS, a.rows - row));
            const bm_view to = bm_view_part(out, row, some.rows, col, LANES);
            const uint32_t *line = word_at(matrix, 0, col);
            const uintptr_t next = (uintptr_t)ahead + (size_t)(col * a.cols / 2) * sizeof *ahead;
            UNROLLED(int rows = 1; rows <= ROWS; rows++) {
                if (rows == some.rows)
                    multiply_patch(some, line, matrix.pair_step, to, next, rows);
            }
        }
}
