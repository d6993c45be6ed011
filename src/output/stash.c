#include "output/stash.h"

#include "base/sizes.h"

#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

enum { PAGE_BYTES = 4096, BLOCK_BYTES = 256 * 1024 };

/* A slot's first page. The tapes, the notes and the file follow it. */
typedef struct {
    uint64_t seal; /* of the key and the stage */
    uint64_t sum, file_sum;
    int64_t stage;
} label;

/* A walk along one slot, in either direction. */
typedef struct {
    const bm_stash *stash;
    bool puts;
    bm_pool *pool;
    int64_t at;
    const char *data; /* what lies from `at`, while it is hashed */
    int64_t bytes;
    atomic_uint_fast64_t sum; /* of its blocks' hashes, each seeded with its place */
} walk;

static uint64_t seal_of(const bm_stash *stash, int64_t stage) {
    return XXH3_64bits_withSeed(stash->key.text, strlen(stash->key.text), (uint64_t)stage);
}

static void hash_block(void *context, int64_t first, int64_t end) {
    walk *w = context;
    for (int64_t at = first * BLOCK_BYTES; at < bm_min(end * BLOCK_BYTES, w->bytes); at += BLOCK_BYTES)
        atomic_fetch_add(&w->sum, XXH3_64bits_withSeed(w->data + at, (size_t)bm_min(BLOCK_BYTES, w->bytes - at),
                                                       (uint64_t)(w->at + at)));
}

static bool move(walk *w, void *data, int64_t bytes, bm_error *err) {
    if (!(w->puts ? bm_file_write(&w->stash->file, w->at, data, bytes, err)
                  : bm_file_read(&w->stash->file, w->at, data, bytes, err)))
        return false;
    w->data = data;
    w->bytes = bytes;
    bm_pool_share(w->pool, bm_ceil_div(bytes, BLOCK_BYTES), 4, hash_block, w);
    w->at += bytes;
    return true;
}

static bool move_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    return move(context, views[0].data, views[0].rows * views[0].cols * (int64_t)sizeof(float), err);
}

static bool move_tapes_and_notes(walk *w, const bm_parcel *parcel, uint64_t *sum, bm_error *err) {
    bool ok = true;
    for (int i = 0; ok && i < parcel->tape_count; i++)
        ok = bm_sweep_run(&(bm_sweep){{&parcel->tapes[i]}, .writes = !w->puts}, move_stretch, w, err);
    ok = ok && (!parcel->note_bytes || move(w, parcel->notes, parcel->note_bytes, err));
    *sum = atomic_exchange(&w->sum, 0);
    return ok;
}

/* On getting, the file is written only with `restores`. */
static bool move_file(walk *w, const bm_file *file, bool restores, uint64_t *sum, bm_error *err) {
    char *block = bm_allocate(BLOCK_BYTES, 1, err);
    bool ok = block != NULL;
    for (int64_t at = 0; ok && at < file->size; at += BLOCK_BYTES) {
        const int64_t bytes = bm_min(BLOCK_BYTES, file->size - at);
        ok = (!w->puts || bm_file_read(file, at, block, bytes, err)) && move(w, block, bytes, err) &&
             (!restores || bm_file_write(file, at, block, bytes, err));
    }
    free(block);
    *sum = atomic_exchange(&w->sum, 0);
    return ok;
}

static int64_t slot_bytes_of(int64_t parcel_bytes) {
    return PAGE_BYTES + bm_round_up(parcel_bytes, PAGE_BYTES);
}

int64_t bm_stash_bytes(int64_t slots, int64_t parcel_bytes) {
    return slots * slot_bytes_of(parcel_bytes);
}

bool bm_stash_open(bm_stash *stash, const char *path, bm_digest key, int64_t slots, int64_t parcel_bytes,
                   int64_t beside, bm_error *err) {
    *stash = (bm_stash){.key = key, .slot_bytes = slot_bytes_of(parcel_bytes)};
    const int64_t bytes = bm_stash_bytes(slots, parcel_bytes);
    bm_error unusable;
    if (bm_path_kind_of(path) == BM_PATH_FILE && bm_file_open_to_write(&stash->file, path, true, &unusable) &&
        stash->file.size == bytes)
        return true;
    bm_stash_close(stash);
    unlink(path);
    bm_arena arena = {0};
    const char *folder = bm_path_parent(&arena, path, err);
    int64_t free_bytes = 0;
    bool ok = folder && bm_free_disk(folder, &free_bytes, err) &&
              (bytes + beside > free_bytes || bm_file_create(&stash->file, path, bytes, err));
    bm_arena_free(&arena);
    return ok;
}

static int64_t start_of(const bm_stash *stash, int64_t slot) {
    return slot * stash->slot_bytes;
}

bool bm_stash_put(const bm_stash *stash, int64_t slot, const bm_parcel *parcel, bm_error *err) {
    walk w = {stash, true, parcel->tapes->space->machine->pool, .at = start_of(stash, slot) + PAGE_BYTES};
    label mark = {seal_of(stash, parcel->stage), .stage = parcel->stage};
    return move_tapes_and_notes(&w, parcel, &mark.sum, err) &&
           (!parcel->file || move_file(&w, parcel->file, false, &mark.file_sum, err)) &&
           bm_file_write(&stash->file, start_of(stash, slot), &mark, sizeof mark, err);
}

static label label_of(const bm_stash *stash, int64_t slot) {
    label mark;
    bm_error unreadable;
    const bool sealed = bm_stash_is_open(stash) &&
                        bm_file_read(&stash->file, start_of(stash, slot), &mark, sizeof mark, &unreadable) &&
                        mark.seal == seal_of(stash, mark.stage);
    return sealed ? mark : (label){.stage = -1};
}

int32_t bm_stash_stage(const bm_stash *stash, int64_t slot) {
    return (int32_t)label_of(stash, slot).stage;
}

bool bm_stash_get(const bm_stash *stash, int64_t slot, const bm_parcel *parcel, bool *whole, bm_error *err) {
    const label mark = label_of(stash, slot);
    walk w = {stash, false, parcel->tapes->space->machine->pool, .at = start_of(stash, slot) + PAGE_BYTES};
    uint64_t sum = 0, file_sum = mark.file_sum;
    *whole = false;
    if (mark.stage != parcel->stage)
        return true;
    if (!move_tapes_and_notes(&w, parcel, &sum, err))
        return false;
    const int64_t file_start = w.at;
    if (parcel->file && !move_file(&w, parcel->file, false, &file_sum, err))
        return false;
    *whole = sum == mark.sum && file_sum == mark.file_sum;
    w.at = file_start;
    return !*whole || !parcel->file || move_file(&w, parcel->file, true, &file_sum, err);
}

void bm_stash_close(bm_stash *stash) {
    bm_file_close(&stash->file);
}
