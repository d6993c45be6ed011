/* Counts the work of a job's passes, from shapes alone. bench/estimate.py holds the result against the real time. */
#pragma once

#include "jobs/job.h"
#include "jobs/pace.h"
#include "tune/job.h"

/* Each of these adds to the work. Of any text, only the sizes are read. */

/* A forward pass without its head. */
void bm_count_pass(bm_work *work, const bm_network *network, const bm_batch *text, bm_dtype products);

/* The model's writing of so many windows; nothing if there is --text. */
void bm_count_writing(bm_work *work, const bm_call *call, const bm_network *network, int64_t windows, int64_t length);

/* The backward pass: for the curvature, if `effort` is not NULL, and for prices and their trial. */
void bm_count_gradients(bm_work *work, const bm_network *network, const bm_batch *text, bm_dtype products,
                        const bm_effort *effort, bool prices);

/* All that follows the backward pass: rounding, the most rounds of training, and scoring. Before there is a plan the
 * job has no `tuned_tiles`, and all matrices that a plan may tune are counted. */
void bm_count_tuning(bm_work *work, const bm_tuning_job *job);

/* As bm_work_seconds. */
double bm_estimate_seconds(const bm_work *work, const bm_machine *machine, const bm_network *network);
