/* A model that was smoothed as tune/smoothing.h does it computes what its source does, though their tensors differ:
 * each row of a norm or an up projection is divided by a power of two, and that column of the matrices that read it is
 * multiplied. Such a pair is compared with the source smoothed likewise. */
#pragma once

#include "check/pairs.h"

/* Replaces the differences of those of a layer's pairs that smoothing explains. They have been compared plainly. */
bool bm_allow_for_smoothing(bm_pairs *pairs, int32_t layer, bm_comparer *comparer, bm_observer *observer,
                            bm_error *err);
