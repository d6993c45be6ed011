/* What a job may use. Everything is borrowed from the job. */
#pragma once

#include "base/observer.h"
#include "base/pool.h"
#include "base/team.h"

typedef struct bm_machine {
    const struct bm_kernels *kernels;
    bm_pool *pool;
    struct bm_device *accelerator; /* NULL unless --device names one and the job has a forward pass */
    bm_observer *observer;
    int64_t memory;          /* the cap on peak resident bytes */
    int64_t memory_borrowed; /* resident bytes that the cap does not count: those of a program that embeds us */
    bm_team *team;           /* NULL unless ranks share the job */
} bm_machine;

/* How many more bytes may become resident, after a margin for stacks and small allocations. May be negative. */
int64_t bm_machine_room(const bm_machine *machine);

/* Fails, naming the --memory that would do, unless `bytes` more fit. `what` is the work: "quantizing this model". */
bool bm_machine_require(const bm_machine *machine, int64_t bytes, const char *what, bm_error *err);
