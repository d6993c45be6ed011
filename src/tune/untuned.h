/* The damage that tuned rounding does not choose, but that later matrices can cancel if the second stream bears it. */
#pragma once

#include "engine/simulation.h"
#include "measure/statistics.h"
#include "mill/tuned_tiles.h"

/* Fills `simulation` with what runtimes will do to the output's activations and KV cache. `statistics`, unless NULL,
 * are those that will give its static scales. bm_simulation_close follows, whatever happens. */
bool bm_simulate_output(bm_simulation *simulation, const bm_tuned_tiles *tuned_tiles, const bm_statistics *statistics,
                        bm_error *err);

/* Replaces the values of a matrix that is not tuned by those that the mill will write: FP8, or the parts of a split
 * matrix. It takes the matrix's tile from the reserve. */
bool bm_foresee_rounding(bm_tuned_tiles *tuned_tiles, bm_workspace *space, const bm_operand *matrix, float *values,
                         bm_error *err);

/* A table has no inputs to be tuned against, so the mill rounds it. This rounds what a step has looked up in the same
 * way, so that later matrices see that damage, where groups fit those columns. A scale for a whole row is taken from
 * them alone. */
bool bm_foresee_look_up(bm_tuned_tiles *tuned_tiles, const bm_step *step, const bm_tape *out, bm_error *err);
