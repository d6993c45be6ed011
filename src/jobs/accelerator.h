/* --device: giving a call's machine an accelerator, and taking it away again. */
#pragma once

#include "jobs/job.h"

/* For a call that will run a forward pass. Does nothing unless --device names an accelerator that is not yet open. */
bool bm_call_open_accelerator(bm_call *call, bm_error *err);

/* Ends every call. If one that `succeeded` had no use for the accelerator that it named, a note says so. */
void bm_call_close_accelerator(bm_call *call, bool succeeded);
