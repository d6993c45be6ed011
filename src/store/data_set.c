#include "store/data_set.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "store/download.h"
#include "store/hub/repository.h"

#define PREFIX "hf://datasets/"

static bool refuse_absent(const bm_repository *repository, const char *name, bm_error *err) {
    enum { SHOWN = 6 };
    bm_text some = {0};
    for (int pass = 0; pass < 2 && !some.length; pass++) /* those below a folder of that name, or else any */
        for (size_t i = 0, shown = 0; i < repository->files.count && shown < SHOWN; i++) {
            const char *other = repository->files.items[i].name;
            if (*other != '.' && !bm_equal(other, "README.md") && (pass || bm_starts_with(other, name)))
                bm_text_format(&some, "%s%.150s", shown++ ? ", " : "", other);
        }
    bm_error_set(err, BITMILL_ERROR_INPUT, "name one of the data set's files, such as: %s",
                 some.length ? some.data : "(it has none)");
    bm_text_free(&some);
    return false;
}

static bool bring(bm_repository *repository, const char *name, int64_t most_bytes, bm_error *err) {
    enum { DOWNLOAD_MEMORY = 16 << 20 };
    const bm_hub_file *file = bm_repository_find(repository, name);
    if (!file)
        return refuse_absent(repository, name, err);
    if (file->remote.size > most_bytes)
        return bm_fail(err, BITMILL_ERROR_MEMORY,
                       "%s of text does not fit in memory; pass a file of at most %s, or raise --memory",
                       bm_show_size(file->remote.size).text, bm_show_size(most_bytes).text);
    bm_place place = {.label = repository->name, .repository = repository};
    return bm_download(&place, &(bm_names){&name, 1, 1}, bm_min(DOWNLOAD_MEMORY, 4 * most_bytes), err);
}

const char *bm_fetch_data_file(const char *address, int64_t most_bytes, bm_observer *observer, bm_arena *arena,
                               bm_error *err) {
    const char *rest = bm_starts_with(address, PREFIX) ? address + strlen(PREFIX) : "", *slash = strchr(rest, '/');
    size_t length = slash ? (size_t)(slash + 1 - rest) + strcspn(slash + 1, "/") : 0;
    const char *name = bm_arena_copy_prefix(arena, rest, length, err), *file = rest + length + (rest[length] != 0);
    if (!name)
        return NULL;
    if (!bm_is_hub_name(name) || (*file && !bm_ends_with(file, "/") && !bm_path_is_contained(file))) {
        bm_error_set(err, BITMILL_ERROR_USAGE, "%s: expected " PREFIX "OWNER/NAME[@REVISION]/FILE", address);
        return NULL;
    }
    bm_repository *repository = bm_repository_open_data_set(name, observer, err);
    if (!repository)
        return NULL;
    const char *path = !repository->client || bring(repository, file, most_bytes, err)
                           ? bm_path_join(arena, repository->snapshot, file, err)
                           : NULL;
    if (path && (!bm_path_is_contained(file) || bm_path_kind_of(path) != BM_PATH_FILE)) {
        bm_error_set(err, BITMILL_ERROR_INPUT, "the Hugging Face cache has no such file, and the hub is not reached");
        path = NULL;
    }
    if (!path && err->status != BITMILL_CANCELLED)
        bm_error_prefix(err, "%s", address);
    bm_repository_close(repository);
    return path;
}
