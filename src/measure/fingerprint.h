/* Tells apart two models of one shape, such as a base model and one trained on from it. */
#pragma once

#include "source/source.h"

typedef struct bm_fingerprint {
    char text[17]; /* empty if the model has none */
} bm_fingerprint;

/* A digest of a few norms' weights at BF16's precision. Norms are never quantized, so every format and release of a
 * model has the same one. */
bool bm_fingerprint_of(const bm_source *source, bm_fingerprint *fingerprint, bm_error *err);
