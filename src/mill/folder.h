/* The output folder before a job touches it: whether it may, and what an earlier output left there. */
#pragma once

#include "store/store.h"

/* What weight files end in until they are whole. */
#define BM_PARTIAL ".partial"

/* The folder is apart from the source, and is new, empty, unfinished or `force`d. */
bool bm_folder_check(const char *folder, const bm_store *source, bool force, bm_error *err);

/* It holds nothing but what a job leaves that has not got as far as its journal's header. */
bool bm_folder_check_unused(const char *folder, bm_error *err);

/* Appends the paths that a loader would pick up from an older model, manifests first so that what remains after any
 * of them never looks whole, and adds up the bytes that removing them frees. Anything else there is the user's. */
bool bm_folder_list_stale(bm_arena *arena, const char *folder, bm_names *stale, int64_t *bytes, bm_error *err);
