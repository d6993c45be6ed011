#include "store/snapshot.h"

#include "base/sizes.h"
#include "store/hub/repository.h"

/* In trees/, after the commit: our list, and huggingface_hub's. Both hold {"files": {NAME: {...}}}. */
static const char *const LIST_ENDINGS[] = {".bitmill.json", ".json"};

static const char *list_path(const bm_repository *repository, size_t list, bm_arena *arena, bm_error *err) {
    return bm_arena_format(arena, err, "%s/trees/%s%s", repository->entry, repository->commit, LIST_ENDINGS[list]);
}

void bm_snapshot_record(const bm_place *place, const bm_names *names) {
    bm_arena arena = {0};
    bm_error ignored;
    bm_text text = {0};
    bm_json *list = bm_json_new_object(), *files = bm_json_put(list, "files", bm_json_new_object());
    for (size_t i = 0; i < names->count; i++)
        bm_json_put(files, names->items[i], bm_json_new_object());
    const char *path = list_path(place->repository, 0, &arena, &ignored);
    const char *folder = path ? bm_path_parent(&arena, path, &ignored) : NULL;
    if (folder && bm_make_folder(folder, &ignored) && bm_json_write(list, (bm_json_style){0}, &text, &ignored))
        bm_replace_file(path, text.data, text.length, &ignored);
    bm_json_free(list);
    bm_text_free(&text);
    bm_arena_free(&arena);
}

/* Any code in a subfolder counts, since the config that would name it may be among the missing. */
static bool matters(const char *name, int64_t size) {
    if (strchr(name, '/'))
        return bm_ends_with(name, ".py");
    bool is_manifest = bm_ends_with(name, ".json") && !bm_ends_with(name, ".index.json");
    return *name != '.' && (is_manifest || bm_is_side_file(name, size));
}

/* Appends the names, with commas between. False if there is no list to tell by. */
static bool list_absent(const bm_store *store, bm_text *absent) {
    bm_arena arena = {0};
    bm_error ignored;
    bm_json *list = NULL;
    for (size_t i = 0; !list && i < BM_COUNT(LIST_ENDINGS); i++) {
        const char *path = list_path(store->place.repository, i, &arena, &ignored);
        list = path ? bm_json_load(path, &ignored) : NULL;
    }
    const bm_json *files = bm_json_get(list, "files");
    for (bm_json_member m = bm_json_first(files); m.key; m = bm_json_next(m))
        if (matters(m.key, bm_json_get_integer(m.value, "size", 0)) && !bm_store_has_file(store, m.key))
            bm_text_format(absent, "%s%s", absent->length ? ", " : "", m.key);
    bool known = bm_json_count(files) && !absent->failed;
    bm_json_free(list);
    bm_arena_free(&arena);
    return known;
}

void bm_snapshot_warn(const bm_store *store) {
    const bm_repository *repository = store->place.repository;
    bm_text absent = {0};
    if (list_absent(store, &absent) && absent.length)
        bm_warn(repository->observer, "%s: the cache lacks some of its files: %s", repository->name, absent.data);
    bm_text_free(&absent);
}

bool bm_snapshot_require_side_files(const bm_store *store, bm_error *err) {
    const bm_repository *repository = store->place.repository;
    if (!repository || repository->client)
        return true;
    bm_text absent = {0};
    bool known = list_absent(store, &absent), ok = repository->settings.offline || (known && !absent.length);
    if (!ok)
        bm_error_set(err, BITMILL_ERROR_IO,
                     "%s: the hub cannot be reached, and the cache %s%.1000s; try again when it can, or set "
                     "HF_HUB_OFFLINE=1 to go on with the files that are cached",
                     repository->name, known ? "lacks " : "does not say whether it holds all the model's files",
                     known ? absent.data : "");
    else if (!known)
        bm_warn(repository->observer,
                "%s: the cache does not say whether it holds all the model's files; any that were never downloaded, "
                "such as a chat template or a licence, are left out",
                repository->name);
    bm_text_free(&absent);
    return ok;
}
