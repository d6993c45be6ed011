/* Milling a source that is read over a network. Its bytes arrive in the schedule's order and are held only for a
 * while, so the threads must stay close together. */
#pragma once

#include "mill/schedule.h"

/* All zero for a source on this machine. */
typedef struct bm_lookahead {
    int64_t memory;
    int64_t swept; /* the most bytes of one matrix that are read over and over */
    bm_read_ahead_shape shape;
} bm_lookahead;

/* Takes half of the `room` that `reserved` leaves, or if that is too little, the least that will do. */
bm_lookahead bm_lookahead_for(const bm_plan *plan, int64_t room, int64_t reserved, int threads);

/* How many threads can work on pieces of this allowance without outrunning one another. 0 if even one such piece is
 * more than is held, though a single thread reads in order and so does no harm. */
int64_t bm_lookahead_threads(const bm_lookahead *lookahead, const bm_plan *plan, bm_allowance allowance);

/* Tells the store what the schedule reads. */
bool bm_lookahead_start(const bm_lookahead *lookahead, const bm_plan *plan, const bm_schedule *schedule, bm_error *err);

/* Gives the memory back once all has been read. After a failure, closing the store does. */
void bm_lookahead_end(const bm_plan *plan);
