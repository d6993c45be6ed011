/* What runtimes' rules need to know of GPTQ's manifest. */
#pragma once

#include "format/format.h"

/* The scheme that the manifest gives as its general setting, from which "dynamic" departs. */
bm_scheme bm_gptq_general(const bm_contents *contents);
