/* Files and folders, with errors that name the path. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

/* An open file. Reads and writes name their offset, so threads share one. Zero-initialised means closed. */
typedef struct bm_file {
    const char *path; /* borrowed; NULL when closed */
    int descriptor;
    int64_t size; /* when it was opened */
} bm_file;

/* Follows symbolic links, and refuses anything but a regular file. */
bool bm_file_open(bm_file *file, const char *path, bm_error *err);

/* Makes a new file of `size` zero bytes. An old one is unlinked first, so no link leads a write elsewhere. */
bool bm_file_create(bm_file *file, const char *path, int64_t size, bm_error *err);

/* Opens a file for reading and writing, making it if need be. It does not follow a link. */
bool bm_file_open_shared(bm_file *file, const char *path, bm_error *err);

/* Opens a file that exists, likewise; for writing only unless `readable`. */
bool bm_file_open_to_write(bm_file *file, const char *path, bool readable, bm_error *err);

bool bm_file_read(const bm_file *file, int64_t offset, void *data, int64_t bytes, bm_error *err);
bool bm_file_write(const bm_file *file, int64_t offset, const void *data, int64_t bytes, bm_error *err);

/* Returns once the data would survive a power cut. */
bool bm_file_sync(const bm_file *file, bm_error *err);
void bm_file_close(bm_file *file);

/* Appends a whole file, or a pipe, of at most `limit` bytes to `contents`. */
bool bm_read_file(const char *path, int64_t limit, bm_text *contents, bm_error *err);

/* Writes durably beside `path` and renames, so that `path` is never seen half written. */
bool bm_replace_file(const char *path, const void *data, size_t bytes, bm_error *err);

/* The same for a caller that is alone in the folder: the draft is `path` + `ending`, so a second try leaves no litter.
 */
bool bm_replace_file_by_way_of(const char *path, const char *ending, const void *data, size_t bytes, bm_error *err);

#define BM_TILDE_ADVICE "only a shell turns ~ into the home folder; write the path in full"

typedef enum bm_path_kind { BM_PATH_ABSENT, BM_PATH_FILE, BM_PATH_FOLDER, BM_PATH_OTHER } bm_path_kind;

/* Follows symbolic links; a broken one is BM_PATH_OTHER. */
bm_path_kind bm_path_kind_of(const char *path);

char *bm_path_join(bm_arena *arena, const char *folder, const char *name, bm_error *err);
char *bm_path_parent(bm_arena *arena, const char *path, bm_error *err);

/* Absolute and free of links. The last components need not exist. */
char *bm_path_resolve(bm_arena *arena, const char *path, bm_error *err);

/* Whether resolved `path` is resolved `folder` or lies below it. */
bool bm_path_within(const char *path, const char *folder);

/* Whether a name from an index or a config stays below the folder that it is joined to. */
bool bm_path_is_contained(const char *name);

typedef BM_LIST(const char *) bm_names;

/* The list borrows `name`. NULL is a failure that has been reported already. */
static inline bool bm_names_add(bm_names *names, const char *name, bm_error *err) {
    const char **place = name ? BM_PUSH(names, err) : NULL;
    if (place)
        *place = name;
    return place != NULL;
}

static inline bool bm_names_has(const bm_names *names, const char *name) {
    for (size_t i = 0; i < names->count; i++)
        if (bm_equal(names->items[i], name))
            return true;
    return false;
}

/* Appends the entries' names, sorted bytewise. The names live in `arena`. */
bool bm_list_folder(bm_arena *arena, const char *folder, bm_names *names, bm_error *err);

/* Makes the folder and any missing parents. */
bool bm_make_folder(const char *path, bm_error *err);

/* Makes the folder's renames and removals durable. */
bool bm_sync_folder(const char *path, bm_error *err);
bool bm_free_disk(const char *folder, int64_t *bytes, bm_error *err);
