/* What a job learns of its model that no plan changes. Each part is made when it is first wanted, and then serves every
 * checkpoint that the job writes. */
#pragma once

#include "jobs/job.h"
#include "jobs/own_text.h"
#include "measure/statistics.h"
#include "plan/measurements.h"
#include "tune/job.h"

/* Zero-initialise. It owns all that it points to but `gradients`. */
typedef struct bm_groundwork {
    /* Set by a job that writes several checkpoints. */
    bool shared;           /* all are scored, so text is held out whatever the rounding */
    const char *gradients; /* where their one file of gradients lies */

    bm_source *source;
    bool vetted;
    bm_network *network;
    bm_source *whole;             /* if `source` is pruned, the same model as it came; NULL until it is wanted */
    bm_network *teacher;          /* of that */
    bm_measurements measurements; /* its `sensitivity` is NULL until they are taken */

    bm_batch text, held;  /* for calibration, and apart from it; the second may stay empty */
    bm_windows further;   /* apart from both, if the groundwork is shared and a file has them to spare */
    bm_digest pass;       /* of `text`; empty until that is there */
    bm_own_text own_text; /* `text` and `held`, if the model wrote them, until the output folder has them */

    bool has_gradients; /* the backward pass has been taken, and its file serves the next tuning */
    bm_statistics *statistics;
    bm_name statistics_origin; /* how they were gathered; they serve only a job that would do the same */
    bm_head_inputs head_inputs;

    /* The output's folder and its file of gradients, if measuring may have made them before the output was begun. */
    const char *early_folder, *early_gradients;
    bool made_folder;
    bm_arena arena;
} bm_groundwork;

/* The call's first model, with its adapter. */
bm_source *bm_groundwork_source(const bm_call *call, bm_error *err);

/* That of the source, which is vetted by then. */
bm_network *bm_groundwork_network(const bm_call *call, bm_error *err);

/* The network that results are to be like, and are scored against: the source's from before any pruning. */
bm_network *bm_groundwork_teacher(const bm_call *call, bm_error *err);

/* Fills `text` and `pass`; and `held`, with `hold_out` or if the groundwork is shared. */
bool bm_groundwork_text(const bm_call *call, bool hold_out, bm_error *err);

/* For text that nothing is calibrated on: fills `held` with the first --windows of it, or else with up to `usual`. */
bool bm_groundwork_scoring_text(const bm_call *call, int64_t usual, bm_error *err);

/* The statistics, if they have this origin; otherwise NULL. */
bm_statistics *bm_groundwork_statistics(const bm_groundwork *groundwork, const char *origin);

/* Takes `statistics` in place of any before, and gives them. NULL stands for a failure. */
bm_statistics *bm_groundwork_keep(bm_groundwork *groundwork, bm_statistics *statistics, const char *origin);

/* Those of --stats. */
bm_statistics *bm_groundwork_given_statistics(const bm_call *call, bm_error *err);

/* The path of the output folder's file of gradients. */
const char *bm_groundwork_early_gradients(const bm_call *call, bm_error *err);

/* After a failure that the same command would meet again: removes that file, unless the folder has been begun. */
void bm_groundwork_abandon(const bm_groundwork *groundwork);

/* Leaves it as if zero-initialised. */
void bm_groundwork_clear(bm_groundwork *groundwork);
