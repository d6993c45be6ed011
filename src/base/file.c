#include "base/file.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/sort.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static bool open_regular(bm_file *file, const char *path, int flags, bm_error *err) {
    int descriptor = open(path, flags | O_CLOEXEC | O_NONBLOCK, 0666); /* or opening a named pipe would hang */
    if (descriptor < 0)
        return bm_fail_system(err, errno, "%s: cannot open", path);
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        close(descriptor);
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: expected a regular file", path);
    }
    *file = (bm_file){path, descriptor, status.st_size};
    return true;
}

bool bm_file_open(bm_file *file, const char *path, bm_error *err) {
    return open_regular(file, path, O_RDONLY, err);
}

bool bm_file_open_shared(bm_file *file, const char *path, bm_error *err) {
    return open_regular(file, path, O_RDWR | O_CREAT | O_NOFOLLOW, err);
}

bool bm_file_open_to_write(bm_file *file, const char *path, bool readable, bm_error *err) {
    return open_regular(file, path, (readable ? O_RDWR : O_WRONLY) | O_NOFOLLOW, err);
}

bool bm_file_create(bm_file *file, const char *path, int64_t size, bm_error *err) {
    if (!bm_shortage_check(err))
        return false;
    unlink(path);
    int descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return bm_fail_system(err, errno, "%s: cannot create", path);
    if (ftruncate(descriptor, size) != 0) {
        bm_error_set_system(err, errno, "%s: cannot grow to %s", path, bm_show_size(size).text);
        close(descriptor);
        unlink(path);
        return false;
    }
    *file = (bm_file){path, descriptor, size};
    return true;
}

bool bm_file_read(const bm_file *file, int64_t offset, void *data, int64_t bytes, bm_error *err) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t got = pread(file->descriptor, (char *)data + done, (size_t)bm_min(bytes - done, BM_GIB), offset + done);
        if (got == 0)
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: ends before byte %s; was it changed while being read?",
                           file->path, bm_show_count(offset + bytes).text);
        if (got < 0 && errno != EINTR)
            return bm_fail_system(err, errno, "%s: cannot read", file->path);
        done += bm_max(got, 0);
    }
    return true;
}

bool bm_file_write(const bm_file *file, int64_t offset, const void *data, int64_t bytes, bm_error *err) {
    if (!bm_shortage_check(err))
        return false;
    for (int64_t done = 0; done < bytes;) {
        ssize_t put =
            pwrite(file->descriptor, (const char *)data + done, (size_t)bm_min(bytes - done, BM_GIB), offset + done);
        if (put == 0 || (put < 0 && errno != EINTR))
            return bm_fail_system(err, put ? errno : ENOSPC, "%s: cannot write", file->path);
        done += bm_max(put, 0);
    }
    return true;
}

static bool flush(int descriptor) {
#ifdef F_FULLFSYNC /* on macOS, fsync leaves the data in the drive's cache */
    if (fcntl(descriptor, F_FULLFSYNC) == 0)
        return true;
#endif
    return fsync(descriptor) == 0 || errno == EINVAL || errno == ENOTSUP; /* some file systems have no such call */
}

bool bm_file_sync(const bm_file *file, bm_error *err) {
    return flush(file->descriptor) || bm_fail_system(err, errno, "%s: cannot write", file->path);
}

void bm_file_close(bm_file *file) {
    if (file->path)
        close(file->descriptor);
    *file = (bm_file){0};
}

static bool read_to_end(int descriptor, const char *path, int64_t limit, bm_text *contents, bm_error *err) {
    char buffer[1 << 15];
    for (int64_t total = 0; total <= limit;) {
        ssize_t got = read(descriptor, buffer, sizeof buffer);
        if (got < 0 && errno != EINTR)
            return bm_fail_system(err, errno, "%s: cannot read", path);
        bm_text_append_bytes(contents, buffer, (size_t)bm_max(got, 0));
        if (got == 0 || contents->failed)
            return bm_text_check(contents, err);
        total += bm_max(got, 0);
    }
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s: larger than the limit of %s for a file of its kind", path,
                   bm_show_size(limit).text);
}

bool bm_read_file(const char *path, int64_t limit, bm_text *contents, bm_error *err) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return bm_fail_system(err, errno, "%s: cannot open", path);
    struct stat status;
    bool too_large = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > limit;
    bool ok = too_large ? bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is over the limit of %s for a file of its kind",
                                  path, bm_show_size(status.st_size).text, bm_show_size(limit).text)
                        : read_to_end(descriptor, path, limit, contents, err);
    close(descriptor);
    return ok;
}

bool bm_replace_file(const char *path, const void *data, size_t bytes, bm_error *err) {
    char ending[32];
    snprintf(ending, sizeof ending, ".%ld.partial", (long)getpid());
    return bm_replace_file_by_way_of(path, ending, data, bytes, err);
}

bool bm_replace_file_by_way_of(const char *path, const char *ending, const void *data, size_t bytes, bm_error *err) {
    bm_arena arena = {0};
    bm_file file = {0};
    const char *draft = bm_arena_format(&arena, err, "%s%s", path, ending);
    bool ok = draft && bm_file_create(&file, draft, 0, err) && bm_file_write(&file, 0, data, (int64_t)bytes, err) &&
              bm_file_sync(&file, err) &&
              (rename(draft, path) == 0 || bm_fail_system(err, errno, "%s: cannot replace", path));
    if (!ok && draft)
        unlink(draft);
    bm_file_close(&file);
    bm_arena_free(&arena);
    return ok;
}

