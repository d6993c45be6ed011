#include "store/place.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/sort.h"
#include "base/unicode.h"
#include "store/file_kinds.h"
#include "store/hub/repository.h"

#include <stdlib.h>

static bm_path_kind kind_within(const char *folder, const char *name) {
    bm_text path = {0};
    bm_text_format(&path, "%s/%s", folder, name);
    bm_path_kind kind = path.failed ? BM_PATH_OTHER : bm_path_kind_of(path.data);
    bm_text_free(&path);
    return kind;
}

static bool open_folder(bm_place *place, const char *folder, bm_error *err) {
    place->label = place->folder = folder;
    if (!folder || !bm_list_folder(&place->arena, folder, &place->names, err))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < place->names.count; i++) {
        const char *name = place->names.items[i];
        if (kind_within(folder, name) != BM_PATH_FOLDER)
            place->names.items[kept++] = name;
        else if (!bm_names_add(&place->folders, name, err))
            return false;
    }
    place->names.count = kept;
    return true;
}

static bool add_listed(bm_place *place, const char *path, bm_error *err) {
    if (!strchr(path, '/'))
        return bm_names_add(&place->names, path, err);
    if (place->folders.count && bm_path_within(path, place->folders.items[place->folders.count - 1]))
        return true;
    const char *folder = bm_arena_copy_prefix(&place->arena, path, strcspn(path, "/"), err);
    return folder && (bm_names_has(&place->folders, folder) || bm_names_add(&place->folders, folder, err));
}

static bool list_repository(bm_place *place, bm_error *err) {
    const bm_repository *repository = place->repository;
    for (size_t i = 0; i < repository->files.count; i++)
        if (!add_listed(place, repository->files.items[i].name, err))
            return false;
    bm_sort(place->names.items, place->names.count, sizeof *place->names.items, bm_compare_strings);
    return true;
}

static bool open_hub(bm_place *place, const char *path, bm_observer *observer, bm_error *err) {
    bm_repository *repository = place->repository = bm_repository_open(path, observer, err);
    if (!repository)
        return false;
    place->label = place->hub_name = repository->name;
    place->commit = repository->commit;
    return repository->client ? list_repository(place, err) : open_folder(place, repository->snapshot, err);
}

static const char *advice_on_absent(const char *path) {
    if (bm_starts_with(path, "~/"))
        return "; " BM_TILDE_ADVICE;
    return strchr(path, '/') && !strstr(path, "://") ? "" : "; a name on the hub is written owner/model";
}

/* The length of the repository's name in "owner/model:Q4_K_M" or "owner/model/file.gguf"; otherwise all of it. The
 * second may be a mistyped path, and is one if it starts with a folder that exists. */
static size_t repository_length(const char *path) {
    size_t owner = strcspn(path, "/"), colon = strcspn(path, ":");
    if (path[colon])
        return colon + !path[colon + 1];
    const char *slash = path[owner] && !strchr(path, '@') ? strchr(path + owner + 1, '/') : NULL;
    char first[128] = "";
    memcpy(first, path, owner < sizeof first ? owner : 0);
    return slash && bm_ends_with(path, ".gguf") && bm_path_kind_of(first) == BM_PATH_ABSENT ? (size_t)(slash - path)
                                                                                            : strlen(path);
}

static bool open_absent(bm_place *place, const char *path, bm_observer *observer, bm_error *err) {
    size_t length = repository_length(path);
    const char *name = bm_arena_copy_prefix(&place->arena, path, length, err);
    if (!name || (path[length] && !(place->wanted = bm_arena_copy(&place->arena, path + length + 1, err))))
        return false;
    return bm_is_hub_name(name)
               ? open_hub(place, name, observer, err)
               : bm_fail(err, BITMILL_ERROR_INPUT, "%s: no such folder or file%s", path, advice_on_absent(path));
}

bool bm_place_open(bm_place *place, const char *path, bm_observer *observer, bm_error *err) {
    *place = (bm_place){0};
    bm_path_kind kind = bm_path_kind_of(path);
    if (kind == BM_PATH_FOLDER)
        return open_folder(place, bm_arena_copy(&place->arena, path, err), err);
    if (kind == BM_PATH_ABSENT)
        return open_absent(place, path, observer, err);
    place->only = bm_arena_copy(&place->arena, bm_after_last(path, '/'), err);
    return place->only && open_folder(place, bm_path_parent(&place->arena, path, err), err);
}

void bm_place_close(bm_place *place) {
    bm_repository_close(place->repository);
    free(place->names.items);
    free(place->folders.items);
    for (size_t i = 0; i < place->embedded.count; i++)
        bm_text_free(&place->embedded.items[i].text);
    free(place->embedded.items);
    bm_arena_free(&place->arena);
    *place = (bm_place){0};
}

const char *bm_place_home(const bm_place *place) {
    return place->repository ? place->repository->entry : place->folder;
}

void bm_place_isolate(bm_place *place, const char *ending) {
    size_t kept = 0;
    for (size_t i = 0; (place->repository || !place->only) && i < place->names.count; i++)
        if (bm_file_kind_of(place->names.items[i]) == BM_FILE_ABOUT)
            place->names.items[kept++] = place->names.items[i];
    place->names.count = kept;
    place->folders.count = 0;
    place->only_ending = ending;
}

