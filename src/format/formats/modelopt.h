/* What ModelOpt's reader and writer share. */
#pragma once

#include "format/manifest/writing.h"

/* The "quant_algo" for a scheme; NULL if there is none. */
const char *bm_modelopt_algorithm(bm_scheme scheme);
