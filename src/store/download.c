#include "store/download.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "store/hub/repository.h"
#include "store/hub/sha256.h"
#include "store/read_ahead.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const int64_t STEP_BYTES = BM_MIB;

typedef struct {
    const bm_place *place;
    const bm_repository *repository;
    int64_t memory;
    char *buffer; /* of STEP_BYTES */
    bm_arena arena;
} download;

static bool make_parent(download *d, const char *path, bm_error *err) {
    const char *parent = path ? bm_path_parent(&d->arena, path, err) : NULL;
    return parent && bm_make_folder(parent, err);
}

static bool is_cached(const download *d, const bm_hub_file *file) {
    bm_text path = {0};
    bool cached = bm_repository_cached(d->repository, file, &path);
    bm_text_free(&path);
    return cached;
}

/* Where the bytes go: among the blobs, or for a file that the hub gave no hash, in the snapshot itself. */
static const char *home_of(download *d, const bm_hub_file *file, const char *suffix, bm_error *err) {
    const bm_repository *repository = d->repository;
    return file->blob ? bm_arena_format(&d->arena, err, "%s/blobs/%s%s", repository->entry, file->blob, suffix)
                      : bm_arena_format(&d->arena, err, "%s/%s%s", repository->snapshot, file->name, suffix);
}

static const char DRAFT[] = ".bitmill.incomplete";

