#include "output/workfile.h"

#include "base/quantity.h"
#include "base/sizes.h"

#include <unistd.h>

/* The file's end, within one sector. */
typedef struct {
    char key[sizeof(bm_digest) - 1];
    char record[BM_RECORD_BYTES];
} trailer;

static int64_t trailer_offset(const bm_workfile *work) {
    return bm_round_up(work->bytes, sizeof(trailer));
}

static int64_t size_of(const bm_workfile *work) {
    return trailer_offset(work) + (int64_t)sizeof(trailer);
}

static bool take(bm_workfile *work, const char *path, bm_error *err) {
    return bm_file_open_to_write(&work->file, path, true, err) &&
           (bm_journal_claim(&work->file, 0, 0) ||
            bm_fail(err, BITMILL_ERROR_IO,
                    "%s is being written by another bitmill; wait for it, or choose another folder", path));
}

bool bm_workfile_open(bm_workfile *work, const char *path, bm_digest key, int64_t bytes, void *record, size_t size,
                      bm_error *err) {
    *work = (bm_workfile){.key = key, .bytes = bytes};
    trailer end = {0};
    memset(record, 0, size);
    if (bm_path_kind_of(path) == BM_PATH_FILE &&
        !(take(work, path, err) &&
          (work->file.size != size_of(work) || bm_file_read(&work->file, trailer_offset(work), &end, sizeof end, err))))
        return false;
    if (memcmp(end.key, key.text, sizeof end.key) == 0)
        memcpy(record, end.record, size);
    else
        bm_workfile_close(work);
    return true;
}

bool bm_workfile_create(bm_workfile *work, const char *path, int64_t beside, const char *advice, bm_error *err) {
    bm_arena arena = {0};
    const char *folder = bm_path_parent(&arena, path, err);
    int64_t free_bytes = 0;
    bm_workfile_close(work);
    bool ok = folder && bm_make_folder(folder, err) && bm_file_create(&work->file, path, size_of(work), err) &&
              bm_sync_folder(folder, err) && bm_free_disk(folder, &free_bytes, err);
    bm_workfile_close(work);
    if (ok && size_of(work) + beside > free_bytes) {
        unlink(path);
        ok = bm_fail(err, BITMILL_ERROR_IO,
                     "%s: the output and its work need %s, and the disk has %s free; free some space, or %s", folder,
                     bm_show_size(size_of(work) + beside).text, bm_show_size(free_bytes).text, advice);
    }
    bm_arena_free(&arena);
    return ok && take(work, path, err);
}

bool bm_workfile_record(const bm_workfile *work, const void *record, size_t size, bm_error *err) {
    trailer end = {0};
    memcpy(end.key, work->key.text, sizeof end.key);
    memcpy(end.record, record, size);
    return bm_file_sync(&work->file, err) && bm_file_write(&work->file, trailer_offset(work), &end, sizeof end, err) &&
           bm_file_sync(&work->file, err);
}

void bm_workfile_close(bm_workfile *work) {
    bm_file_close(&work->file);
}
