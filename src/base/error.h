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

void bm_error_set_memory(bm_error *err);

/* Much code only tries a thing, and takes any failure for a no. So a thread remembers when the system has refused it
 * memory: from then on it writes to no file, and its job fails. A pool hands its threads' shortage to its caller. */
void bm_shortage_set(bool short_of_memory);
bool bm_shortage(void);

/* The same for a question that was given up for another reason, which the job will fail with. */
void bm_shortage_blame(const char *format, ...) BM_PRINTF(1);

/* After a shortage, fails for that, whatever `err` blamed before. */
bool bm_shortage_check(bm_error *err);

static inline bool bm_false(void) {
    return false;
}

/* For `return bm_fail(...)`. Macros, so that compilers and analyzers see the false. */
#define bm_fail(...) (bm_error_set(__VA_ARGS__), bm_false())
#define bm_fail_system(...) (bm_error_set_system(__VA_ARGS__), bm_false())
#define bm_fail_within(...) (bm_error_prefix(__VA_ARGS__), bm_false())
#define bm_fail_memory(err) (bm_error_set_memory(err), bm_false())
