/* The layer loop of tuned rounding. Two streams of the calibration text pass through the model: the original's, and
 * that of the model as rounded so far. Each matrix is rounded when the streams reach it, so that it cancels part of the
 * error between them, and is written at once. docs/reference/rounding.md gives the method. */
#pragma once

#include "measure/calibrate.h"
#include "tune/job.h"

/* The gatherer, unless NULL, watches the original's stream and is finished. */
bool bm_tune(const bm_tuning_job *job, bm_gatherer *gatherer, bm_error *err);