bm_path_kind bm_path_kind_of(const char *path) {
    struct stat status;
    /* One look decides, so that a folder which another part is just making never passes for a broken link. */
    if (lstat(path, &status) != 0)
        return BM_PATH_ABSENT;
    if (S_ISLNK(status.st_mode) && stat(path, &status) != 0)
        return BM_PATH_OTHER;
    return S_ISREG(status.st_mode) ? BM_PATH_FILE : S_ISDIR(status.st_mode) ? BM_PATH_FOLDER : BM_PATH_OTHER;
}

char *bm_path_join(bm_arena *arena, const char *folder, const char *name, bm_error *err) {
    return bm_arena_format(arena, err, "%s%s%s", folder, bm_ends_with(folder, "/") ? "" : "/", name);
}

char *bm_path_parent(bm_arena *arena, const char *path, bm_error *err) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    while (length > 0 && path[length - 1] != '/')
        length--;
    return length ? bm_arena_copy_prefix(arena, path, length - (length > 1), err) : bm_arena_copy(arena, ".", err);
}

static char *resolve(bm_arena *arena, const char *path, int *links_left, bm_error *err);

/* `path` is an entry of the resolved `parent`. It may be a link, even one that leads nowhere yet. */
static char *resolve_entry(bm_arena *arena, const char *parent, char *path, int *links_left, bm_error *err) {
    char target[4096];
    ssize_t length = readlink(path, target, sizeof target - 1);
    if (length < 0)
        return path;
    if (--*links_left < 0) {
        bm_error_set_system(err, ELOOP, "%s: cannot resolve", path);
        return NULL;
    }
    target[length] = '\0';
    const char *next = *target == '/' ? target : bm_path_join(arena, parent, target, err);
    return next ? resolve(arena, next, links_left, err) : NULL;
}

static char *resolve(bm_arena *arena, const char *path, int *links_left, bm_error *err) {
    char *real = realpath(path, NULL);
    if (real) {
        char *copy = bm_arena_copy(arena, real, err);
        free(real);
        return copy;
    }
    if (errno != ENOENT || !*path || bm_equal(path, ".")) {
        bm_error_set_system(err, errno, "%s: cannot resolve", path);
        return NULL;
    }
    char *trimmed = bm_arena_copy(arena, path, err);
    for (size_t length = strlen(path); trimmed && length > 1 && trimmed[length - 1] == '/'; length--)
        trimmed[length - 1] = '\0';
    char *parent = trimmed ? bm_path_parent(arena, trimmed, err) : NULL;
    parent = parent ? resolve(arena, parent, links_left, err) : NULL;
    if (!parent || bm_equal(bm_after_last(trimmed, '/'), "."))
        return parent;
    if (bm_equal(bm_after_last(trimmed, '/'), ".."))
        return bm_path_parent(arena, parent, err);
    char *joined = bm_path_join(arena, parent, bm_after_last(trimmed, '/'), err);
    return joined ? resolve_entry(arena, parent, joined, links_left, err) : NULL;
}

char *bm_path_resolve(bm_arena *arena, const char *path, bm_error *err) {
    int links_left = 40;
    return resolve(arena, path, &links_left, err);
}

bool bm_path_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return bm_starts_with(path, folder) && (!path[length] || path[length] == '/' || bm_ends_with(folder, "/"));
}

bool bm_path_is_contained(const char *name) {
    return *name && *name != '/' && !bm_equal(name, "..") && !bm_starts_with(name, "../") && !strstr(name, "/../") &&
           !bm_ends_with(name, "/..");
}

bool bm_list_folder(bm_arena *arena, const char *folder, bm_names *names, bm_error *err) {
    DIR *listing = opendir(folder);
    if (!listing)
        return bm_fail_system(err, errno, "%s: cannot list", folder);
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(listing));) {
        if (bm_equal(entry->d_name, ".") || bm_equal(entry->d_name, ".."))
            continue;
        ok = bm_names_add(names, bm_arena_copy(arena, entry->d_name, err), err);
    }
    closedir(listing);
    if (ok)
        bm_sort(names->items, names->count, sizeof *names->items, bm_compare_strings);
    return ok;
}

bool bm_make_folder(const char *path, bm_error *err) {
    if (bm_path_kind_of(path) == BM_PATH_FOLDER)
        return true;
    bm_arena arena = {0};
    const char *parent = bm_path_parent(&arena, path, err);
    bool ok = parent && (bm_equal(parent, path) || bm_make_folder(parent, err));
    bm_arena_free(&arena);
    if (!ok || mkdir(path, 0777) == 0)
        return ok;
    int cause = errno;
    return bm_path_kind_of(path) == BM_PATH_FOLDER || bm_fail_system(err, cause, "%s: cannot make this folder", path);
}

bool bm_sync_folder(const char *path, bm_error *err) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = (descriptor >= 0 && flush(descriptor)) || bm_fail_system(err, errno, "%s: cannot write", path);
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

bool bm_free_disk(const char *folder, int64_t *bytes, bm_error *err) {
    struct statvfs status;
    if (statvfs(folder, &status) != 0)
        return bm_fail_system(err, errno, "%s: cannot read the free space", folder);
    /* Some network and FUSE file systems report no size at all. */
    if (!status.f_blocks || !bm_checked_multiply((int64_t)status.f_bavail, (int64_t)status.f_frsize, bytes))
        *bytes = INT64_MAX;
    return true;
}