/* Takes the lock that huggingface_hub takes. Where locks do not work, two downloads write the same bytes. */
static bool lock_file(download *d, const bm_hub_file *file, int *descriptor, bm_error *err) {
    const bm_repository *repository = d->repository;
    const char *path =
        bm_arena_format(&d->arena, err, "%s/.locks/%s/%s.lock", repository->settings.cache,
                        bm_after_last(repository->entry, '/'), file->blob ? file->blob : repository->commit);
    if (!make_parent(d, path, err))
        return false;
    *descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    for (int waits = 0; *descriptor >= 0 && flock(*descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
        if (++waits == 10)
            bm_note(repository->observer, "waiting for another process to download %s", file->name);
        nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
        if (!bm_progress_add(repository->observer, 0, err))
            return false;
    }
    return true;
}

static bool open_draft(bm_file *draft, const char *path, bm_error *err) {
    int descriptor = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return bm_fail_system(err, errno, "%s: cannot create", path);
    struct stat status;
    *draft = (bm_file){path, descriptor, fstat(descriptor, &status) == 0 ? status.st_size : 0};
    return true;
}

/* Hashes the first `kept` bytes of the draft, and fetches, hashes and writes the others. */
static bool complete_draft(download *d, const bm_input *input, const bm_file *draft, int64_t kept, bm_sha256 *hash,
                           bm_error *err) {
    bm_read_ahead *ahead = bm_read_ahead_new(&(bm_stretch){input, kept, input->size - kept}, 1,
                                             bm_read_ahead_shape_for(d->memory, 0, 1), err);
    bool ok = ahead != NULL;
    for (int64_t at = 0, step = 0; ok && at < input->size; at += step) {
        step = bm_min(STEP_BYTES, (at < kept ? kept : input->size) - at);
        ok = at < kept ? bm_file_read(draft, at, d->buffer, step, err)
                       : bm_read_ahead_read(ahead, input, at, d->buffer, step, err) &&
                             bm_file_write(draft, at, d->buffer, step, err);
        if (ok)
            bm_sha256_add(hash, d->buffer, step);
        ok = ok && bm_progress_add(d->repository->observer, step, err);
    }
    if (!ok)
        bm_client_stop(d->repository->client);
    bm_read_ahead_free(ahead);
    return ok && (ftruncate(draft->descriptor, input->size) == 0 ||
                  bm_fail_system(err, errno, "%s: cannot write", draft->path));
}

static bool fetch_verified(download *d, const bm_hub_file *file, const bm_input *input, const bm_file *draft,
                           bm_error *err) {
    /* What an earlier run left is trusted only where the hash can expose it, and is then fetched anew. */
    for (int64_t kept = file->has_sha256 ? bm_min(draft->size, input->size) : 0;; kept = 0) {
        char digits[BM_SHA256_DIGITS + 1];
        bm_sha256 *hash = bm_sha256_new(err);
        if (!hash)
            return false;
        bool ok = complete_draft(d, input, draft, kept, hash, err);
        bm_sha256_finish(hash, digits);
        if (!ok || !file->has_sha256 || bm_equal(digits, file->blob))
            return ok;
        if (!kept) {
            unlink(draft->path);
            return bm_fail(err, BITMILL_ERROR_IO,
                           "%s: the download is damaged: its SHA-256 is %s, and the hub lists %s; try again",
                           input->path, digits, file->blob);
        }
        bm_progress_add(d->repository->observer, -input->size, err);
    }
}

static bool fetch(download *d, const bm_hub_file *file, bm_error *err) {
    const char *home = home_of(d, file, "", err), *draft_path = home ? home_of(d, file, DRAFT, err) : NULL;
    bm_input input = {0};
    bm_file draft = {0};
    bool ok =
        make_parent(d, draft_path, err) && bm_input_open(&input, d->place, file->name, err) &&
        open_draft(&draft, draft_path, err) && fetch_verified(d, file, &input, &draft, err) &&
        bm_file_sync(&draft, err) &&
        (rename(draft_path, home) == 0 || is_cached(d, file) || bm_fail_system(err, errno, "%s: cannot create", home));
    bm_file_close(&draft);
    bm_input_close(&input);
    return ok;
}

static bool copy_blob(download *d, const char *blob, const char *path, bm_error *err) {
    const char *draft = bm_arena_format(&d->arena, err, "%s.%ld%s", blob, (long)getpid(), DRAFT);
    bm_file from = {0}, to = {0};
    bool ok = draft && bm_file_open(&from, blob, err) && bm_file_create(&to, draft, 0, err);
    for (int64_t at = 0; ok && at < from.size; at += STEP_BYTES) {
        int64_t step = bm_min(STEP_BYTES, from.size - at);
        ok = bm_file_read(&from, at, d->buffer, step, err) && bm_file_write(&to, at, d->buffer, step, err);
    }
    ok = ok && bm_file_sync(&to, err) &&
         (rename(draft, path) == 0 || bm_fail_system(err, errno, "%s: cannot create", path));
    if (!ok && draft)
        unlink(draft);
    bm_file_close(&from);
    bm_file_close(&to);
    return ok;
}

/* A snapshot is a folder of relative links to blobs. Without links, a `fresh` blob moves there, and one that other
 * snapshots may lead to is copied. */
static bool link_into_snapshot(download *d, const bm_hub_file *file, bool fresh, bm_error *err) {
    const char *path = bm_path_join(&d->arena, d->repository->snapshot, file->name, err);
    const char *blob = path ? home_of(d, file, "", err) : NULL;
    if (!blob || !file->blob || bm_path_kind_of(blob) != BM_PATH_FILE)
        return blob != NULL;
    struct stat status;
    if (stat(path, &status) == 0 && status.st_size == file->remote.size)
        return true;
    bm_text target = {0};
    for (const char *slash = file->name; (slash = strchr(slash, '/')); slash++)
        bm_text_append(&target, "../");
    bm_text_format(&target, "../../blobs/%s", file->blob);
    unlink(path);
    bool ok = bm_text_check(&target, err) && make_parent(d, path, err) &&
              ((!d->repository->settings.no_links && (symlink(target.data, path) == 0 || errno == EEXIST)) ||
               (fresh && rename(blob, path) == 0) || copy_blob(d, blob, path, err));
    bm_text_free(&target);
    return ok;
}

static bool bring(download *d, const bm_hub_file *file, bm_error *err) {
    if (is_cached(d, file))
        return link_into_snapshot(d, file, false, err);
    int lock = -1;
    bool ok = lock_file(d, file, &lock, err), fresh = !is_cached(d, file);
    ok = ok && (fresh ? fetch(d, file, err) : bm_progress_add(d->repository->observer, file->remote.size, err)) &&
         link_into_snapshot(d, file, fresh, err);
    if (lock >= 0)
        close(lock);
    return ok;
}

/* Checks that what is lacking fits the disk, and starts the stage. */
static bool announce(download *d, const bm_names *names, bm_error *err) {
    const bm_repository *repository = d->repository;
    int64_t lacking = 0, begun = 0, room = 0;
    for (size_t i = 0; i < names->count; i++) {
        const bm_hub_file *file = bm_repository_find(repository, names->items[i]);
        const char *draft = home_of(d, file, DRAFT, err);
        struct stat status;
        if (!draft)
            return false;
        if (is_cached(d, file))
            continue;
        lacking = bm_min(lacking + file->remote.size, INT64_MAX / 2);
        begun += stat(draft, &status) == 0 ? status.st_size : 0;
    }
    if (!lacking)
        return true;
    if (!bm_make_folder(repository->entry, err) || !bm_free_disk(repository->entry, &room, err))
        return false;
    if (lacking - begun > room)
        return bm_fail(err, BITMILL_ERROR_IO,
                       "%s: this job must download %s, but %s has %s free; free some space, or set HF_HOME to a folder "
                       "on a larger disk",
                       d->place->label, bm_show_size(lacking - begun).text, repository->settings.cache,
                       bm_show_size(room).text);
    bm_note(repository->observer, "downloading %s of %s into the Hugging Face cache",
            bm_show_size(lacking - begun).text, repository->name);
    bm_progress_start(repository->observer, "downloading", "bytes", lacking);
    return true;
}

/* Lets offline runs find the snapshot by its branch. A cache that is whole may be read-only. */
static void record_revision(download *d) {
    const bm_repository *repository = d->repository;
    bm_error ignored;
    const char *path = bm_arena_format(&d->arena, &ignored, "%s/refs/%s", repository->entry, repository->revision);
    if (!bm_equal(repository->revision, repository->commit) && make_parent(d, path, &ignored))
        bm_replace_file(path, repository->commit, strlen(repository->commit), &ignored);
}

bool bm_download(const bm_place *place, const bm_names *names, int64_t memory, bm_error *err) {
    const bm_repository *repository = place->repository;
    if (!repository->entry)
        return bm_fail(err, BITMILL_ERROR_IO, "%s: this job must download the model; set HF_HOME to a folder for it",
                       place->label);
    download d = {place, repository, memory, bm_allocate(STEP_BYTES, 1, err), {0}};
    bm_client_limit(repository->client, bm_read_ahead_shape_for(memory, 0, 1).fetchers);
    bool ok = d.buffer && announce(&d, names, err);
    for (size_t i = 0; ok && i < names->count; i++)
        ok = bring(&d, bm_repository_find(repository, names->items[i]), err);
    if (ok)
        record_revision(&d);
    free(d.buffer);
    bm_arena_free(&d.arena);
    return ok;
}
