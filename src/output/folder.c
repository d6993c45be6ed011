#include "output/folder.h"

#include "base/sizes.h"
#include "output/older.h"
#include "store/overlay.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

static const char *const WORK_FILES[] = {BM_GRADIENTS_FILE, BM_INPUTS_FILE, BM_STREAMS_FILE, BM_TEXT_FILE,
                                         BM_TRAINING_FILE};

bool bm_remove_work_file(const char *path, bm_error *err) {
    return unlink(path) == 0 || errno == ENOENT || bm_fail_system(err, errno, "%s: cannot remove", path);
}

bool bm_folder_remove_work(const char *folder, bm_error *err) {
    bm_arena arena = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < BM_COUNT(WORK_FILES); i++) {
        const char *path = bm_path_join(&arena, folder, WORK_FILES[i], err);
        ok = path && (bm_path_kind_of(path) == BM_PATH_ABSENT || bm_remove_work_file(path, err));
    }
    bm_arena_free(&arena);
    return ok;
}

static size_t count_work(const bm_names *names) {
    size_t count = 0;
    for (size_t i = 0; i < BM_COUNT(WORK_FILES); i++)
        count += bm_names_has(names, WORK_FILES[i]);
    return count;
}

static bool check_apart(bm_arena *arena, const char *folder, const bm_store *source, bm_error *err) {
    if (source->overlay && !check_apart(arena, folder, source->overlay->adapter, err))
        return false;
    const char *home = bm_place_home(&source->place);
    if (!home)
        return true;
    const char *out = bm_path_resolve(arena, folder, err), *in = out ? bm_path_resolve(arena, home, err) : NULL;
    if (!in)
        return false;
    bool overlaps = source->place.only ? bm_equal(out, in) : bm_path_within(out, in);
    for (size_t i = 0; !overlaps && !source->place.repository && i < source->files.count; i++) {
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

static bool fail_not_empty(const char *folder, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s exists and is not empty; pass --force to replace it, or choose another folder", folder);
}

bool bm_folder_check_place(const char *folder, const bm_store *source, bool force, bm_error *err) {
    bm_arena arena = {0};
    bm_names names = {0};
    bm_path_kind kind = bm_path_kind_of(folder);
    bool ok = check_apart(&arena, folder, source, err) &&
              (kind != BM_PATH_FOLDER || bm_list_folder(&arena, folder, &names, err));
    if (ok && kind != BM_PATH_FOLDER && kind != BM_PATH_ABSENT)
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s exists and is not a folder; -o names the folder to write", folder);
    /* Measuring leaves its work there before the folder is begun. */
    if (ok && names.count > count_work(&names) && !force && !bm_names_has(&names, BM_UNFINISHED_FILE))
        ok = fail_not_empty(folder, err);
    free(names.items);
    bm_arena_free(&arena);
    return ok;
}

/* Holds no lock, so what it finds counts only if no job has begun the folder, before or meanwhile. */
bool bm_folder_check(const char *folder, const bm_store *source, bool force, bm_error *err) {
    if (!bm_folder_check_place(folder, source, force, err))
        return false;
    bm_older older = {0};
    bm_side_files copied = {0};
    const char *journal = bm_path_join(&older.arena, folder, BM_UNFINISHED_FILE, err);
    bool ok = journal != NULL;
    if (ok && force && bm_path_kind_of(folder) == BM_PATH_FOLDER && bm_path_kind_of(journal) == BM_PATH_ABSENT)
        ok = bm_documents_side_files(NULL, source, &older.arena, &copied, err) &&
             (bm_older_find(&older, &(bm_intent){.folder = folder, .copied = &copied}, err) ||
              bm_path_kind_of(journal) != BM_PATH_ABSENT);
    free(copied.items);
    bm_older_free(&older);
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
