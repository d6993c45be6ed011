/* The 8-bit products against sums in double precision, with no library, so that run-neon can build it for arm64.
 *
 *     neon_int8 present|absent    whether the CPU has them */
#include "matrix/int8.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { ROWS = 15, OUTPUTS = 70, COLS = 200, ROOM = 1 << 14 };

static float x[ROWS][COLS], matrix[OUTPUTS][COLS], out[ROWS][OUTPUTS], packed[ROOM], scratch[ROOM];

void bm_pool_share(bm_pool *pool, int64_t count, int64_t size, bm_chore *chore, void *context) {
    (void)pool, (void)size;
    chore(context, 0, count);
}

static void fill(float *values, int count, uint32_t state) {
    for (int i = 0; i < count; i++)
        values[i] = (float)((state = state * 1664525 + 1013904223) >> 8) / (1 << 23) - 1;
}

int main(int argc, char **argv) {
    const bool present = bm_int8_best() != BM_INT8_NONE;
    if (argc != 2 || !present || strcmp(argv[1], "present") != 0)
        return argc != 2 || present || strcmp(argv[1], "absent") != 0;
    fill((float *)x, ROWS * COLS, 1);
    fill((float *)matrix, OUTPUTS * COLS, 2);
    bm_int8_pack(NULL, bm_view_of((float *)matrix, OUTPUTS, COLS), packed);
    for (int adding = 0; adding < 2; adding++)
        bm_int8_multiply(bm_int8_best(), NULL, 0.5F, bm_view_of((float *)x, ROWS, COLS), packed, adding,
                         bm_view_of((float *)out, ROWS, OUTPUTS), scratch);
    for (int r = 0; r < ROWS; r++)
        for (int c = 0; c < OUTPUTS; c++) {
            double sum = 0;
            for (int k = 0; k < COLS; k++)
                sum += (double)x[r][k] * matrix[c][k];
            if (!(fabs(sum - out[r][c]) <= 0.025 * sqrt(COLS))) { /* 5 deviations, with steps of 1/53 and 1/44 */
                printf("row %d, column %d: %g for %g\n", r, c, out[r][c], sum);
                return 1;
            }
        }
    return 0;
}
