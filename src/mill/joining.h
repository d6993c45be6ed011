/* The state of an output, and how a run enters its folder. Private to output.c and joining.c. */
#pragma once

#include "mill/output.h"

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
    bm_names side_files;
    bool made_folder;
    bool vacant; /* the journal is in our hands, and stands for no work */
    bool joined, flush_failed;
    bm_arena arena;
};

/* With the journal acquired: claims this run's part of the job that the folder holds, or begins the folder anew. */
bool bm_output_join(bm_output *output, bm_error *err);
