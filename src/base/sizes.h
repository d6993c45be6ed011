/* Arithmetic on sizes. Counts from a file go through the checked forms once, at the door; later code may trust them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define BM_COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define BM_KIB ((int64_t)1 << 10)
#define BM_MIB ((int64_t)1 << 20)
#define BM_GIB ((int64_t)1 << 30)

static inline bool bm_checked_add(int64_t a, int64_t b, int64_t *sum) {
    return !__builtin_add_overflow(a, b, sum);
}

static inline bool bm_checked_multiply(int64_t a, int64_t b, int64_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}

static inline int64_t bm_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t bm_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t bm_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t bm_round_up(int64_t a, int64_t multiple) {
    return bm_ceil_div(a, multiple) * multiple;
}

static inline int64_t bm_round_down(int64_t a, int64_t multiple) {
    return a / multiple * multiple;
}