bm_text *bm_place_embed(bm_place *place, const char *name, bm_error *err) {
    bm_embedded_file *file = bm_names_add(&place->names, name, err) ? BM_PUSH(&place->embedded, err) : NULL;
    bm_sort(place->names.items, place->names.count, sizeof *place->names.items, bm_compare_strings);
    if (file)
        file->name = name;
    return file ? &file->text : NULL;
}

static const bm_text *find_embedded(const bm_place *place, const char *name) {
    for (size_t i = 0; i < place->embedded.count; i++)
        if (bm_equal(place->embedded.items[i].name, name))
            return &place->embedded.items[i].text;
    return NULL;
}

bool bm_place_has(const bm_place *place, const char *name) {
    if (place->only_ending && !bm_ends_with(name, place->only_ending))
        return bm_names_has(&place->names, name);
    if (!place->folder)
        return bm_repository_find(place->repository, name) != NULL;
    bm_path_kind kind = bm_path_is_contained(name) ? kind_within(place->folder, name) : BM_PATH_ABSENT;
    return kind == BM_PATH_FILE || kind == BM_PATH_OTHER;
}

static bool open_on_hub(bm_input *input, const bm_repository *repository, bm_error *err) {
    bm_hub_file *file = bm_repository_find(repository, input->name);
    if (!file)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: the hub has no such file", input->path);
    input->size = file->remote.size;
    bm_text cached = {0};
    bm_error ignored;
    if (!bm_repository_cached(repository, file, &cached) || !bm_file_open(&input->local, cached.data, &ignored))
        input->remote = &file->remote;
    input->cached_path = cached.data;
    return true;
}

static bool open_local(bm_input *input, bm_error *err) {
    if (bm_file_open(&input->local, input->path, err)) {
        input->size = input->local.size;
        return true;
    }
    if (err->status == BITMILL_ERROR_IO && bm_path_kind_of(input->path) == BM_PATH_OTHER)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: a symbolic link that leads nowhere; download the model again, or copy it with `cp -rL`",
                       input->path);
    return false;
}

bool bm_input_open(bm_input *input, const bm_place *place, const char *name, bm_error *err) {
    *input = (bm_input){0};
    if (!bm_path_is_contained(name))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: the file name '%.300s' leaves the model's folder", place->label,
                       name);
    bm_text path = {0};
    bm_text_format(&path, "%s%s%s", place->label, bm_ends_with(place->label, "/") ? "" : "/", name);
    input->path = path.data;
    bool ok = bm_text_check(&path, err);
    if (ok)
        input->name = path.data + path.length - strlen(name);
    const bm_text *embedded = find_embedded(place, name);
    if (embedded) {
        input->embedded = bm_text_string(embedded);
        input->size = (int64_t)embedded->length;
    }
    ok = ok && (embedded || (place->folder ? open_local(input, err) : open_on_hub(input, place->repository, err)));
    if (!ok)
        bm_input_close(input);
    return ok;
}

bool bm_input_read(const bm_input *input, int64_t offset, void *data, int64_t bytes, bm_error *err) {
    if (input->embedded)
        return memcpy(data, input->embedded + offset, (size_t)bytes) == data;
    if (!input->remote)
        return bm_file_read(&input->local, offset, data, bytes, err);
    if (bm_remote_read(input->remote, offset, data, bytes, err))
        return true;
    return err->status == BITMILL_CANCELLED ? false : bm_fail_within(err, "%s", input->path);
}

bool bm_inputs_compare(const bm_input *a, const bm_input *b, bool *equal, bm_error *err) {
    int64_t step = bm_min(a->size, a->remote || b->remote ? BM_MIB : 64 * BM_KIB);
    char *buffer = bm_allocate(2 * step, 1, err);
    bool ok = buffer != NULL;
    *equal = a->size == b->size;
    for (int64_t at = 0; ok && *equal && at < a->size; at += step) {
        int64_t bytes = bm_min(step, a->size - at);
        ok = bm_input_read(a, at, buffer, bytes, err) && bm_input_read(b, at, buffer + step, bytes, err);
        *equal = ok && memcmp(buffer, buffer + step, (size_t)bytes) == 0;
    }
    free(buffer);
    return ok;
}

void bm_input_close(bm_input *input) {
    bm_file_close(&input->local);
    free(input->path);
    free(input->cached_path);
    *input = (bm_input){0};
}

bool bm_input_read_text(const bm_input *input, int64_t limit, bm_text *text, bm_error *err) {
    if (input->size > limit)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is over the limit of %s for a file of its kind", input->path,
                       bm_show_size(input->size).text, bm_show_size(limit).text);
    size_t start = text->length;
    bm_text_repeat(text, ' ', (size_t)input->size);
    return bm_text_check(text, err) && bm_input_read(input, 0, text->data + start, input->size, err) &&
           bm_refuse_lfs_pointer(text->data + start, (size_t)input->size, input->path, err) &&
           bm_decode_text(text, input->path, err);
}

bool bm_input_refuse_pointer(const bm_input *input, bm_error *err) {
    enum { LONGEST_POINTER = 1024 };
    char start[64];
    int64_t length = bm_min(input->size, sizeof start);
    return input->remote || input->size > LONGEST_POINTER ||
           (bm_input_read(input, 0, start, length, err) &&
            bm_refuse_lfs_pointer(start, (size_t)length, input->path, err));
}
