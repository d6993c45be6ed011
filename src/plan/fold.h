/* Folding a manifest's long lists by layer and expert number, so that a saved plan can carry one in a few lines.
 * Unfolding gives it back exactly, order included. docs/recipes.md shows the form. */
#pragma once

#include "base/json.h"

/* Both give a new tree, or NULL. */
bm_json *bm_fold(const bm_json *manifest, bm_error *err);
bm_json *bm_unfold(const bm_json *folded, bm_error *err);
