/* Tuning a pruned model toward the whole one. The two have other experts, so they cannot be streams of one pass. */
#pragma once

#include "engine/pass.h"

/* Runs the pass's next stage, and then gives stream 0 what the teacher's stage makes of the same input. So that stream
 * enters each layer in the teacher's state, and what earlier layers lost with their experts is drift for later matrices
 * to cancel. `teacher` is a loader of that network, in the pass's workspace; if it is closed, the pass goes as usual.
 */
bool bm_run_stage_toward(bm_pass *pass, bm_loader *teacher, bm_error *err);
