/* A model's arithmetic as flat objects, for a format whose header states it. */
#pragma once

#include "source/source.h"

/* A list with an object for each layer. That has the settings of the family's "forward" section under their places:
 *
 *     {"blocks": "attention mlp", "model.layers": 30, "attention.heads": 9, "attention.q_norm": true, …}
 *
 * A sublayer's settings follow the name of its block, and a tensor's name is `true`. Sizes that follow from others are
 * worked out. RoPE is under "rope" whatever the block, with what it comes to: "rope.frequencies", "rope.magnitude", and
 * "rope.divisors" of the plain frequencies. Fails with BITMILL_ERROR_UNSUPPORTED if nothing describes the model. */
bm_json *bm_summarise_arithmetic(const bm_source *source, bm_error *err);
