/* What a folder already holds: which files are an older model's and may go, and which are the user's and may not. */
#pragma once

#include "output/documents.h"

/* What a job means to do to a folder. */
typedef struct bm_intent {
    const char *folder;
    const bm_side_files *copied;
    const bm_names *inputs;        /* the paths of the files that the job reads; may be NULL */
    const bm_planned_files *named; /* its weight files, if they are named after the model; or NULL */
    bool aligned;                  /* it writes a manifest.json */
    bool begun;                    /* a journal says that a job was begun there */
    bool resumes;                  /* that job is this one, so nothing is to be removed */
} bm_intent;

/* Zero-initialise, and release with bm_older_free. */
typedef struct bm_older {
    bm_names paths; /* of its files but config.json, in the order of their removal */
    int64_t bytes;  /* that removing them frees */
    bm_arena arena;
} bm_older;

/* Finds the older model's files, and changes nothing. Fails if the job would replace any other file, or one of its own
 * inputs, or if a file that stays would change what loaders make of the output. */
bool bm_older_find(bm_older *older, const bm_intent *intent, bm_error *err);

/* What remains after any step never looks whole, and is still found as the older model's. */
bool bm_older_remove(bm_older *older, const char *folder, bm_error *err);
void bm_older_free(bm_older *older);
