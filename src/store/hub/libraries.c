#include "store/hub/libraries.h"

#include "base/memory.h"
#include "base/sizes.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name;
    void *address; /* of the pointer to fill */
} symbol;

/* Takes the first of `files` that has every symbol. It stays loaded. */
static bool load(const char *const *files, size_t file_count, const symbol *symbols, size_t symbol_count) {
    for (size_t i = 0; i < file_count; i++) {
        void *library = dlopen(files[i], RTLD_LAZY | RTLD_LOCAL), *found = library;
        for (size_t k = 0; found && k < symbol_count; k++) {
            found = dlsym(library, symbols[k].name);
            memcpy(symbols[k].address, &found, sizeof found);
        }
        if (found)
            return true;
    }
    return false;
}

static bm_curl curl;
static bool has_curl;

static void load_curl(void) {
    static const char *const FILES[] = {"libcurl.so.4", "libcurl-gnutls.so.4", "libcurl.4.dylib", BM_CURL_PATH};
    const symbol symbols[] = {
        {"curl_global_init", &curl.global_init},  {"curl_easy_init", &curl.init},
        {"curl_easy_cleanup", &curl.cleanup},     {"curl_easy_reset", &curl.reset},
        {"curl_easy_setopt", &curl.set},          {"curl_easy_perform", &curl.perform},
        {"curl_easy_getinfo", &curl.info},        {"curl_easy_strerror", &curl.describe},
        {"curl_slist_append", &curl.list_append}, {"curl_slist_free_all", &curl.list_free},
        {"curl_getdate", &curl.parse_date},
    };
    has_curl =
        load(FILES, BM_COUNT(FILES), symbols, BM_COUNT(symbols)) && curl.global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
}

const bm_curl *bm_curl_load(bm_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_curl);
    if (!has_curl)
        bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "reading from a hub needs libcurl; install it (Debian: libcurl4)");
    return has_curl ? &curl : NULL;
}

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

static struct {
    EVP_MD_CTX *(*new_context)(void);
    void (*free_context)(EVP_MD_CTX *context);
    const EVP_MD *(*sha256)(void);
    int (*start)(EVP_MD_CTX *context, const EVP_MD *kind, ENGINE *engine);
    int (*add)(EVP_MD_CTX *context, const void *data, size_t bytes);
    int (*finish)(EVP_MD_CTX *context, unsigned char *digest, unsigned *length);
} crypto;
static bool has_crypto;

static void load_crypto(void) {
    static const char *const FILES[] = {"libcrypto.so.3", "libcrypto.so.1.1", BM_CRYPTO_PATH};
    const symbol symbols[] = {
        {"EVP_MD_CTX_new", &crypto.new_context}, {"EVP_MD_CTX_free", &crypto.free_context},
        {"EVP_sha256", &crypto.sha256},          {"EVP_DigestInit_ex", &crypto.start},
        {"EVP_DigestUpdate", &crypto.add},       {"EVP_DigestFinal_ex", &crypto.finish},
    };
    has_crypto = load(FILES, BM_COUNT(FILES), symbols, BM_COUNT(symbols));
}

bm_sha256 *bm_sha256_new(bm_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_crypto);
    EVP_MD_CTX *context = has_crypto ? crypto.new_context() : NULL;
    if (context && crypto.start(context, crypto.sha256(), NULL))
        return (bm_sha256 *)context;
    if (context)
        crypto.free_context(context);
    bm_error_set(err, BITMILL_ERROR_UNSUPPORTED,
                 "checking a download needs OpenSSL's libcrypto; install it (Debian: libssl3)");
    return NULL;
}

void bm_sha256_add(bm_sha256 *hash, const void *data, int64_t bytes) {
    crypto.add((EVP_MD_CTX *)hash, data, (size_t)bytes);
}

void bm_sha256_finish(bm_sha256 *hash, char digits[BM_SHA256_DIGITS + 1]) {
    unsigned char digest[EVP_MAX_MD_SIZE] = {0};
    crypto.finish((EVP_MD_CTX *)hash, digest, NULL);
    spell(digest, digits);
    crypto.free_context((EVP_MD_CTX *)hash);
}

#endif
