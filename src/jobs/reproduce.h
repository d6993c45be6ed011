/* The command line that would do a call's work again, fit to be published. */
#pragma once

#include "jobs/job.h"

/* Local files and folders stand under their last names, and what only concerns this machine is left out. `model`,
 * unless NULL, is the call's one model, whose name on a hub may be known. */
void bm_append_command(const bm_call *call, const bm_source *model, bm_text *out);
