#include "store/hub/libcurl.h"

#include "base/cap.h"
#include "base/sizes.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#define RESIDENT_BYTES (7 * BM_MIB) /* its libraries, and the system's certificates */

static bm_curl curl;
static atomic_bool has_curl;

static const struct {
    const char *name;
    void *address; /* of the pointer to fill */
} SYMBOLS[] = {
    {"curl_global_init", &curl.global_init},  {"curl_easy_init", &curl.init},
    {"curl_easy_cleanup", &curl.cleanup},     {"curl_easy_reset", &curl.reset},
    {"curl_easy_setopt", &curl.set},          {"curl_easy_perform", &curl.perform},
    {"curl_easy_getinfo", &curl.info},        {"curl_easy_strerror", &curl.describe},
    {"curl_slist_append", &curl.list_append}, {"curl_slist_free_all", &curl.list_free},
};

/* Takes the first file that has every symbol. It stays loaded. */
static void load_curl(void) {
    static const char *const FILES[] = {"libcurl.so.4", "libcurl-gnutls.so.4", "libcurl.4.dylib", BM_CURL_PATH};
    void *found = NULL;
    for (size_t i = 0; !found && i < BM_COUNT(FILES); i++) {
        void *library = found = dlopen(FILES[i], RTLD_LAZY | RTLD_LOCAL);
        for (size_t k = 0; found && k < BM_COUNT(SYMBOLS); k++) {
            found = dlsym(library, SYMBOLS[k].name);
            memcpy(SYMBOLS[k].address, &found, sizeof found);
        }
    }
    has_curl = found && curl.global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
}

const bm_curl *bm_curl_load(bm_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!has_curl && !bm_cap_take(RESIDENT_BYTES)) {
        bm_fail_memory(err);
        return NULL;
    }
    pthread_once(&once, load_curl);
    if (!has_curl)
        bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "reading from a hub needs libcurl; install it (Debian: libcurl4)");
    return has_curl ? &curl : NULL;
}
