#include "mill/joining.h"

#include "base/quantity.h"
#include "mill/folder.h"
#include "mill/papers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static bool check_disk(const bm_output *output, int64_t reclaimed, bm_error *err) {
    int64_t needed = 0, free_bytes = 0;
    if (!bm_papers_bytes(output->plan, &output->side_files, &needed, err) ||
        !bm_free_disk(output->to->folder, &free_bytes, err))
        return false;
    needed += output->plan->file_bytes;
    return needed <= free_bytes + reclaimed ||
           bm_fail(err, BITMILL_ERROR_IO,
                   "%s: the output needs %s, and the disk has %s free; free some space or write elsewhere",
                   output->to->folder, bm_show_size(needed).text, bm_show_size(free_bytes + reclaimed).text);
}

static bool fail_in_use(const bm_output *output, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_IO,
                   "%s is being written by another bitmill; wait for it, or choose another folder", output->to->folder);
}

static bool start_afresh(bm_output *output, bm_error *err) {
    const char *folder = output->to->folder;
    bm_names stale = {0};
    int64_t reclaimed = 0;
    if (!bm_journal_claim(&output->journal, 0, BM_MOST_PARTS))
        return fail_in_use(output, err);
    bool ok = bm_folder_list_stale(&output->arena, folder, &stale, &reclaimed, err) &&
              check_disk(output, reclaimed, err) && bm_journal_clear(&output->journal, err) &&
              bm_sync_folder(folder, err);
    output->vacant |= ok;
    for (size_t i = 0; ok && i < stale.count; i++)
        ok = unlink(stale.items[i]) == 0 || errno == ENOENT ||
             bm_fail_system(err, errno, "%s: cannot remove", stale.items[i]);
    free(stale.items);
    for (size_t i = 0; ok && i < output->plan->files.count; i++) {
        bm_weight_file *one = &output->files[i];
        ok = bm_file_create(&one->file, one->partial, output->plan->files.items[i].bytes, err) &&
             bm_file_sync(&one->file, err);
        bm_file_close(&one->file);
    }
    const char *commit = output->plan->source->store->place.commit;
    output->header = (bm_journal_header){.job = output->to->job, .parts = output->to->parts};
    snprintf(output->header.commit, sizeof output->header.commit, "%s", commit ? commit : "");
    ok = ok && bm_sync_folder(folder, err) && bm_journal_write_header(&output->journal, &output->header, err);
    output->vacant &= !ok;
    bm_journal_unclaim(&output->journal, 0, BM_MOST_PARTS);
    return ok;
}

static bool fail_other_job(const bm_output *output, const char *difference, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s holds an unfinished output, and %s; run the same command on the same source to go on "
                   "with it, or pass --force to start again",
                   output->to->folder, difference);
}

/* A part's own copy must be as it was, and so must one that another part read in the same place. */
static bool has_source_changed(const bm_output *output) {
    const bm_copy *now = &output->progress.source;
    for (int part = 0; part < output->header.parts; part++) {
        bm_progress_record record;
        bm_error ignored;
        if (bm_journal_read(&output->journal, &output->header, part, &record, &ignored) && record.source.place &&
            (part == output->to->part || record.source.place == now->place) && record.source.state != now->state)
            return true;
    }
    return false;
}

/* Gives why the work that the journal stands for cannot be taken up, or NULL. */
static const char *obstacle_to_resuming(bm_output *output, const bm_progress_record *own) {
    const bm_journal_header *header = &output->header;
    const bm_place *place = &output->plan->source->store->place;
    bm_error ignored;
    if (*header->commit && place->commit && !bm_equal(header->commit, place->commit)) {
        const char *advice = bm_arena_format(&output->arena, &ignored, "it was begun from another commit, %s@%s",
                                             place->hub_name, header->commit);
        return advice ? advice : "it was begun from another commit";
    }
    if (!bm_equal(header->job.text, output->to->job.text))
        return "it was begun from another source, recipe, text or options";
    if (header->parts != output->to->parts)
        return "it was begun in another number of parts";
    if (has_source_changed(output))
        return "the source's files have changed since";
    for (size_t i = 0; i < output->plan->files.count; i++) {
        const bm_weight_file *one = &output->files[i];
        bm_file file = {0};
        bool sound =
            (bm_file_open(&file, one->partial, &ignored) || (own->done && bm_file_open(&file, one->whole, &ignored))) &&
            file.size == output->plan->files.items[i].bytes;
        bm_file_close(&file);
        if (!sound)
            return "some of its files are missing or cut short";
    }
    return NULL;
}

bool bm_output_join(bm_output *output, bm_error *err) {
    const bm_destination *to = output->to;
    const bm_journal_header *header = &output->header;
    bm_progress_record own;
    if (!bm_journal_read_header(&output->journal, &output->header, err))
        return false;
    output->vacant = !header->parts;
    if (!bm_journal_claim(&output->journal, to->part, to->part))
        return fail_in_use(output, err);
    /* The journal that let us in may have been that of a job that has since finished. */
    if (!header->parts && !to->force && !bm_folder_check_unused(to->folder, err))
        return false;
    if (!bm_journal_read(&output->journal, header, to->part, &own, err))
        return false;
    const char *obstacle = header->parts ? obstacle_to_resuming(output, &own) : NULL;
    if (obstacle && !to->force)
        return fail_other_job(output, obstacle, err);
    if (header->parts && !obstacle) {
        own.source = output->progress.source;
        output->progress = own;
        return true;
    }
    return start_afresh(output, err) &&
           (bm_journal_claim(&output->journal, to->part, to->part) || fail_in_use(output, err));
}
