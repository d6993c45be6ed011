/* The folder that a plan is written into, by one run or by several parts. Until it is finished it holds a journal, and
 * its weights have other names and no headers, so that nothing in it looks whole. */
#pragma once

#include "base/machine.h"
#include "format/packing/packing.h"
#include "output/journal.h"
#include "plan/plan.h"

typedef struct bm_output bm_output;

typedef struct bm_destination {
    const char *folder;
    bool force;
    int part, parts; /* this run's, from 0, of how many */
    bm_digest job;
    const bm_machine *machine;
    const bm_names *inputs; /* the paths of the files that the job reads, none of which it may replace */
    const char *gradients;  /* a file of gradients that outlives this output, or NULL for one in its folder */

    /* Of its forward pass, or empty. With one, every byte depends on all of the source, which costs little to hash. */
    bm_digest pass;
} bm_destination;

/* Takes up the same job if the folder holds it unfinished. Otherwise checks free disk, removes an older model and makes
 * the weight files. The plan and the destination outlive it. */
bm_output *bm_output_begin(const bm_plan *plan, const bm_destination *destination, bm_error *err);

/* Whether the folder is unfinished; and if `job` is not NULL, whether that job began it. It takes no lock. */
bool bm_output_is_unfinished(const char *folder, const bm_digest *job);

/* The edition that began the folder; 0 unless it is unfinished. It takes no lock. */
int bm_output_edition(const char *folder);

/* How far this part has durably come. */
bm_progress_record bm_output_progress(const bm_output *output);

/* `offset` counts from the tensor's start. Any number of threads may write, and one at a time may record. */
bool bm_output_write(bm_output *output, int32_t tensor, int64_t offset, const void *data, int64_t bytes, bm_error *err);

/* Some packed rows of an item. The parts that are not divided by rows go with its first. */
bool bm_output_write_packed(bm_output *output, const bm_item *item, const bm_packed *packed, bm_error *err);

/* Whether such a write to the item's file is under way. Kernels let one thread at a time write to a file. */
bool bm_output_is_busy(const bm_output *output, const bm_item *item);

/* Reading back, for a job of one part only. */
bool bm_output_read(const bm_output *output, int32_t tensor, int64_t offset, void *data, int64_t bytes, bm_error *err);
bool bm_output_read_packed(const bm_output *output, const bm_item *item, const bm_packed *packed, bm_error *err);

/* Where a job of one part keeps its gradients, its streams and what it trains. A folder's own files go when the folder
 * is finished. */
const char *bm_output_gradients_path(const bm_output *output);
const char *bm_output_streams_path(const bm_output *output);
const char *bm_output_training_path(const bm_output *output);

/* A digest that tells this beginning of the folder from any other. */
bm_digest bm_output_identity(const bm_output *output);

/* A digest of the pass and of the source's bytes. */
bm_digest bm_output_origin(const bm_output *output);

/* Makes all that was written durable, and then records that it was. */
bool bm_output_record(bm_output *output, bm_progress_record progress, bm_error *err);

/* Records this part as done. The last part to do so adds the headers, side files, model card and manifests, and last
 * of all the index and config; `*complete` says whether that was this one. */
bool bm_output_finish(bm_output *output, const bm_text *card, bool *complete, bm_error *err);

/* After bm_output_finish: the worst `fidelity` that any part has recorded. */
int bm_output_fidelity(const bm_output *output);

/* An unfinished output stays to be taken up again, unless `abandon` says that its job can never succeed. */
void bm_output_close(bm_output *output, bool abandon);
