#include "jobs/calibrate_parts.h"

#include "jobs/calibrate_output.h"
#include "jobs/paths.h"
#include "measure/merging.h"
#include "output/copies.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct {
    const bm_call *call;
    const bm_network *network;
    const bm_batch *batch;
    bm_calibration_part *part;
    const char *folder;
    bm_file journal;
    bm_journal_header header;
    bm_copy source; /* as it was when this part joined */
    bm_arena arena;
} sharing;

static int64_t first_window(const sharing *s, int part) {
    return s->batch->windows * part / s->part->parts;
}

static bm_text_share share_of(sharing *s, int part, bm_error *err) {
    return (bm_text_share){bm_arena_format(&s->arena, err, "%s/%d.safetensors", s->folder, part + 1),
                           (first_window(s, part + 1) - first_window(s, part)) * s->batch->length};
}

static const char *draft_of(sharing *s, bm_error *err) {
    return bm_path_join(&s->arena, s->folder, "merged", err);
}

static bool claim(sharing *s, int first, int last, bm_error *err) {
    return bm_journal_claim(&s->journal, first, last) ||
           bm_fail(err, BITMILL_ERROR_IO, "%s is being written by another bitmill; wait for it, or choose another name",
                   s->folder);
}

static void remove_shares(sharing *s) {
    bm_error ignored;
    for (int part = 0; s->header.parts && part <= s->header.parts; part++) {
        const char *path = part < s->header.parts ? share_of(s, part, &ignored).path : draft_of(s, &ignored);
        if (path)
            unlink(path);
    }
}

/* Nothing in the folder may have a name that the parts will write. */
static bool check_unused(sharing *s, bm_error *err) {
    const char *taken = !s->header.parts && s->journal.size ? s->journal.path : NULL;
    for (int part = 0; !taken && part <= s->part->parts; part++) {
        const char *path = part < s->part->parts ? share_of(s, part, err).path : draft_of(s, err);
        if (!path)
            return false;
        taken = bm_path_kind_of(path) != BM_PATH_ABSENT ? path : NULL;
    }
    if (taken && !s->journal.size)
        unlink(s->journal.path);
    return !taken || bm_fail(err, BITMILL_ERROR_INPUT,
                             "%s is not known to be an earlier part's, and would be replaced; move it away, or choose "
                             "another name",
                             taken);
}

static bool begin_job(sharing *s, const bm_digest *job, bm_error *err) {
    if (s->header.parts && !s->call->options->force)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s holds parts of a calibration with another model, text, windows or number of parts; run the "
                       "same command to go on with it, or pass --force to start again",
                       s->folder);
    if (!claim(s, 0, BM_MOST_PARTS, err))
        return false;
    remove_shares(s); /* while the header still says that they are ours */
    if (!check_unused(s, err) || !bm_journal_clear(&s->journal, err))
        return false;
    s->header = (bm_journal_header){.job = *job, .parts = s->part->parts};
    bm_journal_unclaim(&s->journal, 0, BM_MOST_PARTS);
    return bm_journal_write_header(&s->journal, &s->header, err);
}

static bool compare_sources(sharing *s, bool *same, bm_error *err) {
    for (int part = 0; *same && part < s->header.parts; part++) {
        bm_progress_record record;
        if (!bm_journal_read(&s->journal, &s->header, part, &record, err))
            return false;
        *same = !record.source.content || record.source.content == s->source.content;
    }
    return true;
}

static bool is_done(sharing *s, int part, bool *done, bm_error *err) {
    bm_progress_record record;
    const char *path = share_of(s, part, err).path;
    if (!path || !bm_journal_read(&s->journal, &s->header, part, &record, err))
        return false;
    *done = record.done && bm_path_kind_of(path) == BM_PATH_FILE;
    return true;
}

