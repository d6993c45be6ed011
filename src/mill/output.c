#include "mill/output.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"
#include "store/safetensors.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define PARTIAL ".partial"

/* Room for the config, manifests, index and the file system's own records. */
#define DISK_MARGIN (1 * BM_MIB)

enum { COPY_BYTES = 256 * 1024, INDEX_BYTES_PER_TENSOR = 256 };

struct bm_output {
    const bm_plan *plan;
    const char *folder;
    bm_file marker; /* locked for as long as it is open */
    bm_file *files; /* one for each of the plan's */
    bm_names side_files;
    bm_names written; /* every path made so far, folders too, in order */
    bool finished;
    bm_arena arena;
};

/* ---- Is it safe? ---- */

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

bool bm_output_check(const char *folder, const bm_store *source, bool force, bm_error *err) {
    bm_arena arena = {0};
    bm_names names = {0};
    bm_path_kind kind = bm_path_kind_of(folder);
    bool ok = check_apart(&arena, folder, source, err) &&
              (kind != BM_PATH_FOLDER || bm_list_folder(&arena, folder, &names, err));
    if (ok && kind != BM_PATH_FOLDER && kind != BM_PATH_ABSENT)
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "%s exists and is not a folder; -o names the folder to write", folder);
    if (ok && names.count && !force && !lists(&names, BM_UNFINISHED_FILE))
        ok = bm_fail(err, BITMILL_ERROR_INPUT,
                     "%s exists and is not empty; pass --force to replace it, or choose another folder", folder);
    free(names.items);
    bm_arena_free(&arena);
    return ok;
}

/* ---- Beginning ---- */

static const char *path_of(bm_output *output, const char *name, const char *ending, bm_error *err) {
    return bm_path_join(&output->arena, output->folder, bm_name_of("%s%s", name, ending).text, err);
}

static bool remember(bm_output *output, const char *path, bm_error *err) {
    const char **place = path ? BM_PUSH(&output->written, err) : NULL;
    if (place)
        *place = path;
    return place != NULL;
}

static bool make_folder(bm_output *output, const char *path, bm_error *err) {
    return path &&
           (bm_path_kind_of(path) == BM_PATH_FOLDER || (remember(output, path, err) && bm_make_folder(path, err)));
}

/* What a loader would pick up from an older model in the folder. Anything else there is the user's, and stays. */
static bool belongs_to_model(const char *name) {
    static const char *const GLOBS[] = {
        "*" PARTIAL,  "*_config.json",           "tokenizer.*",       "*.tiktoken", "chat_template.*",    "vocab.*",
        "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model",    "optiq/metadata.json"};
    for (size_t i = 0; i < BM_COUNT(GLOBS); i++)
        if (bm_glob_match(GLOBS[i], name))
            return true;
    return bm_is_checkpoint_file(name) &&
           (bm_ends_with(name, ".json") || bm_ends_with(name, ".safetensors") || bm_equal(name, "weights.bin"));
}

/* The files that an earlier output left, config.json first so that what remains never looks whole. */
static bool list_stale(bm_output *output, bm_names *stale, int64_t *bytes, bm_error *err) {
    bm_names names = {0};
    const char **first = BM_PUSH(&names, err), **nested = NULL;
    if (first)
        *first = "config.json";
    bool ok = first && bm_list_folder(&output->arena, output->folder, &names, err) && (nested = BM_PUSH(&names, err));
    if (ok)
        *nested = "optiq/metadata.json";
    for (size_t i = 0; ok && i < names.count; i++) {
        const char *name = names.items[i], *path = path_of(output, name, "", err), **place = NULL;
        struct stat status;
        bool ours = belongs_to_model(name) || (bm_equal(name, "manifest.json") && lists(&names, "weights.bin"));
        if (path && (!ours || lstat(path, &status) != 0 || S_ISDIR(status.st_mode) || lists(stale, path)))
            continue;
        ok = path && (place = BM_PUSH(stale, err));
        if (ok) {
            *place = path;
            *bytes += status.st_nlink == 1 ? (int64_t)status.st_blocks * 512 : 0;
        }
    }
    free(names.items);
    return ok;
}

