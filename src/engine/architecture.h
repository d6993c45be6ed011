/* From a source and its family's description to a network. */
#pragma once

#include "engine/builder.h"

/* Tells the listener of every way in which the source's tensors differ from those that its config implies. That reads
 * only headers. Where nothing is known to expect, or the config cannot be followed, `*skipped` gets the reason; it is
 * otherwise left empty. Fails only for a mistake in a family file, or for want of memory. */
bool bm_compare_with_config(const bm_source *source, bm_mismatch_listener *listener, void *context, bm_name *skipped,
                            bm_error *err);

/* For each of the source's weights, whether that comparison finds no place for it. The caller frees the result. */
bool *bm_find_strays(const bm_source *source, bm_error *err);
