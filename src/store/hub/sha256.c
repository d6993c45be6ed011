#include "store/hub/sha256.h"

#include "base/memory.h"
#include "base/sizes.h"

#include <stdio.h>
#include <stdlib.h>

static void spell(const unsigned char *digest, char digits[BM_SHA256_DIGITS + 1]) {
    for (size_t i = 0; i < BM_SHA256_DIGITS / 2; i++)
        snprintf(digits + 2 * i, 3, "%02x", digest[i]);
}

#ifdef __APPLE__ /* where the system has SHA-256, and ends a process that loads its libcrypto */

#include <CommonCrypto/CommonDigest.h>

struct bm_sha256 {
    CC_SHA256_CTX context;
};

bm_sha256 *bm_sha256_new(bm_error *err) {
    bm_sha256 *hash = bm_allocate(1, sizeof *hash, err);
    if (hash)
        CC_SHA256_Init(&hash->context);
    return hash;
}

void bm_sha256_add(bm_sha256 *hash, const void *data, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += BM_GIB)
        CC_SHA256_Update(&hash->context, (const char *)data + done, (CC_LONG)bm_min(bytes - done, BM_GIB));
}

void bm_sha256_finish(bm_sha256 *hash, char digits[BM_SHA256_DIGITS + 1]) {
    unsigned char digest[CC_SHA256_DIGEST_LENGTH];
    CC_SHA256_Final(digest, &hash->context);
    spell(digest, digits);
    free(hash);
}

#else

#include <openssl/evp.h>

bm_sha256 *bm_sha256_new(bm_error *err) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    if (context && EVP_DigestInit_ex(context, EVP_sha256(), NULL))
        return (bm_sha256 *)context;
    EVP_MD_CTX_free(context);
    bm_error_set(err, BITMILL_ERROR_UNSUPPORTED,
                 "OpenSSL cannot start a SHA-256 to check the download; see its openssl.cnf");
    return NULL;
}

void bm_sha256_add(bm_sha256 *hash, const void *data, int64_t bytes) {
    EVP_DigestUpdate((EVP_MD_CTX *)hash, data, (size_t)bytes);
}

void bm_sha256_finish(bm_sha256 *hash, char digits[BM_SHA256_DIGITS + 1]) {
    unsigned char digest[EVP_MAX_MD_SIZE] = {0};
    EVP_DigestFinal_ex((EVP_MD_CTX *)hash, digest, NULL);
    spell(digest, digits);
    EVP_MD_CTX_free((EVP_MD_CTX *)hash);
}

#endif
