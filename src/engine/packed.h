/* The matrices of products. In a workspace whose `products` are BM_I8 they are packed for matrix/int8.h as they are
 * loaded. That serves a forward pass on the CPU with no hook, whose loader keeps them. */
#pragma once

#include "engine/loader.h"

/* What packing adds to the reserve of a pass of so many tokens; and what all the operands take when they are kept. */
int64_t bm_packing_bytes(const bm_network *network, int64_t tokens);
int64_t bm_packed_network_bytes(const bm_network *network);

/* As bm_load, and followed by bm_unload. */
bool bm_load_factor(bm_loader *loader, const bm_operand *matrix, float **values, bm_error *err);

/* Has a loader that keeps operands load all matrices now, after which experts can run at once. */
bool bm_preload_factors(bm_loader *loader, bm_error *err);

/* out = gain x factor, or if `adding`, out += that. A factor that is packed is a whole matrix, transposed. */
bool bm_multiply_factor(bm_workspace *space, float gain, bm_view x, bm_view factor, bool adding, bm_view out,
                        bm_error *err);
