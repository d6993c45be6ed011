/* A model that is read from the Hugging Face cache alone. Its snapshot holds only the files that were once asked for,
 * so what is missing shows only against a list that was saved beside it. */
#pragma once

#include "store/store.h"

/* Saves such a list after a download. Failure is no error: a cache that is whole may be read-only. */
void bm_snapshot_record(const bm_place *place, const bm_names *names);

/* Warns of the files that the snapshot is known to lack. */
void bm_snapshot_warn(const bm_store *store);

/* For a job that needs every side file. A lost connection must not change its result, so it fails if some may be
 * missing, unless the user asked to stay offline. Passes any store that is not read from the cache alone. */
bool bm_snapshot_require_side_files(const bm_store *store, bm_error *err);

/* For a job that writes a model: it is unsound if the snapshot lacks what loaders need. Passes any other store. */
bool bm_snapshot_refuse_gaps(const bm_store *store, bm_observer *observer, bm_error *err);