static bool check_disk(bm_output *output, int64_t reclaimed, bm_error *err) {
    const bm_plan *plan = output->plan;
    int64_t needed = plan->file_bytes + (int64_t)plan->tensors.count * INDEX_BYTES_PER_TENSOR + DISK_MARGIN,
            free_bytes = 0;
    for (size_t i = 0; i < output->side_files.count; i++) {
        bm_input input = {0};
        if (!bm_input_open(&input, &plan->source->store->place, output->side_files.items[i], err))
            return false;
        bool real = bm_input_refuse_pointer(&input, err);
        needed += input.size;
        bm_input_close(&input);
        if (!real)
            return false;
    }
    return bm_free_disk(output->folder, &free_bytes, err) &&
           (needed <= free_bytes + reclaimed ||
            bm_fail(err, BITMILL_ERROR_IO,
                    "%s: the output needs %s, and the disk has %s free; free some space or write elsewhere",
                    output->folder, bm_show_size(needed).text, bm_show_size(free_bytes + reclaimed).text));
}

static bool claim(bm_output *output, bm_error *err) {
    const char *path = path_of(output, BM_UNFINISHED_FILE, "", err);
    if (!path || !bm_file_open_shared(&output->marker, path, err))
        return false;
    if (flock(output->marker.descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return bm_fail(err, BITMILL_ERROR_IO,
                       "%s is being written by another bitmill; wait for it, or choose another folder", output->folder);
    return remember(output, path, err) && bm_sync_folder(output->folder, err);
}

static bool clear_and_claim(bm_output *output, bm_error *err) {
    bm_names stale = {0};
    int64_t reclaimed = 0;
    bool ok = list_stale(output, &stale, &reclaimed, err) && check_disk(output, reclaimed, err) && claim(output, err);
    for (size_t i = 0; ok && i < stale.count; i++)
        if (unlink(stale.items[i]) != 0 && errno != ENOENT)
            ok = bm_fail_system(err, errno, "cannot remove %s", stale.items[i]);
    free(stale.items);
    return ok && bm_sync_folder(output->folder, err);
}

static bool create_files(bm_output *output, bm_error *err) {
    const bm_plan *plan = output->plan;
    bm_allow_open_files((int64_t)(plan->files.count + plan->source->store->files.count));
    for (size_t i = 0; i < plan->files.count; i++) {
        const bm_planned_file *file = &plan->files.items[i];
        const char *path = path_of(output, file->name, PARTIAL, err);
        if (!remember(output, path, err) || !bm_file_create(&output->files[i], path, file->bytes, err) ||
            !bm_file_write(&output->files[i], 0, file->header.data, (int64_t)file->header.length, err))
            return false;
    }
    return true;
}

bm_output *bm_output_begin(const bm_plan *plan, const char *folder, bool force, bm_error *err) {
    bm_output *output = bm_allocate_zeroed(1, sizeof *output, err);
    if (!output)
        return NULL;
    output->plan = plan;
    output->folder = folder;
    if ((output->files = bm_arena_allocate(&output->arena, plan->files.count, sizeof *output->files, err)) &&
        bm_output_check(folder, plan->source->store, force, err) &&
        bm_store_side_files(plan->source->store, &output->arena, &output->side_files, err) &&
        make_folder(output, folder, err) && clear_and_claim(output, err) && create_files(output, err))
        return output;
    bm_output_close(output);
    return NULL;
}

bool bm_output_write(const bm_output *output, int32_t tensor, int64_t offset, const void *data, int64_t bytes,
                     bm_error *err) {
    const bm_tensor *target = &output->plan->tensors.items[tensor];
    return bm_file_write(&output->files[target->file], target->offset + offset, data, bytes, err);
}

bool bm_output_write_packed(const bm_output *output, const bm_item *item, const bm_packed *packed, bm_error *err) {
    for (int part = 0; part < item->encoding.part_count; part++) {
        if (item->encoding.parts[part].arrangement == BM_WHOLE && packed->first_row)
            continue;
        bm_region region = bm_packed_region(packed, part);
        for (int64_t run = 0; run < region.runs; run++)
            if (!bm_output_write(output, item->tensors[part], region.offset + run * region.stride,
                                 packed->data[part] + run * region.run_bytes, region.run_bytes, err))
                return false;
    }
    return true;
}

/* ---- Finishing ---- */

/* The path for a new file of the output, whose folder is made if need be. */
static const char *prepare(bm_output *output, const char *name, bm_error *err) {
    const char *path = path_of(output, name, "", err);
    return path && make_folder(output, bm_path_parent(&output->arena, path, err), err) && remember(output, path, err)
               ? path
               : NULL;
}

static bool copy_side_file(bm_output *output, const char *name, void *buffer, bm_error *err) {
    bm_input from = {0};
    bm_file to = {0};
    const char *path = prepare(output, name, err);
    bool ok = path && bm_input_open(&from, &output->plan->source->store->place, name, err) &&
              bm_file_create(&to, path, 0, err);
    for (int64_t done = 0; ok && done < from.size; done += COPY_BYTES) {
        int64_t bytes = bm_min(COPY_BYTES, from.size - done);
        ok = bm_input_read(&from, done, buffer, bytes, err) && bm_file_write(&to, done, buffer, bytes, err);
    }
    ok = ok && bm_file_sync(&to, err);
    bm_file_close(&to);
    bm_input_close(&from);
    return ok;
}

static bool write_text(bm_output *output, const char *name, bm_text *text, bm_error *err) {
    const char *path = bm_text_check(text, err) ? prepare(output, name, err) : NULL;
    bool ok = path && bm_replace_file(path, text->data, text->length, err);
    bm_text_free(text);
    return ok;
}

static bool write_document(bm_output *output, const bm_document *document, bm_error *err) {
    bm_text text = {0};
    if (bm_json_write(document->json, document->style, &text, err))
        return write_text(output, document->path, &text, err);
    bm_text_free(&text);
    return false;
}

static bool write_index(bm_output *output, bm_error *err) {
    const bm_plan *plan = output->plan;
    const char **names = bm_arena_allocate(&output->arena, plan->files.count, sizeof *names, err);
    if (!names || plan->format->container != BM_SAFETENSORS)
        return names != NULL;
    for (size_t i = 0; i < plan->files.count; i++)
        names[i] = plan->files.items[i].name;
    bm_text text = {0};
    bm_safetensors_index(plan->tensors.items, plan->tensors.count, names, plan->parameters, &text);
    return write_text(output, BM_SAFETENSORS_INDEX, &text, err);
}

static bool name_weights(bm_output *output, bm_error *err) {
    for (size_t i = 0; i < output->plan->files.count; i++) {
        const char *path = prepare(output, output->plan->files.items[i].name, err);
        if (!path)
            return false;
        if (rename(output->files[i].path, path) != 0)
            return bm_fail_system(err, errno, "cannot rename %s", output->files[i].path);
    }
    return bm_sync_folder(output->folder, err);
}

bool bm_output_finish(bm_output *output, bm_error *err) {
    const bm_documents *documents = &output->plan->documents;
    void *buffer = bm_allocate(COPY_BYTES, 1, err);
    bool ok = buffer != NULL;
    for (size_t i = 0; ok && i < output->plan->files.count; i++)
        ok = bm_file_sync(&output->files[i], err);
    for (size_t i = 0; ok && i < output->side_files.count; i++)
        ok = copy_side_file(output, output->side_files.items[i], buffer, err);
    free(buffer);
    ok = ok && name_weights(output, err);
    for (int i = 1; ok && i < documents->count; i++)
        ok = write_document(output, &documents->items[i], err);
    if (!ok || !write_index(output, err) || !write_document(output, &documents->items[0], err) ||
        !bm_sync_folder(output->folder, err))
        return false;
    if (unlink(output->marker.path) != 0)
        return bm_fail_system(err, errno, "cannot remove %s", output->marker.path);
    output->finished = true;
    return bm_sync_folder(output->folder, err);
}

void bm_output_close(bm_output *output) {
    if (!output)
        return;
    for (size_t i = 0; output->files && i < output->plan->files.count; i++)
        bm_file_close(&output->files[i]);
    for (size_t i = output->written.count; !output->finished && i-- > 0;)
        remove(output->written.items[i]);
    bm_file_close(&output->marker);
    free(output->written.items);
    free(output->side_files.items);
    bm_arena_free(&output->arena);
    free(output);
}
