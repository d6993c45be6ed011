/* What the commands that write a checkpoint share: its folder, this run's part of it, and the closing report. */
#pragma once

#include "jobs/job.h"
#include "mill/mill.h"
#include "report/card.h"

/* Zero-initialise; bm_writing_end follows, whatever happens. */
typedef struct bm_writing {
    bm_digest pass; /* of the forward pass that the rounding goes by, if there is one; set before bm_writing_begin */
    const char *effort; /* likewise: the name of an effort with gradients, or NULL */
    bm_destination destination;
    bm_milling milling;
    bm_output *output;
    bool complete; /* this run completed the folder */
} bm_writing;

/* Reads --part, as a launcher's variables give it for "auto". Without the option, part 0 of 1. */
bool bm_call_part(const bm_call *call, int *part, int *parts, bm_error *err);

/* Sets `destination.job`, as bm_writing_begin will. */
bool bm_writing_digest(bm_writing *writing, const bm_options *options, const bm_plan *plan, bm_error *err);

/* Sets `*found` to whether the folder holds this very job, unfinished. */
bool bm_writing_was_begun(bm_writing *writing, const bm_call *call, const bm_plan *plan, bool *found, bm_error *err);

/* Gives the result its "file", if the model is opened by one. */
bool bm_writing_name_file(const bm_call *call, const bm_plan *plan, bm_error *err);

/* Checks memory and disk, and makes the folder or takes it up again. */
bool bm_writing_begin(bm_writing *writing, const bm_call *call, const bm_plan *plan, bm_error *err);

/* Runs the mill, finishes this part, and adds to the call's result. */
bool bm_writing_complete(bm_writing *writing, const bm_call *call, bm_error *err);

/* What was done, with any "quality" that the call's result holds by now. */
bm_making bm_writing_making(const bm_writing *writing, const bm_call *call);

/* Writes the finished folder's model card again, for a result that has gained "quality" since. */
bool bm_writing_revise_card(const bm_writing *writing, const bm_call *call, bm_error *err);

/* `failure` is NULL after a success. If the work can be taken up again, its message gains that advice. */
void bm_writing_end(bm_writing *writing, bm_error *failure);
