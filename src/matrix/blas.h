/* The routines that we take from the system's BLAS and LAPACK. Only this folder includes it. */
#pragma once

#include <stddef.h>

/* CBLAS's numbers. */
enum {
    BM_ROW_MAJOR = 101,
    BM_AS_IS = 111,
    BM_TRANSPOSED = 112,
    BM_LOWER = 122,
    BM_NOT_UNIT = 131,
    BM_FROM_LEFT = 141,
    BM_FROM_RIGHT = 142
};

typedef struct bm_blas {
    void (*sgemm)(int order, int turn_a, int turn_b, int m, int n, int k, float alpha, const float *a, int a_stride,
                  const float *b, int b_stride, float beta, float *c, int c_stride);
    void (*sgemv)(int order, int turn, int m, int n, float alpha, const float *a, int a_stride, const float *x,
                  int x_step, float beta, float *y, int y_step);
    void (*ssyrk)(int order, int half, int turn, int n, int k, float alpha, const float *a, int a_stride, float beta,
                  float *c, int c_stride);
    void (*strsm)(int order, int side, int half, int turn, int unit, int m, int n, float alpha, const float *a,
                  int a_stride, float *b, int b_stride);
    void (*spotrf)(const char *half, const int *n, float *a, const int *stride, int *info, size_t half_length);
} bm_blas;

/* Waits until the library has room for another caller. bm_algebra_load must have succeeded, and bm_blas_leave follows.
 */
const bm_blas *bm_blas_enter(void);
void bm_blas_leave(void);

/* Calls one routine. */
#define BM_BLAS(routine, ...) (bm_blas_enter()->routine(__VA_ARGS__), bm_blas_leave())
