/* The routines that we take from the system's BLAS and LAPACK. Only this folder includes it. */
#pragma once

#include <stddef.h>

#ifdef __APPLE__
#define ACCELERATE_NEW_LAPACK /* the older declarations, of the same types, are deprecated */
#include <Accelerate/Accelerate.h>
#else
#include <cblas.h>
#endif

/* LAPACK's routine is Fortran's, and cblas.h does not declare it. */
typedef struct bm_blas {
    __typeof__(cblas_sgemm) *sgemm;
    __typeof__(cblas_sgemv) *sgemv;
    __typeof__(cblas_ssyrk) *ssyrk;
    __typeof__(cblas_strsm) *strsm;
    void (*spotrf)(const char *half, const int *n, float *a, const int *stride, int *info, size_t half_length);
} bm_blas;

/* Waits until the library has room for another caller. bm_algebra_load must have succeeded, and bm_blas_leave follows.
 */
const bm_blas *bm_blas_enter(void);
void bm_blas_leave(void);

/* Calls one routine. */
#define BM_BLAS(routine, ...) (bm_blas_enter()->routine(__VA_ARGS__), bm_blas_leave())
