/* The folder that a plan is written into. Until it is finished it holds a marker, and its weights have other names, so
 * that nothing in it looks whole. */
#pragma once

#include "format/packing.h"
#include "plan/plan.h"

typedef struct bm_output bm_output;

/* The checks that need no plan: the folder is apart from the source, and is new, empty, unfinished or `force`d. */
bool bm_output_check(const char *folder, const bm_store *source, bool force, bm_error *err);

/* Checks free disk, clears what was there, and makes the weight files with their headers. The plan outlives it. */
bm_output *bm_output_begin(const bm_plan *plan, const char *folder, bool force, bm_error *err);

/* `offset` counts from the tensor's start. Any number of threads may write. */
bool bm_output_write(const bm_output *output, int32_t tensor, int64_t offset, const void *data, int64_t bytes,
                     bm_error *err);

/* Some packed rows of an item. The parts that are not divided by rows go with its first. */
bool bm_output_write_packed(const bm_output *output, const bm_item *item, const bm_packed *packed, bm_error *err);

/* Makes the data durable, adds the side files and manifests, and last the index and config. */
bool bm_output_finish(bm_output *output, bm_error *err);

/* Removes all that was written, unless the output was finished. */
void bm_output_close(bm_output *output);
