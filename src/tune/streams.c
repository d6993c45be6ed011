#include "tune/streams.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "engine/backward.h"
#include "output/digest.h"

#include <stdlib.h>

enum { SLOTS = 2, STREAMS = 2 };

static int64_t note_bytes(const bm_tuning_job *job) {
    return (int64_t)sizeof(bm_expert_use) + bm_tuned_tiles_marks(job->tuned_tiles, NULL, false);
}

static int64_t parcel_bytes(const bm_tuning_job *job) {
    const int64_t tokens = job->text->windows * job->text->length;
    return STREAMS * tokens * job->network->widest_state * (int64_t)sizeof(float) + note_bytes(job);
}

int64_t bm_streams_bytes(const bm_tuning_job *job) {
    return bm_stash_bytes(SLOTS, parcel_bytes(job));
}

static const bm_file *statistics_of(const bm_streams *streams) {
    return streams->gatherer ? bm_gatherer_file(streams->gatherer) : streams->job->gathered;
}

bool bm_streams_open(bm_streams *streams, const bm_tuning_job *job, bm_gatherer *gatherer, int64_t beside,
                     bm_error *err) {
    *streams = (bm_streams){job, gatherer, .note_bytes = note_bytes(job)};
    const bm_file *statistics = statistics_of(streams);
    const int64_t bytes = parcel_bytes(job) + (statistics ? statistics->size : 0);
    const bm_digest key = bm_digest_more(bm_output_identity(job->output), BITMILL_VERSION, sizeof BITMILL_VERSION);
    if (!(streams->notes = bm_allocate_zeroed(streams->note_bytes, 1, err)) ||
        !bm_stash_open(&streams->stash, bm_output_streams_path(job->output), key, SLOTS, bytes,
                       beside + bm_tuned_tiles_plan(job->tuned_tiles)->file_bytes, err))
        return false;
    if (!bm_stash_is_open(&streams->stash))
        bm_note(
            job->machine->observer,
            "the disk has no room for %s of activations, so a run that is stopped will run its finished layers again",
            bm_show_size(bm_stash_bytes(SLOTS, bytes)).text);
    return true;
}

static bm_parcel parcel_of(const bm_streams *streams, const bm_pass *pass, const bm_file *statistics) {
    return (bm_parcel){pass->stage, pass->state, STREAMS, streams->notes, streams->note_bytes, statistics};
}

static bool restore_stage(bm_streams *streams, bm_pass *pass, int32_t stage, bm_error *err) {
    bm_gatherer *gatherer = streams->gatherer;
    bool ok = true, whole = false;
    pass->stage = stage;
    for (int s = 0; ok && s < STREAMS; s++)
        ok = bm_tape_open(&pass->state[s], pass->loader->space, pass->sequences * pass->length,
                          bm_stage_input_width(streams->job->network, stage), err);
    const bm_parcel parcel = parcel_of(streams, pass, gatherer ? bm_gatherer_file(gatherer) : NULL);
    ok = ok && bm_stash_get(&streams->stash, stage % SLOTS, &parcel, &whole, err);
    if (!ok || !whole) {
        bm_pass_end(pass);
        return ok;
    }
    if (gatherer)
        memcpy(bm_gatherer_use(gatherer), streams->notes, sizeof(bm_expert_use));
    bm_tuned_tiles_marks(streams->job->tuned_tiles, streams->notes + sizeof(bm_expert_use), true);
    return true;
}

/* Layer L is stage L + 1, so the input of stage S follows S - 1 layers. */
bool bm_streams_restore(bm_streams *streams, bm_pass *pass, int64_t rounded, bm_error *err) {
    rounded = bm_min(rounded, streams->job->network->stage_count - 2);
    for (int32_t stage = (int32_t)rounded + 1; stage > 1 && !pass->stage; stage--)
        if (bm_stash_stage(&streams->stash, stage % SLOTS) == stage && !restore_stage(streams, pass, stage, err))
            return false;
    const int64_t again = rounded - bm_max(pass->stage - 1, 0);
    if (again > 0)
        bm_note(streams->job->machine->observer,
                "%s finished %s run again, but not tuned again, since the folder lacks the activations",
                bm_show_count(again).text, again == 1 ? "layer is" : "layers are");
    return true;
}

bool bm_streams_keep(bm_streams *streams, const bm_pass *pass, bm_error *err) {
    if (!bm_stash_is_open(&streams->stash))
        return true;
    if (streams->gatherer)
        memcpy(streams->notes, bm_gatherer_use(streams->gatherer), sizeof(bm_expert_use));
    bm_tuned_tiles_marks(streams->job->tuned_tiles, streams->notes + sizeof(bm_expert_use), false);
    const bm_parcel parcel = parcel_of(streams, pass, statistics_of(streams));
    return bm_stash_put(&streams->stash, pass->stage % SLOTS, &parcel, err);
}

void bm_streams_close(bm_streams *streams) {
    bm_stash_close(&streams->stash);
    free(streams->notes);
    streams->notes = NULL;
}
