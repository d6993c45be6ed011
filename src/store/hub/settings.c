#include "store/hub/settings.h"

#include "base/file.h"
#include "base/quantity.h"
#include "base/sizes.h"

#include <stdlib.h>
#include <strings.h>

enum { DEFAULT_RETRIES = 7, DEFAULT_TIMEOUT = 30, LONGEST_TOKEN = 16384 };

static const char NAME_LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";

/* The first of these variables that is set and not empty. huggingface_hub 2.8 still heeds the older names, and we must
 * agree with it on the token, the cache and being offline. */
#define FIRST_SET(...) first_set((const char *const[]){__VA_ARGS__, NULL})

static const char *first_set(const char *const *names) {
    for (; *names; names++) {
        const char *value = getenv(*names);
        if (value && *value)
            return value;
    }
    return NULL;
}

static bool is_on(const char *value) {
    static const char *const TRUTHS[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < BM_COUNT(TRUTHS); i++)
        if (strcasecmp(value, TRUTHS[i]) == 0)
            return true;
    return false;
}

static bool copy(const char **to, const char *value, bm_arena *arena, bm_error *err) {
    return !value || (*to = bm_arena_copy(arena, value, err));
}

/* $NAME and ${NAME} become their values, as in Python's os.path.expandvars. One that is not set stays as it is. */
static const char *expand_variables(const char *text, bm_arena *arena, bm_error *err) {
    bm_text expanded = {0};
    const char *name = "";
    while (name && *text) {
        size_t braces = bm_starts_with(text, "${"), length = *text == '$' ? strspn(text + 1 + braces, NAME_LETTERS) : 0;
        bool whole = length && (!braces || text[2 + length] == '}');
        name = whole ? bm_arena_copy_prefix(arena, text + 1 + braces, length, err) : "";
        const char *value = whole && name ? getenv(name) : NULL;
        bm_text_append_bytes(&expanded, value ? value : text, value ? strlen(value) : 1);
        text += value ? 1 + length + 2 * braces : 1;
    }
    const char *path =
        name && bm_text_check(&expanded, err) ? bm_arena_copy(arena, bm_text_string(&expanded), err) : NULL;
    bm_text_free(&expanded);
    return path;
}

/* `given` with variables and a leading ~ expanded, or else `name` within `folder`, or else NULL. */
static bool choose_path(const char **path, const char *given, const char *folder, const char *name, bm_arena *arena,
                        bm_error *err) {
    if (!given)
        return !folder || (*path = bm_path_join(arena, folder, name, err));
    if (FIRST_SET("HOME") && (bm_equal(given, "~") || bm_starts_with(given, "~/")))
        given = bm_arena_format(arena, err, "${HOME}%s", given + 1);
    return given && (*path = expand_variables(given, arena, err));
}

static bool take_token(bm_hub_settings *settings, const char *text, const char *origin, bm_arena *arena,
                       bm_error *err) {
    static const char SPACE[] = " \t\r\n";
    text += strspn(text, SPACE);
    size_t length = 0;
    while (text[length] > ' ' && text[length] <= '~')
        length++;
    if (text[length + strspn(text + length, SPACE)])
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: expected a token, which is one word; run `hf auth login`",
                       origin);
    return !length || (settings->token = bm_arena_copy_prefix(arena, text, length, err));
}

static bool read_token(bm_hub_settings *settings, const char *path, bm_arena *arena, bm_error *err) {
    const char *given = FIRST_SET("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (is_on(getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")) || settings->offline)
        return true;
    if (given)
        return take_token(settings, given, "HF_TOKEN", arena, err);
    if (!path || bm_path_kind_of(path) != BM_PATH_FILE)
        return true;
    bm_text text = {0};
    bool ok =
        bm_read_file(path, LONGEST_TOKEN, &text, err) && take_token(settings, bm_text_string(&text), path, arena, err);
    bm_text_free(&text);
    return ok;
}

static bool read_endpoint(bm_hub_settings *settings, bm_arena *arena, bm_error *err) {
    const char *endpoint = FIRST_SET("HF_ENDPOINT");
    endpoint = endpoint ? endpoint : "https://huggingface.co";
    if (!bm_starts_with(endpoint, "https://") && !bm_starts_with(endpoint, "http://"))
        return bm_fail(err, BITMILL_ERROR_USAGE, "HF_ENDPOINT must start with https:// or http://");
    size_t length = strlen(endpoint), scheme = strcspn(endpoint, ":") + strlen("://");
    while (length > scheme && endpoint[length - 1] == '/')
        length--;
    return (settings->endpoint = bm_arena_copy_prefix(arena, endpoint, length, err));
}

static bool read_limits(bm_hub_settings *settings, bm_error *err) {
    const char *timeout = FIRST_SET("HF_HUB_DOWNLOAD_TIMEOUT"), *retries = FIRST_SET("BITMILL_HUB_RETRIES");
    if (timeout && !bm_equal(timeout, "0") && !bm_parse_positive(timeout, &settings->timeout, err))
        return bm_fail_within(err, "HF_HUB_DOWNLOAD_TIMEOUT");
    if (retries && !bm_parse_integer(retries, 0, 100000, &settings->retries, err))
        return bm_fail_within(err, "BITMILL_HUB_RETRIES");
    return true;
}

bool bm_hub_settings_read(bm_hub_settings *settings, bm_arena *arena, bm_error *err) {
    *settings = (bm_hub_settings){.offline = is_on(FIRST_SET("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
                                  .no_links = is_on(getenv("HF_HUB_DISABLE_SYMLINKS")),
                                  .timeout = DEFAULT_TIMEOUT,
                                  .retries = DEFAULT_RETRIES};
    const char *caches = NULL, *home = NULL, *token_path = NULL;
    return choose_path(&caches, FIRST_SET("XDG_CACHE_HOME"), FIRST_SET("HOME"), ".cache", arena, err) &&
           choose_path(&home, FIRST_SET("HF_HOME"), caches, "huggingface", arena, err) &&
           choose_path(&settings->cache, FIRST_SET("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), home, "hub", arena, err) &&
           choose_path(&token_path, FIRST_SET("HF_TOKEN_PATH"), home, "token", arena, err) &&
           copy(&settings->certificate_file, FIRST_SET("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), arena,
                err) &&
           copy(&settings->certificate_folder, FIRST_SET("SSL_CERT_DIR"), arena, err) &&
           copy(&settings->plain_proxy, getenv("http_proxy") ? NULL : FIRST_SET("HTTP_PROXY"), arena, err) &&
           read_token(settings, token_path, arena, err) && read_endpoint(settings, arena, err) &&
           read_limits(settings, err);
}
