/* Writing a mended copy of an audited checkpoint. Whatever needs no mending is copied byte for byte. */
#pragma once

#include "check/check.h"

/* The names of a copy's files. Zero-initialise. */
typedef struct bm_written {
    bm_names model, side_files;
    bm_arena arena;
} bm_written;

/* Fails on a checkpoint of which no copy is made at all, such as one that lacks a shard. */
bool bm_repair_may_start(const bm_audit *audit, bm_error *err);

/* An error that no repair can touch, so that any copy would have it too; or NULL. */
const bm_finding *bm_unmendable_error(const bm_audit *audit);

/* The audit has read the values, and a repair may start. Appends to `repairs` one {kind, count, message, exact} for
 * each thing that was done. */
bool bm_repair(const bm_audit *audit, const char *folder, bool force, bm_json *repairs, bm_written *written,
               bm_error *err);

/* Removes a copy that failed its own check. After `force` its side files stay, since they may have been there before.
 */
bool bm_withdraw(bm_written *written, const char *folder, bool force, bm_error *err);
void bm_written_free(bm_written *written);
