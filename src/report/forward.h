/* The results of eval, run and calibrate, for people. */
#pragma once

#include "base/json.h"

void bm_report_evaluation(const bm_json *result, bm_text *out);
void bm_report_run(const bm_json *result, bm_text *out);
void bm_report_calibration(const bm_json *result, bm_text *out);
