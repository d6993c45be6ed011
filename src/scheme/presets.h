/* llm-compressor's names for schemes, as the table of compressed-tensors defines them. */
#pragma once

#include "base/error.h"

/* Sets `*scheme` to bitmill's name for the preset called `name`, in any case, or to NULL if there is none. Fails for a
 * preset that bitmill has no scheme for. */
bool bm_compressor_preset(const char *name, const char **scheme, bm_error *err);

/* For NVFP4, MXFP4 and MXFP8, in capitals, the preset's scheme; otherwise NULL. Bitmill's own of those names leave
 * activations alone. */
const char *bm_compressor_homonym(const char *name);
