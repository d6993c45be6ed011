#include "output/output.h"

#include "base/sizes.h"
#include "base/system.h"
#include "output/copies.h"
#include "output/digest.h"
#include "output/folder.h"
#include "output/joining.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SPARE_DESCRIPTORS = 256 };

/* Parts open their files for writing only: an NFS client then sends just the bytes that it changed, and never a whole
 * page in which another machine has bytes too. */
static bool open_files(bm_output *output, bm_error *err) {
    bm_allow_open_files((int64_t)(output->plan->files.count + output->plan->source->store->files.count) +
                        SPARE_DESCRIPTORS);
    for (size_t i = 0; i < output->plan->files.count; i++) {
        bm_weight_file *one = &output->files[i];
        bool renamed = output->progress.done && bm_path_kind_of(one->partial) == BM_PATH_ABSENT;
        if (!bm_file_open_to_write(&one->file, renamed ? one->whole : one->partial, output->to->parts == 1, err))
            return false;
    }
    return true;
}

static bool name_files(bm_output *output, bm_error *err) {
    const bm_plan *plan = output->plan;
    output->files = bm_arena_allocate(&output->arena, plan->files.count, sizeof *output->files, err);
    for (size_t i = 0; output->files && i < plan->files.count; i++) {
        bm_weight_file *one = &output->files[i];
        if (!(one->whole = bm_path_join(&output->arena, output->to->folder, plan->files.items[i].name, err)) ||
            !(one->partial = bm_arena_format(&output->arena, err, "%s" BM_PARTIAL, one->whole)))
            return false;
    }
    return output->files &&
           (output->gradients_path = bm_path_join(&output->arena, output->to->folder, BM_GRADIENTS_FILE, err)) &&
           (output->streams_path = bm_path_join(&output->arena, output->to->folder, BM_STREAMS_FILE, err)) &&
           (output->training_path = bm_path_join(&output->arena, output->to->folder, BM_TRAINING_FILE, err));
}

bm_output *bm_output_begin(const bm_plan *plan, const bm_destination *destination, bm_error *err) {
    bm_output *output = bm_allocate_zeroed(1, sizeof *output, err);
    if (!output)
        return NULL;
    const bm_store *store = plan->source->store;
    const char *folder = destination->folder, *journal = NULL;
    *output = (bm_output){.plan = plan, .to = destination, .made_folder = bm_path_kind_of(folder) == BM_PATH_ABSENT};
    output->joined = name_files(output, err) && bm_folder_check_place(folder, store, destination->force, err) &&
                     bm_documents_side_files(plan, store, &output->arena, &output->side_files, err) &&
                     bm_copy_identify(store, &output->progress.source, err) && bm_make_folder(folder, err) &&
                     (journal = bm_path_join(&output->arena, folder, BM_UNFINISHED_FILE, err)) &&
                     bm_journal_open(&output->journal, journal, err) && bm_output_join(output, err) &&
                     open_files(output, err);
    if (!output->joined) {
        bm_output_close(output, false);
        return NULL;
    }
    bm_journal_release(&output->journal);
    if (*destination->pass.text && !bm_output_hash_source(output, err)) {
        bm_output_close(output, false);
        return NULL;
    }
    return output;
}

/* Gives whether there is a journal. One that cannot be read leaves the header zeroed. */
static bool peek(const char *folder, bm_journal_header *header) {
    bm_arena arena = {0};
    bm_error ignored;
    bm_file journal = {0};
    const char *path = bm_path_join(&arena, folder, BM_UNFINISHED_FILE, &ignored);
    const bool found = path && bm_path_kind_of(path) == BM_PATH_FILE;
    if (!found || !bm_file_open(&journal, path, &ignored) || !bm_journal_read_header(&journal, header, &ignored))
        *header = (bm_journal_header){0};
    bm_file_close(&journal);
    bm_arena_free(&arena);
    return found;
}

bool bm_output_is_unfinished(const char *folder, const bm_digest *job) {
    bm_journal_header header;
    return peek(folder, &header) && (!job || bm_equal(header.job.text, job->text));
}

int bm_output_edition(const char *folder) {
    bm_journal_header header;
    return peek(folder, &header) ? header.edition : 0;
}

