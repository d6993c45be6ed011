/* Damage that a job meets as it reads a source, in numbers that are finite and so would decode without complaint.
 * They are those that `check` calls errors, judged where they are at hand anyway, so that nothing is read twice. */
#pragma once

#include "format/packing/stored.h"
#include "scheme/tile.h"

#include <stdatomic.h>

/* One for all of a job's threads. Set the first two members and zero the last. */
typedef struct bm_watch {
    const bm_store *store;
    bm_observer *observer;
    atomic_bool warned; /* --allow-unsound let damage pass, which is said once */
} bm_watch;

/* Each refuses damage as unsound. The first takes rows of a quantized module. The second takes some values of a plain
 * tensor, none of them NaN, with their largest magnitude. */
bool bm_watch_tile(bm_watch *watch, const bm_kernels *kernels, const bm_stored *stored, const bm_tile *tile,
                   bm_error *err);
bool bm_watch_floats(bm_watch *watch, const bm_stored *stored, float peak, const float *values, bm_error *err);

/* Whether a plain tensor is one scale of a quantized attention or of its cache. */
bool bm_stored_is_attention_scale(const bm_stored *stored);

/* Whether it may be a mask or a bound, and so rightly hold an infinity. */
bool bm_stored_may_be_mask(const bm_stored *stored);
