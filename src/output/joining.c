#include "output/joining.h"

#include "base/quantity.h"
#include "output/copies.h"
#include "output/folder.h"
#include "output/older.h"

#include <stdio.h>

static bool check_disk(const bm_output *output, int64_t reclaimed, bm_error *err) {
    int64_t needed = 0, free_bytes = 0;
    if (!bm_documents_bytes(output->plan, &output->side_files, &needed, err) ||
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

static bool find_older(const bm_output *output, bool resumes, bm_older *older, bm_error *err) {
    bm_intent intent = {.folder = output->to->folder,
                        .copied = &output->side_files,
                        .inputs = output->to->inputs,
                        .named = output->plan->format->container->self_describing ? &output->plan->files : NULL,
                        .aligned = output->plan->format->container->manifest != NULL,
                        .begun = output->header.parts > 0,
                        .resumes = resumes};
    return bm_older_find(older, &intent, err);
}

static bool start_afresh(bm_output *output, bm_error *err) {
    const char *folder = output->to->folder;
    bm_older older = {0};
    if (!bm_journal_claim(&output->journal, 0, BM_MOST_PARTS))
        return fail_in_use(output, err);
    bool ok = find_older(output, false, &older, err) && check_disk(output, older.bytes, err) &&
              bm_journal_clear(&output->journal, err) && bm_sync_folder(folder, err);
    output->vacant |= ok;
    /* Removing a hard link to a file of the source changes that file's stamp. */
    ok = ok && bm_older_remove(&older, folder, err) &&
         (!older.paths.count || bm_copy_identify(output->plan->source->store, &output->progress.source, err));
    bm_older_free(&older);
    for (size_t i = 0; ok && i < output->plan->files.count; i++) {
        bm_weight_file *one = &output->files[i];
        ok = bm_file_create(&one->file, one->partial, output->plan->files.items[i].bytes, err) &&
             bm_file_sync(&one->file, err);
        bm_file_close(&one->file);
    }
    const char *commit = output->plan->source->store->place.commit;
    /* This job has derived its inputs in the edition that it found, and so must a run that goes on with it. */
    const int edition = output->header.edition ? output->header.edition : BM_EDITION;
    output->header = (bm_journal_header){.job = output->to->job, .parts = output->to->parts, .edition = edition};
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

/* ---- Whether recorded work was made from the bytes of this run's copy of the source ---- */

typedef enum kinship { SAME_BYTES, OTHER_BYTES, NOT_KNOWN } kinship;

static bool hash_for_part(const bm_output *output, int part, uint64_t *content, bm_error *err) {
    const bm_destination *to = output->to;
    return to->parts == 1 || *to->pass.text
               ? bm_copy_hash_all(output->plan->source->store, to->machine, content, err)
               : bm_copy_hash_part(output->plan, part, to->parts, to->machine, content, err);
}

bool bm_output_hash_source(bm_output *output, bm_error *err) {
    uint64_t *content = &output->progress.source.content;
    return *content || hash_for_part(output, output->to->part, content, err);
}

/* `then` is the copy that `part` read. A record without a stamp has only the job's digest and its time to show. */
static bool compare_copy(bm_output *output, int part, const bm_copy *then, kinship *found, bm_error *err) {
    const bm_copy *now = &output->progress.source;
    bool own = part == output->to->part, modified = own && then->place && then->state != now->state;
    if (!then->stamp || then->stamp == now->stamp || !then->content) {
        *found = modified ? OTHER_BYTES : !then->stamp || then->stamp == now->stamp ? SAME_BYTES : NOT_KNOWN;
        return true;
    }
    uint64_t content = 0;
    bool as_own = own || *output->to->pass.text;
    if (!(as_own ? bm_output_hash_source(output, err) : hash_for_part(output, part, &content, err)))
        return false;
    *found = then->content == (as_own ? now->content : content) ? SAME_BYTES : OTHER_BYTES;
    return true;
}

/* Whether another part read the source in the same place, before it was last modified. */
static bool was_modified_since_other_part(const bm_output *output) {
    const bm_copy *now = &output->progress.source;
    for (int part = 0; part < output->header.parts; part++) {
        bm_progress_record record;
        bm_error ignored;
        if (part != output->to->part && bm_journal_read(&output->journal, &output->header, part, &record, &ignored) &&
            record.source.place == now->place && record.source.state != now->state)
            return true;
    }
    return false;
}

bool bm_output_vouch(bm_output *output, bm_error *err) {
    const bm_store *store = output->plan->source->store;
    bm_copy *now = &output->progress.source, then = *now;
    kinship found = SAME_BYTES;
    bool ok = bm_copy_identify(store, now, err) && compare_copy(output, output->to->part, &then, &found, err);
    if (ok && found == NOT_KNOWN)
        return bm_fail(err, BITMILL_ERROR_IO,
                       "%s: its files were replaced, linked or given other permissions while they "
                       "were being read, so this run's work must be done again",
                       store->path);
    if (ok && found == OTHER_BYTES)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s was changed while it was being read; run the job again%s",
                       store->path, output->to->parts > 1 ? " with --force" : "");
    now->content = then.content;
    for (int part = 0; ok && !now->content && part < output->to->parts; part++) {
        bm_progress_record other;
        ok = part == output->to->part || (bm_journal_read(&output->journal, &output->header, part, &other, err) &&
                                          (other.source.stamp == now->stamp || bm_output_hash_source(output, err)));
    }
    return ok;
}

bool bm_output_check_parts(bm_output *output, bm_error *err) {
    bm_text erased = {0};
    bool ok = true;
    for (int part = 0; ok && part < output->to->parts; part++) {
        bm_progress_record record;
        kinship found = SAME_BYTES;
        ok = bm_journal_read(&output->journal, &output->header, part, &record, err) &&
             compare_copy(output, part, &record.source, &found, err) &&
             (found == SAME_BYTES ||
              bm_journal_write(&output->journal, &output->header, part, &(bm_progress_record){0}, err));
        if (found != SAME_BYTES)
            bm_text_format(&erased, "%s--part %d/%d", erased.length ? ", " : "", part + 1, output->to->parts);
    }
    ok = ok && bm_text_check(&erased, err) &&
         (!erased.length ||
          bm_fail(err, BITMILL_ERROR_INPUT,
                  "%s: other parts read a source that differs from %s, or that has changed since, so their work is "
                  "discarded; run these again on the same source: %.1000s",
                  output->to->folder, output->plan->source->store->path, erased.data));
    bm_text_free(&erased);
    return ok;
}

/* ---- Going on ---- */

static const char SOURCE_CHANGED[] = "the source's files have changed since";

/* Gives why the journal stands for another job than this one, or NULL. */
static const char *difference_of_job(bm_output *output) {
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
    return was_modified_since_other_part(output) ? SOURCE_CHANGED : NULL;
}

/* The last part to be done may have given them their names. */
static bool has_all_files(const bm_output *output, bool done) {
    bm_error ignored;
    for (size_t i = 0; i < output->plan->files.count; i++) {
        const bm_weight_file *one = &output->files[i];
        bm_file file = {0};
        bool sound =
            (bm_file_open(&file, one->partial, &ignored) || (done && bm_file_open(&file, one->whole, &ignored))) &&
            file.size == output->plan->files.items[i].bytes;
        bm_file_close(&file);
        if (!sound)
            return false;
    }
    return true;
}

static bool find_obstacle(bm_output *output, const bm_progress_record *own, kinship *found, const char **obstacle,
                          bm_error *err) {
    if ((*obstacle = difference_of_job(output)))
        return true;
    if (!compare_copy(output, output->to->part, &own->source, found, err))
        return false;
    *obstacle = *found == OTHER_BYTES ? SOURCE_CHANGED
                : !has_all_files(output, own->done && *found == SAME_BYTES)
                    ? "some of its files are missing or cut short"
                    : NULL;
    return true;
}

/* Work from a copy that cannot be shown to be the same is done again. It was quick, or it would have a hash. */
static bool resume(bm_output *output, bm_progress_record own, kinship found, bm_error *err) {
    bm_older older = {0};
    bool ok = find_older(output, true, &older, err);
    bm_older_free(&older);
    if (ok && found == NOT_KNOWN) {
        bm_note(output->to->machine->observer, "the source's files were replaced, linked or given other permissions "
                                               "since the earlier run, so its work is done again");
        return bm_journal_write(&output->journal, &output->header, output->to->part, &output->progress, err);
    }
    output->progress.source.content = own.source.content;
    own.source = output->progress.source;
    output->progress = own;
    return ok;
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
    const char *obstacle = NULL;
    kinship found = SAME_BYTES;
    if (!bm_journal_read(&output->journal, header, to->part, &own, err) ||
        (header->parts && !find_obstacle(output, &own, &found, &obstacle, err)))
        return false;
    if (obstacle && !to->force)
        return fail_other_job(output, obstacle, err);
    if (header->parts && !obstacle)
        return resume(output, own, found, err);
    return start_afresh(output, err) &&
           (bm_journal_claim(&output->journal, to->part, to->part) || fail_in_use(output, err));
}
