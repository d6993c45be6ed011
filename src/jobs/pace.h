/* How long work takes on this machine. Arithmetic is timed on the spot, by the code that will do it. */
#pragma once

#include "base/dtype.h"
#include "base/machine.h"
#include "scheme/grid.h"

typedef enum bm_work_kind {
    BM_WORK_F32, /* operations of products, by the type of their operands */
    BM_WORK_BF16,
    BM_WORK_I16,
    BM_WORK_I8,
    BM_WORK_VECTOR,   /* exponentials of floats in the cache, or what takes as long */
    BM_WORK_ROUNDING, /* weights that are swept, in a matrix of BM_TIMED_COLS columns */
    BM_WORK_MEMORY,   /* floats that come from beyond the caches. That is not timed: it varies little between CPUs */
    BM_WORK_KINDS
} bm_work_kind;

enum { BM_TIMED_COLS = 256 };

/* Zero-initialised, it is none. */
typedef struct bm_work {
    double amounts[BM_WORK_KINDS];
    const bm_team *team; /* or NULL. The amounts are those of its leader */
    const bm_grid *grid; /* that the rounding is timed on; NULL for the usual one */
} bm_work;

bm_work_kind bm_work_of_products(bm_dtype operands);

/* With all the machine's threads, which work as if `serial` of it were left to one. The BLAS must be loaded, and so
 * must whatever the work's products need. */
double bm_work_seconds(const bm_work *work, const bm_machine *machine, double serial);

/* What that leaves resident, since it runs the libraries' products. oneDNN keeps the code that it makes for them. */
int64_t bm_timing_bytes(const bm_machine *machine, bm_dtype products);
