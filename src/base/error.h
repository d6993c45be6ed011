/* How failures travel. A function that can fail takes a bm_error last and returns false or NULL after filling it. */
#pragma once

#include "bitmill.h"

#include <stdbool.h>

#define BM_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

typedef struct bm_error {
    bitmill_status status;
    char message[2048]; /* names the file, the tensor, what was expected and what to do */
} bm_error;

void bm_error_set(bm_error *err, bitmill_status status, const char *format, ...) BM_PRINTF(3);

/* Appends the text of `errno_value`. */
void bm_error_set_system(bm_error *err, int errno_value, const char *format, ...) BM_PRINTF(3);

/* Puts "<context>: " before the message, for callers that know the file or tensor that a callee did not. */
void bm_error_prefix(bm_error *err, const char *format, ...) BM_PRINTF(2);

static inline bool bm_false(void) {
    return false;
}

/* For `return bm_fail(...)`. Macros, so that compilers and analyzers see the false. */
#define bm_fail(...) (bm_error_set(__VA_ARGS__), bm_false())
#define bm_fail_system(...) (bm_error_set_system(__VA_ARGS__), bm_false())
#define bm_fail_within(...) (bm_error_prefix(__VA_ARGS__), bm_false())
#define bm_fail_memory(err) bm_fail(err, BITMILL_ERROR_MEMORY, "out of memory; close other programs or lower --memory")
