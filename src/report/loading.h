/* What to tell a user about loading an output. A command is given only for a runtime that is known to load it. */
#pragma once

#include "plan/plan.h"

/* Appends the command that loads the output from `folder`, and gives true; or a sentence on why there is none. */
bool bm_describe_loading(const bm_plan *plan, const char *folder, bm_text *out);

/* Whether that command takes a repository's name on a hub in the folder's place. One that names a file does not. */
bool bm_loads_from_hub(const bm_plan *plan);
