/* libcurl and libcrypto bring some thirty libraries with them, so they are loaded when a job first needs them. */
#pragma once

#include "base/error.h"

#include <curl/curl.h>

typedef struct bm_curl {
    CURLcode (*global_init)(long flags);
    CURL *(*init)(void);
    void (*cleanup)(CURL *handle);
    void (*reset)(CURL *handle);
    CURLcode (*set)(CURL *handle, CURLoption option, ...);
    CURLcode (*perform)(CURL *handle);
    CURLcode (*info)(CURL *handle, CURLINFO what, ...);
    const char *(*describe)(CURLcode code);
    struct curl_slist *(*list_append)(struct curl_slist *list, const char *line);
    void (*list_free)(struct curl_slist *list);
    time_t (*parse_date)(const char *text, const time_t *unused);
} bm_curl;

const bm_curl *bm_curl_load(bm_error *err);

typedef struct bm_sha256 bm_sha256;

enum { BM_SHA256_DIGITS = 64 };

bm_sha256 *bm_sha256_new(bm_error *err);
void bm_sha256_add(bm_sha256 *hash, const void *data, int64_t bytes);

/* Frees the hash, and leaves its value in lower-case hexadecimal. */
void bm_sha256_finish(bm_sha256 *hash, char digits[BM_SHA256_DIGITS + 1]);
