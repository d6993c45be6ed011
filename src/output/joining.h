/* The state of an output, and how a run enters its folder and stands to the other runs. Private to output.c,
 * joining.c and gradients.c. */
#pragma once

#include "output/documents.h"
#include "output/output.h"

typedef struct bm_weight_file {
    const char *partial, *whole; /* paths */
    bm_file file;
    atomic_bool dirty;
    atomic_int writers; /* threads that are writing packed rows to it */
    bool written;       /* by this run, as of its last record */
} bm_weight_file;

struct bm_output {
    const bm_plan *plan;
    const bm_destination *to;
    bm_file journal;
    bm_journal_header header;
    bm_progress_record progress;
    int fidelity;          /* the worst of all parts' */
    bm_weight_file *files; /* one for each of the plan's */
    const char *gradients_path, *streams_path, *training_path;
    bm_side_files side_files;
    bool made_folder;
    bool vacant; /* the journal is in our hands, and stands for no work */
    bool joined, flush_failed;
    bm_arena arena;
};

/* With the journal acquired: claims this run's part of the job that the folder holds, or begins the folder anew. */
bool bm_output_join(bm_output *output, bm_error *err);

/* Gives this run's copy of the source its `content`, unless it has it. */
bool bm_output_hash_source(bm_output *output, bm_error *err);

/* Before this part is recorded as done: fails if the source has changed under it, and hashes the source if another
 * part may have read another copy. */
bool bm_output_vouch(bm_output *output, bm_error *err);

/* With the journal acquired and every part done: fails unless all read the bytes of this run's copy. The records of
 * those that may not have are erased. */
bool bm_output_check_parts(bm_output *output, bm_error *err);
