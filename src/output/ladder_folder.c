#include "output/ladder_folder.h"

#include "base/quantity.h"
#include "output/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

enum { VERSION = 1 };

static bool read_record(bm_ladder_folder *folder, bm_error *err) {
    bm_json_free(folder->record);
    if (bm_path_kind_of(folder->record_path) == BM_PATH_ABSENT) {
        folder->record = bm_json_new_object();
        bm_json_put_integer(folder->record, "bitmill_ladder", VERSION);
        bm_json_put(folder->record, "rungs", bm_json_new_object());
        return bm_json_check(folder->record, err);
    }
    return (folder->record = bm_json_load(folder->record_path, err)) &&
           ((bm_json_get_integer(folder->record, "bitmill_ladder", 0) == VERSION &&
             bm_json_type_of(bm_json_get(folder->record, "rungs")) == BM_JSON_OBJECT) ||
            bm_fail(err, BITMILL_ERROR_INPUT,
                    "%s is damaged, or is of a later bitmill; use that one, or remove the file and pass --force",
                    folder->record_path));
}

bool bm_ladder_folder_open(bm_ladder_folder *folder, const char *path, bm_error *err) {
    folder->path = path;
    return (folder->record_path = bm_path_join(&folder->arena, path, BM_LADDER_RECORD, err)) &&
           (folder->gradients = bm_path_join(&folder->arena, path, BM_GRADIENTS_FILE, err)) && read_record(folder, err);
}

/* Where a file system locks no folders, each rung's journal still keeps two runs apart. */
bool bm_ladder_folder_enter(bm_ladder_folder *folder, int64_t bytes, bm_error *err) {
    int64_t free_bytes = 0;
    if (!bm_make_folder(folder->path, err) || !bm_free_disk(folder->path, &free_bytes, err))
        return false;
    if ((folder->lock = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return bm_fail_system(err, errno, "%s: cannot open", folder->path);
    if (flock(folder->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return bm_fail(err, BITMILL_ERROR_IO,
                       "%s is being written by another bitmill; wait for it, or choose another folder", folder->path);
    if (bytes > free_bytes)
        return bm_fail(
            err, BITMILL_ERROR_IO,
            "%s: the sizes still to be written need %s, and the disk has %s free; free some space, or ask for fewer",
            folder->path, bm_show_size(bytes).text, bm_show_size(free_bytes).text);
    return read_record(folder, err);
}

const bm_json *bm_ladder_folder_rung(const bm_ladder_folder *folder, const char *name) {
    return bm_json_get(bm_json_get(folder->record, "rungs"), name);
}

static bool save(const bm_ladder_folder *folder, bm_error *err) {
    bm_text text = {0};
    bool ok =
        bm_json_write(folder->record, (bm_json_style){.indent = 2, .ascii = true, .final_newline = true}, &text, err) &&
        bm_replace_file_by_way_of(folder->record_path, BM_PARTIAL, text.data, text.length, err) &&
        bm_sync_folder(folder->path, err);
    bm_text_free(&text);
    return ok;
}

bool bm_ladder_folder_begin_rung(bm_ladder_folder *folder, const char *name, bm_digest job, bool may_be_unsound,
                                 bm_error *err) {
    bm_json *rung = bm_json_put(bm_json_get(folder->record, "rungs"), name, bm_json_new_object());
    bm_json_put_string(rung, "job", job.text);
    if (may_be_unsound)
        bm_json_put(rung, "unsound", bm_json_new_array());
    return save(folder, err);
}

bool bm_ladder_folder_finish_rung(bm_ladder_folder *folder, const char *name, bm_digest output, const bm_json *unsound,
                                  bm_error *err) {
    bm_json *rung = bm_json_get(bm_json_get(folder->record, "rungs"), name);
    bm_json_put_string(rung, "output", output.text);
    bm_json_remove(rung, "unsound");
    if (unsound)
        bm_json_put_copy(rung, "unsound", unsound);
    return save(folder, err);
}

bool bm_ladder_folder_claim_report(bm_ladder_folder *folder, const char *report, bm_error *err) {
    bm_json_put_string(folder->record, "report", report);
    return save(folder, err);
}

bool bm_ladder_folder_has_report(const bm_ladder_folder *folder, const char *report) {
    return bm_equal(bm_json_get_string(folder->record, "report"), report);
}

bool bm_ladder_folder_remove_work(const bm_ladder_folder *folder, bm_error *err) {
    return bm_folder_remove_work(folder->path, err);
}

void bm_ladder_folder_close(bm_ladder_folder *folder) {
    if (folder->lock > 0)
        close(folder->lock);
    bm_json_free(folder->record);
    bm_arena_free(&folder->arena);
    *folder = (bm_ladder_folder){0};
}
