/* What runtimes do to a checkpoint's activations and KV cache beyond computing with its weights, as a table for a pass
 * to follow. docs/evaluation.md gives the rules. */
#pragma once

#include "engine/coarsening.h"
#include "engine/network.h"

/* Says what of the model a pass quantizes beside its weights, and warns of what runtimes quantize and it does not.
 * Gives whether it warned. It reads headers alone. */
bool bm_tell_of_simulation(const bm_source *source, bm_observer *observer);

/* Zero-initialised, it changes nothing. */
typedef struct bm_simulation {
    const bm_source *source;
    bm_coarsening *inputs; /* by weight; NULL if no activations are simulated */
    bm_coarsening *caches; /* [layer][keys, values]; NULL if no cache is */
} bm_simulation;

/* Reads the source's static scales. bm_simulation_close follows, whatever happens. */
bool bm_simulation_open(bm_simulation *simulation, const bm_source *source, const bm_kernels *kernels, bm_error *err);
void bm_simulation_close(bm_simulation *simulation);

/* What becomes of a matrix's inputs, and of a step's output on its way into the cache. Each gives NULL for nothing, and
 * takes NULL for no simulation. */
const bm_coarsening *bm_simulated_inputs(const bm_simulation *simulation, const bm_operand *matrix);
const bm_coarsening *bm_simulated_cache(const bm_simulation *simulation, int32_t layer, const bm_step *step);
