/* Joins the statistics of several shares of one text into those of the whole. */
#pragma once

#include "measure/calibrate.h"

typedef struct bm_text_share {
    const char *path; /* of a file that bm_calibrate wrote for `source` */
    int64_t tokens;
} bm_text_share;

/* Writes a new, durable file at `path`, which after a failure is incomplete and the caller's to remove. */
bool bm_merge_statistics(const bm_source *source, const bm_text_share *shares, int count, const char *path,
                         bm_expert_use *use, bm_error *err);
