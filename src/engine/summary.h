/* A model's arithmetic as one flat object, for a format whose header states it. */
#pragma once

#include "source/source.h"

/* Every setting of the family's "forward" section that is not at its neutral value, under its place there:
 *
 *     {"model.layers": 30, "model.norm.epsilon": 1e-5, "attention.heads": 9, "attention.rope.theta": 1e5, …,
 *      "layer": "attention mlp"}
 *
 * A sublayer's settings follow the name of its block. Tensors' names are left out. Fails with
 * BITMILL_ERROR_UNSUPPORTED if nothing describes the model, or if its layers are not all alike. */
bm_json *bm_summarise_arithmetic(const bm_source *source, bm_error *err);
