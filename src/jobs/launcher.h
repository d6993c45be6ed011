/* Which share of a job a process has, as Slurm or mpirun tells it through the environment. */
#pragma once

#include "base/error.h"

#include <stdint.h>

/* One of `count`, from 0. */
typedef struct bm_rank {
    int64_t index, count;
    bool in_array; /* they belong to several tasks of a job array, which MPI does not connect */
} bm_rank;

/* Where each task of a job array starts several ranks, every rank of every task has a share of its own. */
bool bm_launcher_rank(bm_rank *rank, bm_error *err);
