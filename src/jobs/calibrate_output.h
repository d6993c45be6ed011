/* The last step of `calibrate`: its draft of the statistics becomes the output. */
#pragma once

#include "engine/batch.h"
#include "jobs/job.h"

/* Whether the output's name asks for llama.cpp's imatrix. */
bool bm_call_wants_imatrix(const bm_call *call);

/* The output appears whole, or not at all. After a success the draft is gone. */
bool bm_publish_statistics(const bm_call *call, const bm_source *source, const bm_batch *batch, const char *draft,
                           bm_error *err);
