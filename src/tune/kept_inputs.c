#include "tune/kept_inputs.h"

#include "base/quantity.h"
#include "output/folder.h"

static int64_t input_bytes(const bm_network *network, int64_t tokens) {
    return tokens * network->widest_state * (int64_t)sizeof(float);
}

int64_t bm_kept_inputs_bytes(const bm_network *network, int64_t tokens) {
    return bm_stash_bytes(network->stage_count, input_bytes(network, tokens));
}

static bool put(void *context, int32_t stage, const bm_tape *input, bm_error *err) {
    const bm_kept_inputs *kept = context;
    return bm_stash_put(&kept->stash, stage, &(bm_parcel){stage, input, .tape_count = 1}, err);
}

static bool try_to_get(const bm_kept_inputs *kept, int32_t stage, const bm_tape *input, bool *whole, bm_error *err) {
    return bm_stash_get(&kept->stash, stage, &(bm_parcel){stage, input, .tape_count = 1}, whole, err);
}

static bool get(void *context, int32_t stage, const bm_tape *input, bm_error *err) {
    const bm_kept_inputs *kept = context;
    bool whole = false;
    return try_to_get(kept, stage, input, &whole, err) &&
           (whole || bm_fail(err, BITMILL_ERROR_IO, "%s was changed while it was in use", kept->path));
}

static bool open_state(bm_pass *pass, int32_t stage, bm_error *err) {
    bm_pass_end(pass);
    pass->stage = stage;
    return bm_tape_open(pass->state, pass->loader->space, pass->sequences * pass->length,
                        bm_stage_input_width(pass->loader->network, stage), err);
}

/* Below the head, the way back starts from a gradient that was saved, and wants only the shape of the last output. */
static bool take_up(bm_kept_inputs *kept, bm_pass *pass, int32_t stages, bm_error *err) {
    int32_t count = 0;
    for (bool whole = true; whole && count < stages && bm_stash_stage(&kept->stash, count) == count; count += whole)
        if (!open_state(pass, count, err) || !try_to_get(kept, count, pass->state, &whole, err))
            return false;
    bm_pass_end(pass);
    if (count == stages && stages < pass->loader->network->stage_count)
        return open_state(pass, stages, err);
    return !count || (open_state(pass, count - 1, err) && get(kept, count - 1, pass->state, err));
}

static bool find_path(bm_kept_inputs *kept, const char *gradients_path, bm_error *err) {
    const char *folder = bm_path_parent(&kept->arena, gradients_path, err);
    return folder && (kept->path = bm_path_join(&kept->arena, folder, BM_INPUTS_FILE, err));
}

bool bm_kept_inputs_open(bm_kept_inputs *kept, const char *gradients_path, bm_digest key, int64_t beside,
                         bm_backward *backward, int32_t stages, bm_error *err) {
    bm_pass *pass = &backward->pass;
    const bm_network *network = pass->loader->network;
    const int64_t tokens = pass->sequences * pass->length;
    if (!find_path(kept, gradients_path, err) ||
        !bm_stash_open(&kept->stash, kept->path, key, network->stage_count, input_bytes(network, tokens), beside, err))
        return false;
    if (!bm_stash_is_open(&kept->stash)) {
        bm_note(pass->loader->space->machine->observer,
                "the output's disk has no room for %s of activations, so the backward pass keeps them in memory and %s",
                bm_show_size(bm_kept_inputs_bytes(network, tokens)).text, bm_temporary_folder());
        return true;
    }
    backward->keeper = (bm_keeper){kept, put, get};
    return take_up(kept, pass, stages, err);
}

bool bm_kept_inputs_remove(bm_kept_inputs *kept, const char *gradients_path, bm_error *err) {
    bm_stash_close(&kept->stash);
    return find_path(kept, gradients_path, err) && bm_remove_work_file(kept->path, err);
}

void bm_kept_inputs_close(bm_kept_inputs *kept) {
    bm_stash_close(&kept->stash);
    bm_arena_free(&kept->arena);
}
