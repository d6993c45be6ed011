/* Tuned rounding takes hours, and moves weights on purpose. So whether its grids can hold the matrices at all is tried
 * beforehand, by a plain search. */
#pragma once

#include "base/machine.h"
#include "plan/plan.h"

/* Reads the matrices that the plan rounds, and refuses as unsound any that would be erased or clipped. Writes nothing.
 */
bool bm_rehearse_rounding(const bm_plan *plan, const bm_machine *machine, bm_error *err);
