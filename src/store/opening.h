/* What the readers of each container share while a store is being opened. */
#pragma once

#include "store/scan.h"
#include "store/store.h"

typedef struct bm_opening {
    bm_store *store;
    bool tolerant;
    bm_observer *observer;
} bm_opening;

/* The `open` of safetensors. Like every container's, it ends with bm_opening_sort. */
bool bm_read_shards(const bm_opening *opening, bm_error *err);

/* Adds these safetensors files to the store, and their tensors. */
bool bm_read_safetensors(const bm_opening *opening, const char *const *names, size_t count, bm_error *err);

/* The last step for a model that was named on a hub. */
bool bm_settle_hub_store(bm_store *store, const bm_store_options *options, bm_error *err);

/* Abandons the fetches that are under way. */
void bm_stop_streaming(bm_store *store);

/* Counts a flaw. Fails if it is of a kind that is refused. */
bool bm_opening_flaw(const bm_opening *opening, bm_flaw_kind kind, const char *subject, bm_error *err,
                     const char *format, ...) BM_PRINTF(5);

/* Opens a weight file as the store's last. */
const bm_input *bm_opening_add_file(const bm_opening *opening, const char *name, bm_error *err);

/* Reads the tensor whose name is the scanner's key, as one of the store's file `file`. Its place is given by
 * "data_offsets" in a gapless container, and otherwise by "offset" and "bytes". */
void bm_opening_scan_tensor(const bm_opening *opening, bm_scan *scan, int32_t file);

/* Checks that the tensors from `first` on, which are those of `file`, neither overlap nor pass its end. In
 * a gapless container they also fill it, from `start` on. */
bool bm_opening_check_spans(const bm_opening *opening, const bm_input *file, size_t first, int64_t start,
                            bm_error *err);

/* Puts the tensors in natural order, deals with duplicates and fills `by_name`. */
bool bm_opening_sort(const bm_opening *opening, bm_error *err);
