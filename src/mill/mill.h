/* The mill moves a plan's tiles through threads and buffers, within the memory cap. */
#pragma once

#include "base/machine.h"
#include "measure/statistics.h"
#include "mill/tuned_tiles.h"
#include "output/output.h"

typedef struct bm_milling {
    const bm_plan *plan;
    const bm_machine *machine;
    int part, parts;                   /* this run's, from 0, of how many */
    const bm_statistics *statistics;   /* for weighted rounding and for activation and cache scales; may be NULL */
    const bm_tuned_tiles *tuned_tiles; /* matrices that are already written; may be NULL */
    atomic_char *losses;               /* for each item, raised to its bm_fidelity; may be NULL */
} bm_milling;

/* Fails, saying what it needs, if the work cannot fit in memory. */
bool bm_mill_check(const bm_plan *plan, const bm_machine *machine, bm_error *err);

/* Writes this part's tensors, from where its journal left off, and records its progress every few seconds. */
bool bm_mill_run(const bm_milling *milling, bm_output *output, bm_error *err);
