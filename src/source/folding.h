/* Some runtimes hold a model with its config's multipliers folded into the matrices ("folds" in docs/families.md). A
 * source is made into that same model before it is planned: its matrices are read multiplied, and its config says 1. So
 * rounding, the forward pass and `check` see one consistent model, and need know nothing of it. */
#pragma once

#include "source/source.h"

/* `naming` may be NULL. Nothing may have been built from the source if `*changed` is set; doing it again does nothing.
 */
bool bm_source_fold(bm_source *source, const bm_naming *naming, bool *changed, bm_error *err);

/* For a source that is stored under such a naming, whose config may still give what its matrices hold already. */
bool bm_source_take_as_folded(bm_source *source, bm_error *err);
