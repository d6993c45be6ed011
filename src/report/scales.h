/* Where a checkpoint's static scales, of activations and of an FP8 KV cache, came from. */
#pragma once

#include "base/json.h"

typedef enum bm_calibration_data { BM_OWN_TEXT, BM_TEXT_FILE, BM_STATISTICS_FILE } bm_calibration_data;

typedef struct bm_scale_origins {
    int64_t calibrated, from_source, uncalibrated; /* how many scales */
    bm_calibration_data data;                      /* of the calibrated ones */
} bm_scale_origins;

/* Puts them in a job's result as "static_scales", unless there are none. */
void bm_report_scales(const bm_scale_origins *origins, bm_json *result);

/* Appends that object in words, "270 calibrated on text that the model wrote", as a line after `label`. Appends nothing
 * for NULL. */
void bm_describe_scales(const bm_json *scales, const char *label, bm_text *out);
