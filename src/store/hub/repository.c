#include "store/hub/repository.h"

#include "base/sizes.h"
#include "store/hub/sha256.h"

#include <stdlib.h>
#include <sys/stat.h>

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum { LONGEST_PART = 96, COMMIT_DIGITS = 40, MOST_PAGES = 1000, FIRST_CONTACT_RETRIES = 3 };

static bool is_hex(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

/* The length of an owner's or a model's name at the start of `text`, or 0. */
static size_t name_length(const char *text) {
    size_t length = strspn(text, ALPHANUMERIC "_-.");
    for (size_t i = 0; i < length; i++)
        if (strchr("-.", text[i]) && (i == 0 || i + 1 == length || text[i + 1] == text[i]))
            return 0;
    return length <= LONGEST_PART ? length : 0;
}

bool bm_is_hub_name(const char *path) {
    size_t owner = name_length(path), model = owner && path[owner] == '/' ? name_length(path + owner + 1) : 0;
    if (!model || bm_ends_with(path, ".safetensors") || bm_ends_with(path, ".json"))
        return false;
    const char *rest = path + owner + 1 + model;
    return !*rest || (*rest == '@' && bm_path_is_contained(rest + 1));
}

/* curl_easy_escape cannot keep a path's slashes, and a loop around it is longer than this. */
static void append_escaped(bm_text *url, const char *text, const char *kept) {
    for (; *text; text++)
        bm_text_format(url, strchr(kept, *text) ? "%c" : "%%%02X", (unsigned char)*text);
}

static const char *kind_of(const bm_repository *repository) {
    return repository->settings.is_data_set ? "datasets" : "models";
}

/* ---- The cache, as huggingface_hub lays it out ---- */

static bool has_size(const bm_text *path, int64_t size) {
    struct stat status;
    return !path->failed && stat(path->data, &status) == 0 && S_ISREG(status.st_mode) && status.st_size == size;
}

bool bm_repository_cached(const bm_repository *repository, const bm_hub_file *file, bm_text *path) {
    if (!repository->entry)
        return false;
    bm_text_format(path, "%s/%s", repository->snapshot, file->name);
    if (has_size(path, file->remote.size))
        return true;
    bm_text_clear(path);
    if (!file->blob)
        return false;
    bm_text_format(path, "%s/blobs/%s", repository->entry, file->blob); /* from another commit */
    return has_size(path, file->remote.size);
}

static bool pin(bm_repository *repository, const char *commit, bm_error *err) {
    bm_arena *arena = &repository->arena;
    return (repository->commit = bm_arena_copy(arena, commit, err)) &&
           (!repository->entry ||
            (repository->snapshot = bm_arena_format(arena, err, "%s/snapshots/%s", repository->entry, commit)));
}

/* Pins the commit that the cache has for the revision. False if it has none. */
static bool pin_cached(bm_repository *repository) {
    if (!repository->entry)
        return false;
    bm_error ignored;
    bm_text saved = {0};
    const char *commit = repository->revision;
    const char *path = bm_arena_format(&repository->arena, &ignored, "%s/refs/%s", repository->entry, commit);
    if (!is_hex(commit, COMMIT_DIGITS) && path && bm_read_file(path, BM_KIB, &saved, &ignored) && saved.data) {
        saved.data[strcspn(saved.data, " \r\n")] = '\0';
        commit = saved.data;
    }
    bool found = is_hex(commit, COMMIT_DIGITS) && pin(repository, commit, &ignored) &&
                 bm_path_kind_of(repository->snapshot) == BM_PATH_FOLDER;
    bm_text_free(&saved);
    return found;
}

/* ---- The hub's API ---- */

static bm_json *get_json(bm_repository *repository, const bm_text *url, int64_t retries, bm_text *next_page,
                         bm_error *err) {
    bm_text text = {0};
    bm_json *json = NULL;
    if (bm_text_check(url, err) && bm_client_get(repository->client, url->data, retries, &text, next_page, err)) {
        json = bm_json_parse(bm_text_string(&text), text.length, "the hub's answer", err);
        if (!json && err->status == BITMILL_ERROR_INPUT)
            err->status = BITMILL_ERROR_IO; /* as from the sign-in page of a network */
    }
    bm_text_free(&text);
    return json;
}

static bool pin_from_hub(bm_repository *repository, int64_t retries, bm_error *err) {
    bm_text url = {0};
    bm_text_format(&url, "%s/api/%s/%s/revision/", repository->settings.endpoint, kind_of(repository),
                   repository->name);
    append_escaped(&url, repository->revision, ALPHANUMERIC "_-.~");
    bm_json *answer = get_json(repository, &url, retries, NULL, err);
    const char *commit = bm_json_get_string(answer, "sha");
    bool ok = answer &&
              (is_hex(commit, COMMIT_DIGITS) || bm_fail(err, BITMILL_ERROR_IO, "the hub's answer names no commit")) &&
              (!is_hex(repository->revision, COMMIT_DIGITS) || bm_equal(commit, repository->revision) ||
               bm_fail(err, BITMILL_ERROR_INPUT, "the hub answers with another commit, %s", commit)) &&
              pin(repository, commit, err);
    bm_json_free(answer);
    bm_text_free(&url);
    return ok;
}

static bool add_file(bm_repository *repository, const bm_json *entry, bm_error *err) {
    const char *name = bm_json_get_string(entry, "path");
    const bm_json *large = bm_json_get(entry, "lfs");
    int64_t size = bm_json_get_integer(large ? large : entry, "size", -1);
    if (!name || size < 0 || size > BM_GIB << 20)
        return bm_fail(err, BITMILL_ERROR_INPUT, "the hub lists a file without a name or a sound size");
    if (!bm_path_is_contained(name))
        return bm_fail(err, BITMILL_ERROR_INPUT, "the hub lists a file '%.300s', which leaves the model's folder",
                       name);
    if (bm_repository_find(repository, name))
        return bm_fail(err, BITMILL_ERROR_INPUT, "the hub lists the file '%.300s' twice", name);
    bm_arena *arena = &repository->arena;
    bm_hub_file *file = BM_PUSH(&repository->files, err);
    if (!file || !(file->name = bm_arena_copy(arena, name, err)))
        return false;
    const char *blob = bm_json_get_string(large ? large : entry, "oid");
    if (is_hex(blob, large ? BM_SHA256_DIGITS : COMMIT_DIGITS) && !(file->blob = bm_arena_copy(arena, blob, err)))
        return false;
    file->has_sha256 = large && file->blob;

    bm_text url = {0};
    bm_text_format(&url, "%s/%s%s/resolve/%s/", repository->settings.endpoint,
                   repository->settings.is_data_set ? "datasets/" : "", repository->name, repository->commit);
    append_escaped(&url, name, ALPHANUMERIC "_-.~/");
    file->remote = (bm_remote){.client = repository->client, .commit = repository->commit, .size = size};
    file->remote.url = bm_text_check(&url, err) ? bm_arena_copy(arena, url.data, err) : NULL;
    bm_text_free(&url);
    return file->remote.url && bm_map_put(&repository->by_name, file->name, (int64_t)repository->files.count - 1, err);
}

static bool add_page(bm_repository *repository, const bm_json *page, bm_error *err) {
    if (bm_json_type_of(page) != BM_JSON_ARRAY)
        return bm_fail(err, BITMILL_ERROR_IO, "the hub's answer is no list of files");
    for (size_t i = 0; i < bm_json_count(page); i++)
        if (bm_equal(bm_json_get_string(bm_json_at(page, i), "type"), "file") &&
            !add_file(repository, bm_json_at(page, i), err))
            return false;
    return true;
}

static bool list_files(bm_repository *repository, bm_error *err) {
    bm_text url = {0};
    bm_text_format(&url, "%s/api/%s/%s/tree/%s?recursive=true&expand=false", repository->settings.endpoint,
                   kind_of(repository), repository->name, repository->commit);
    bool ok = bm_text_check(&url, err);
    for (int pages = 1; ok && url.length; pages++) {
        bm_text next = {0};
        bm_json *page = get_json(repository, &url, repository->settings.retries, &next, err);
        ok = page && add_page(repository, page, err) &&
             (pages < MOST_PAGES || bm_fail(err, BITMILL_ERROR_INPUT, "its files fill over %d pages", MOST_PAGES));
        bm_json_free(page);
        bm_text_free(&url);
        url = next;
    }
    bm_text_free(&url);
    return ok;
}

/* ---- Opening ---- */

static bool read_name(bm_repository *repository, const char *path, bm_error *err) {
    bm_arena *arena = &repository->arena;
    size_t length = strcspn(path, "@"), owner = strcspn(path, "/");
    const char *cache = repository->settings.cache;
    return (repository->name = bm_arena_copy_prefix(arena, path, length, err)) &&
           (repository->revision = bm_arena_copy(arena, path[length] ? path + length + 1 : "main", err)) &&
           (!cache || (repository->entry = bm_arena_format(arena, err, "%s/%s--%.*s--%s", cache, kind_of(repository),
                                                           (int)owner, path, repository->name + owner + 1)));
}

/* A public model needs no token, so one that has expired is dropped. Otherwise `err` keeps the hub's word on it. */
static bool pin_without_token(bm_repository *repository, int64_t retries, bm_error *err) {
    if (!bm_client_token_was_refused(repository->client))
        return false;
    bm_error second;
    repository->settings.token = NULL;
    if (!pin_from_hub(repository, retries, &second))
        return false;
    bm_note(repository->observer, "%s: %s. Going on without it", repository->name, err->message);
    return true;
}

static bool reach(bm_repository *repository, bm_error *err) {
    bool cached = pin_cached(repository);
    if (repository->settings.offline)
        return cached || bm_fail(err, BITMILL_ERROR_INPUT,
                                 "no such folder or file, and not in the Hugging Face cache; HF_HUB_OFFLINE is set");
    repository->client = bm_client_new(&repository->settings, repository->observer, err);
    if (!repository->client)
        return false;
    /* The name may be a mistyped path on a machine with no network, so the first request gives up early. */
    int64_t retries = bm_min(repository->settings.retries, FIRST_CONTACT_RETRIES);
    if (pin_from_hub(repository, retries, err) || pin_without_token(repository, retries, err))
        return list_files(repository, err);
    if (err->status != BITMILL_ERROR_IO)
        return false;
    if (!cached)
        return bm_fail_within(err, "%s",
                              repository->settings.is_data_set ? "as a data set on the hub"
                                                               : "no such folder or file, and as a model on the hub");
    bm_warn(repository->observer, "%s: %s; using commit %.12s from the cache", repository->name, err->message,
            repository->commit);
    bm_client_free(repository->client);
    repository->client = NULL;
    return true;
}

static bm_repository *open_repository(const char *path, bool is_data_set, bm_observer *observer, bm_error *err) {
    bm_repository *repository = bm_allocate_zeroed(1, sizeof *repository, err);
    if (!repository)
        return NULL;
    repository->observer = observer;
    bool ok = bm_hub_settings_read(&repository->settings, &repository->arena, err);
    repository->settings.is_data_set = is_data_set;
    if (ok && read_name(repository, path, err) && reach(repository, err))
        return repository;
    bm_error_prefix(err, "%s", path);
    bm_repository_close(repository);
    return NULL;
}

bm_repository *bm_repository_open(const char *path, bm_observer *observer, bm_error *err) {
    return open_repository(path, false, observer, err);
}

bm_repository *bm_repository_open_data_set(const char *path, bm_observer *observer, bm_error *err) {
    return open_repository(path, true, observer, err);
}

void bm_repository_close(bm_repository *repository) {
    if (!repository)
        return;
    bm_client_free(repository->client);
    for (size_t i = 0; i < repository->files.count; i++)
        bm_text_free(&repository->files.items[i].remote.location);
    free(repository->files.items);
    bm_map_free(&repository->by_name);
    bm_arena_free(&repository->arena);
    free(repository);
}

bm_hub_file *bm_repository_find(const bm_repository *repository, const char *name) {
    int64_t position = bm_map_get(&repository->by_name, name);
    return position < 0 ? NULL : &repository->files.items[position];
}