bm_progress_record bm_output_progress(const bm_output *output) {
    return output->progress;
}

int bm_output_fidelity(const bm_output *output) {
    return (int)bm_max(output->fidelity, output->progress.fidelity);
}

bool bm_output_write(bm_output *output, int32_t tensor, int64_t offset, const void *data, int64_t bytes,
                     bm_error *err) {
    const bm_tensor *target = &output->plan->tensors.items[tensor];
    bm_weight_file *one = &output->files[target->file];
    bool ok = true;
    for (int64_t done = 0, run = bytes; ok && done < bytes; done += run, run = bytes - done) {
        int64_t at = bm_tensor_locate(target, offset + done, &run);
        ok = bm_file_write(&one->file, at, (const char *)data + done, run, err);
    }
    if (!atomic_load(&one->dirty))
        atomic_store(&one->dirty, true);
    return ok;
}

static bool write_parts(bm_output *output, const bm_item *item, const bm_packed *packed, bm_error *err) {
    for (int part = 0; part < item->encoding.part_count; part++) {
        if (item->encoding.parts[part].arrangement == BM_WHOLE && !item->encoding.parts[part].matrix_rows &&
            packed->first_row)
            continue;
        bm_region region = bm_packed_region(packed, part);
        for (int64_t run = 0; run < region.runs; run++)
            if (!bm_output_write(output, item->tensors[part], region.offset + run * region.stride,
                                 packed->data[part] + run * region.run_bytes, region.run_bytes, err))
                return false;
    }
    return true;
}

static atomic_int *writers_of(const bm_output *output, const bm_item *item) {
    return &output->files[bm_item_file(output->plan, item)].writers;
}

bool bm_output_write_packed(bm_output *output, const bm_item *item, const bm_packed *packed, bm_error *err) {
    atomic_fetch_add(writers_of(output, item), 1);
    bool ok = write_parts(output, item, packed, err);
    atomic_fetch_sub(writers_of(output, item), 1);
    return ok;
}

bool bm_output_is_busy(const bm_output *output, const bm_item *item) {
    return atomic_load(writers_of(output, item)) > 0;
}

bool bm_output_read(const bm_output *output, int32_t tensor, int64_t offset, void *data, int64_t bytes, bm_error *err) {
    const bm_tensor *target = &output->plan->tensors.items[tensor];
    bool ok = true;
    for (int64_t done = 0, run = bytes; ok && done < bytes; done += run, run = bytes - done) {
        int64_t at = bm_tensor_locate(target, offset + done, &run);
        ok = bm_file_read(&output->files[target->file].file, at, (char *)data + done, run, err);
    }
    return ok;
}

bool bm_output_read_packed(const bm_output *output, const bm_item *item, const bm_packed *packed, bm_error *err) {
    for (int part = 0; part < item->encoding.part_count; part++) {
        bm_region region = bm_packed_region(packed, part);
        for (int64_t run = 0; run < region.runs; run++)
            if (!bm_output_read(output, item->tensors[part], region.offset + run * region.stride,
                                packed->data[part] + run * region.run_bytes, region.run_bytes, err))
                return false;
    }
    return true;
}

const char *bm_output_gradients_path(const bm_output *output) {
    return output->to->gradients ? output->to->gradients : output->gradients_path;
}

bm_digest bm_output_origin(const bm_output *output) {
    return bm_digest_more(output->to->pass, &output->progress.source.content, sizeof output->progress.source.content);
}

const char *bm_output_streams_path(const bm_output *output) {
    return output->streams_path;
}

const char *bm_output_training_path(const bm_output *output) {
    return output->training_path;
}

bm_digest bm_output_identity(const bm_output *output) {
    return bm_digest_more(output->header.job, &output->header.start, sizeof output->header.start);
}

/* Locks keep other runs away, but some shared file systems have none, and nothing keeps people away. */
static bool check_undisturbed(const bm_output *output, bm_error *err) {
    bm_journal_header header;
    if (!bm_journal_read_header(&output->journal, &header, err))
        return false;
    bool undisturbed = header.start == output->header.start && bm_file_is_in_place(&output->journal);
    for (size_t i = 0; undisturbed && i < output->plan->files.count; i++)
        undisturbed = !output->files[i].written || bm_file_is_in_place(&output->files[i].file);
    return undisturbed || bm_fail(err, BITMILL_ERROR_IO,
                                  "%s: its files were removed or replaced while being written; if parts were started "
                                  "together, this file system may have no locks, so start one before the others",
                                  output->to->folder);
}

