/* Reads the operands that a pass will want next, on a thread of its own and only into the system's page cache, so that
 * a slow disk works while the other threads multiply. It changes no result, and a read that fails is left for the pass
 * to meet. */
#pragma once

#include "base/machine.h"
#include "engine/network.h"

typedef struct bm_prefetch bm_prefetch;

/* What it holds. It is 0, and `prefetch` gets NULL, for a model that is on a hub or too small to gain by it. */
int64_t bm_prefetch_bytes(const bm_network *network);
bool bm_prefetch_start(bm_prefetch **prefetch, const bm_network *network, const bm_machine *machine, bm_error *err);

/* These take NULL too. */
void bm_prefetch_stop(bm_prefetch *prefetch);

/* The operand is being read, in a pass that takes the stages in order or `backward`. Any thread may say so. */
void bm_prefetch_follow(bm_prefetch *prefetch, const bm_operand *operand, bool backward);
