/* libcurl is loaded when a job first needs it. Linked, with the thirty libraries that it brings, it would add 4 ms and
 * 5 MiB to every command, which doubles what it takes to start (Debian 12). */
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
} bm_curl;

const bm_curl *bm_curl_load(bm_error *err);