/* A part that has work to do says which source it reads before any other can join. */
static bool join(sharing *s, bool *done, bm_error *err) {
    const char *path = bm_path_join(&s->arena, s->folder, "journal", err);
    const bm_store *store = s->network->source->store;
    bm_digest job;
    if (!path || !bm_digest_calibration(s->network, s->batch, &job, err) || !bm_copy_identify(store, &s->source, err) ||
        !bm_copy_hash_all(store, &s->call->machine, &s->source.content, err) || !bm_make_folder(s->folder, err) ||
        !bm_journal_open(&s->journal, path, err) || !bm_journal_read_header(&s->journal, &s->header, err))
        return false;
    bool same = s->header.parts == s->part->parts && bm_equal(s->header.job.text, job.text);
    int part = s->part->part;
    if (!compare_sources(s, &same, err) || !(same || begin_job(s, &job, err)) || !claim(s, part, part, err) ||
        !is_done(s, part, done, err) ||
        !(*done || bm_journal_write(&s->journal, &s->header, part, &(bm_progress_record){.source = s->source}, err)))
        return false;
    bm_journal_release(&s->journal);
    return true;
}

static bool check_unchanged(const sharing *s, bm_error *err) {
    const bm_store *store = s->network->source->store;
    bm_copy now;
    if (!bm_copy_identify(store, &now, err))
        return false;
    return now.stamp == s->source.stamp ||
           (bm_copy_hash_all(store, &s->call->machine, &now.content, err) &&
            (now.content == s->source.content ||
             bm_fail(err, BITMILL_ERROR_INPUT,
                     "%s was changed while it was being read; run the parts again with --force", store->path)));
}

static bool measure_share(sharing *s, bm_error *err) {
    int part = s->part->part;
    bm_batch own = {.ids = s->batch->ids + first_window(s, part) * s->batch->length,
                    .windows = first_window(s, part + 1) - first_window(s, part),
                    .length = s->batch->length};
    const char *path = share_of(s, part, err).path;
    bm_expert_use use;
    return path && bm_calibrate(s->network, &s->call->machine, &own, path, &use, err) && check_unchanged(s, err) &&
           bm_sync_folder(s->folder, err) &&
           bm_journal_write(&s->journal, &s->header, part, &(bm_progress_record){.source = s->source, .done = true},
                            err);
}

static bool merge(sharing *s, bm_error *err) {
    const char *output = s->call->output, *draft = draft_of(s, err);
    const char *parent = draft ? bm_path_parent(&s->arena, output, err) : NULL;
    bm_text_share *shares = parent ? bm_arena_allocate(&s->arena, (size_t)s->part->parts, sizeof *shares, err) : NULL;
    for (int part = 0; shares && part < s->part->parts; part++)
        if (!(shares[part] = share_of(s, part, err)).path)
            return false;
    if (!shares || !bm_merge_statistics(s->network->source, shares, s->part->parts, draft, &s->part->use, err))
        return false;
    if (!bm_publish_statistics(s->call, s->network->source, s->batch, draft, err) || !bm_sync_folder(parent, err))
        return false;
    remove_shares(s);
    unlink(s->journal.path);
    bm_file_close(&s->journal); /* first, or NFS would keep a hidden file in the folder */
    rmdir(s->folder);
    s->part->complete = true;
    return true;
}

static bool merge_if_last(sharing *s, bm_error *err) {
    bool gone = false, done = true;
    if (!bm_journal_acquire(&s->journal, &gone, err))
        return false;
    for (int part = 0; !gone && done && part < s->part->parts; part++)
        if (!is_done(s, part, &done, err))
            return false;
    return gone || !done || merge(s, err);
}

bool bm_calibrate_part(const bm_call *call, const bm_network *network, const bm_batch *batch, bm_calibration_part *part,
                       bm_error *err) {
    if (batch->windows < part->parts)
        return bm_fail(err, BITMILL_ERROR_USAGE, "%d parts cannot share %lld windows; raise --windows, or use fewer",
                       part->parts, (long long)batch->windows);
    sharing s = {call, network, batch, .part = part};
    bool done = false;
    bool ok = (s.folder = bm_arena_format(&s.arena, err, "%s.parts", call->output)) &&
              bm_call_check_outside(network->source->store, s.folder, err) && join(&s, &done, err) &&
              (done || measure_share(&s, err)) && merge_if_last(&s, err);
    bm_file_close(&s.journal);
    bm_arena_free(&s.arena);
    return ok;
}
