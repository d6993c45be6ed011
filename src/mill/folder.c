#include "mill/folder.h"

#include "base/pattern.h"
#include "base/sizes.h"

#include <stdlib.h>
#include <sys/stat.h>

static bool check_apart(bm_arena *arena, const char *folder, const bm_store *source, bm_error *err) {
    if (!source->folder)
        return true;
    const char *out = bm_path_resolve(arena, folder, err),
               *in = out ? bm_path_resolve(arena, source->folder, err) : NULL;
    if (!in)
        return false;
    bool overlaps = source->place.only ? bm_equal(out, in) : bm_path_within(out, in);
    for (size_t i = 0; !overlaps && i < source->files.count; i++) {
        const char *file = bm_path_resolve(arena, source->files.items[i].path, err);
        const char *parent = file ? bm_path_parent(arena, file, err) : NULL;
        if (!parent)
            return false;
        overlaps = bm_equal(parent, out);
    }
    return !overlaps || bm_fail(err, BITMILL_ERROR_INPUT,
                                "%s is, or lies in, the source %s, which is never written to; "
                                "choose another folder for -o",
                                folder, source->path);
}

static bool lists(const bm_names *names, const char *name) {
    for (size_t i = 0; i < names->count; i++)
        if (bm_equal(names->items[i], name))
            return true;
    return false;
}

static bool fail_not_empty(const char *folder, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s exists and is not empty; pass --force to replace it, or choose another folder", folder);
}

bool bm_folder_check(const char *folder, const bm_store *source, bool force, bm_error *err) {
    bm_arena arena = {0};
    bm_names names = {0};
    bm_path_kind kind = bm_path_kind_of(folder);
    bool ok = check_apart(&arena, folder, source, err) &&
              (kind != BM_PATH_FOLDER || bm_list_folder(&arena, folder, &names, err));
    if (ok && kind != BM_PATH_FOLDER && kind != BM_PATH_ABSENT)
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s exists and is not a folder; -o names the folder to write", folder);
    if (ok && names.count && !force && !lists(&names, BM_UNFINISHED_FILE))
        ok = fail_not_empty(folder, err);
    free(names.items);
    bm_arena_free(&arena);
    return ok;
}

bool bm_folder_check_unused(const char *folder, bm_error *err) {
    bm_arena arena = {0};
    bm_names names = {0};
    bool ok = bm_list_folder(&arena, folder, &names, err);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = bm_equal(names.items[i], BM_UNFINISHED_FILE) || bm_ends_with(names.items[i], BM_PARTIAL) ||
             fail_not_empty(folder, err);
    free(names.items);
    bm_arena_free(&arena);
    return ok;
}

static bool belongs_to_model(const char *name) {
    static const char *const GLOBS[] = {
        ("*" BM_PARTIAL), "*_config.json",           "tokenizer.*",       "*.tiktoken", "chat_template.*",    "vocab.*",
        "merges.txt",     "special_tokens_map.json", "added_tokens.json", "*.model",    "optiq/metadata.json"};
    for (size_t i = 0; i < BM_COUNT(GLOBS); i++)
        if (bm_glob_match(GLOBS[i], name))
            return true;
    return bm_is_checkpoint_file(name) &&
           (bm_ends_with(name, ".json") || bm_ends_with(name, ".safetensors") || bm_equal(name, "weights.bin"));
}

static bool add_if_file(bm_arena *arena, const char *folder, const char *name, bm_names *stale, int64_t *bytes,
                        bm_error *err) {
    const char *path = bm_path_join(arena, folder, name, err);
    struct stat status;
    if (!path || lstat(path, &status) != 0 || S_ISDIR(status.st_mode))
        return path != NULL;
    *bytes += status.st_nlink == 1 ? (int64_t)status.st_blocks * 512 : 0;
    return bm_names_add(stale, path, err);
}

bool bm_folder_list_stale(bm_arena *arena, const char *folder, bm_names *stale, int64_t *bytes, bm_error *err) {
    bm_names names = {0};
    bool ok = add_if_file(arena, folder, "config.json", stale, bytes, err) &&
              add_if_file(arena, folder, "optiq/metadata.json", stale, bytes, err) &&
              bm_list_folder(arena, folder, &names, err);
    bool aligned = lists(&names, "weights.bin");
    for (int manifests = 1; manifests >= 0; manifests--) {
        for (size_t i = 0; ok && i < names.count; i++) {
            const char *name = names.items[i];
            bool manifest = (bm_is_checkpoint_file(name) && bm_ends_with(name, ".json")) ||
                            (aligned && bm_equal(name, "manifest.json"));
            if (manifest == manifests && !bm_equal(name, "config.json") && (manifest || belongs_to_model(name)))
                ok = add_if_file(arena, folder, name, stale, bytes, err);
        }
    }
    free(names.items);
    return ok;
}
