/* SHA-256 from the system: CommonCrypto on macOS, and OpenSSL elsewhere. */
#pragma once

#include "base/error.h"

typedef struct bm_sha256 bm_sha256;

enum { BM_SHA256_DIGITS = 64 };

bm_sha256 *bm_sha256_new(bm_error *err);
void bm_sha256_add(bm_sha256 *hash, const void *data, int64_t bytes);

/* Frees the hash, and leaves its value in lower-case hexadecimal. */
void bm_sha256_finish(bm_sha256 *hash, char digits[BM_SHA256_DIGITS + 1]);
