/* Activations that a killed job would otherwise compute again, in the numbered slots of one file. Nothing is flushed:
 * a slot carries a hash of what was put there, so one that a power cut has torn, or that is of another job, is known.
 */
#pragma once

#include "engine/tape.h"
#include "output/journal.h"

/* Zero-initialised means closed. */
typedef struct bm_stash {
    bm_file file;
    bm_digest key;
    int64_t slot_bytes;
} bm_stash;

/* What one slot holds. Whoever gets it gives the sizes that were put. */
typedef struct bm_parcel {
    int32_t stage; /* whose input the tapes are */
    const bm_tape *tapes;
    int tape_count;
    void *notes; /* may be NULL, with no bytes */
    int64_t note_bytes;
    const bm_file *file; /* a copy of all of it; or NULL, which on getting leaves that out */
} bm_parcel;

/* The size of a file whose parcels have up to `parcel_bytes`. */
int64_t bm_stash_bytes(int64_t slots, int64_t parcel_bytes);

/* Opens the file at `path`, or makes one. It stays closed, which is no failure, if the disk would then have no room for
 * `beside` more bytes. The caller keeps other runs away, and `path` alive. */
bool bm_stash_open(bm_stash *stash, const char *path, bm_digest key, int64_t slots, int64_t parcel_bytes,
                   int64_t beside, bm_error *err);

static inline bool bm_stash_is_open(const bm_stash *stash) {
    return stash->file.path != NULL;
}

bool bm_stash_put(const bm_stash *stash, int64_t slot, const bm_parcel *parcel, bm_error *err);

/* The stage that the slot claims to hold for this key, or -1. */
int32_t bm_stash_stage(const bm_stash *stash, int64_t slot);

/* Fills the parcel. Unless it proves `whole`, the tapes and notes are spoilt, and the file is left as it was. */
bool bm_stash_get(const bm_stash *stash, int64_t slot, const bm_parcel *parcel, bool *whole, bm_error *err);

void bm_stash_close(bm_stash *stash);