static bool flush(bm_output *output, bm_error *err) {
    /* After a failed flush the system may report the next as good, with the data lost. */
    if (output->flush_failed)
        return bm_fail(err, BITMILL_ERROR_IO, "%s: cannot write", output->to->folder);
    for (bm_weight_file *one = output->files; one < output->files + output->plan->files.count; one++) {
        if (!atomic_exchange(&one->dirty, false))
            continue;
        one->written = true;
        output->flush_failed = !bm_file_sync(&one->file, err);
        if (output->flush_failed)
            return false;
    }
    return true;
}

bool bm_output_record(bm_output *output, bm_progress_record progress, bm_error *err) {
    if (!flush(output, err) || !check_undisturbed(output, err) ||
        !bm_journal_write(&output->journal, &output->header, output->to->part, &progress, err))
        return false;
    output->progress = progress;
    return true;
}

static bool count_done(bm_output *output, int *done, bm_error *err) {
    for (int part = 0; part < output->to->parts; part++) {
        bm_progress_record record;
        if (!bm_journal_read(&output->journal, &output->header, part, &record, err))
            return false;
        *done += record.done;
        output->fidelity = (int)bm_max(output->fidelity, record.fidelity);
    }
    return true;
}

/* Every step can be done again, so a run that is killed here is completed by the next. */
static bool complete_folder(bm_output *output, const bm_text *card, bm_error *err) {
    const bm_plan *plan = output->plan;
    const char *folder = output->to->folder;
    for (size_t i = 0; i < plan->files.count; i++) {
        const bm_text *header = &plan->files.items[i].header;
        if (!bm_file_write(&output->files[i].file, 0, header->data, (int64_t)header->length, err) ||
            !bm_file_sync(&output->files[i].file, err))
            return false;
    }
    if (!bm_documents_copy_side_files(&output->side_files, card, folder, err))
        return false;
    for (const bm_weight_file *one = output->files; one < output->files + plan->files.count; one++)
        if (rename(one->partial, one->whole) != 0 && !(errno == ENOENT && bm_path_kind_of(one->whole) == BM_PATH_FILE))
            return bm_fail_system(err, errno, "%s: cannot rename", one->partial);
    return bm_sync_folder(folder, err) && bm_documents_write(plan, folder, err) && bm_folder_remove_work(folder, err) &&
           bm_sync_folder(folder, err) &&
           (unlink(output->journal.path) == 0 ||
            bm_fail_system(err, errno, "%s: cannot remove", output->journal.path)) &&
           bm_sync_folder(folder, err);
}

bool bm_output_finish(bm_output *output, const bm_text *card, bool *complete, bm_error *err) {
    bool gone = false;
    int done = 0;
    if (!bm_output_vouch(output, err))
        return false;
    bm_progress_record progress = output->progress;
    progress.done = true;
    if (!bm_output_record(output, progress, err) || !bm_journal_acquire(&output->journal, &gone, err) ||
        (!gone && !count_done(output, &done, err)))
        return false;
    *complete = done == output->to->parts && bm_output_check_parts(output, err) && complete_folder(output, card, err);
    return *complete || done < output->to->parts;
}

void bm_output_close(bm_output *output, bool abandon) {
    if (!output)
        return;
    bool removes = output->vacant || (abandon && output->joined && output->to->parts == 1 && !output->progress.done);
    for (size_t i = 0; output->files && i < output->plan->files.count; i++) {
        bm_file_close(&output->files[i].file);
        if (removes && output->files[i].partial)
            unlink(output->files[i].partial);
    }
    bm_error ignored;
    if (removes) {
        bm_folder_remove_work(output->to->folder, &ignored);
        if (output->journal.path)
            unlink(output->journal.path);
    }
    bm_file_close(&output->journal);
    if (output->made_folder && (removes || !output->joined))
        rmdir(output->to->folder);
    free(output->side_files.items);
    bm_arena_free(&output->arena);
    free(output);
}
