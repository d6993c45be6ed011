/* Which of a checkpoint's tensors its family's description must account for. */
#pragma once

#include "engine/builder.h"
#include "model/forward.h"

/* Reports each tensor of the language model that the finished network does not use. A pass that ignored one would
 * compute another model, and loaders refuse it. */
void bm_report_strays(bm_builder *b, const bm_forward *forward);

/* Reports layers that stand under a name which is not among the description's "prefixes". */
void bm_report_prefix(const bm_source *source, const bm_forward *forward, bm_mismatch_listener *listener,
                      void *context);

/* Why a sound checkpoint might differ from this description, or NULL if it must not. */
const char *bm_doubt_of_description(const bm_source *source, const bm_forward *forward);
