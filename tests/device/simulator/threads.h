/* One block of a GPU's threads, as coroutines. Each runs alone from one barrier to the next, which is as far apart as a
 * GPU may let them drift, so a missing barrier shows as a wrong result. */
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { WARP_THREADS = 32 };

/* Whether the last thread takes its turn first. */
extern bool threads_run_backward;

/* False if the threads deadlock, or are too many. */
bool run_block(unsigned threads, void (*kernel)(void *context), void *context);

unsigned running_thread(void);
void meet_warp(void);
void meet_block(void);
float shuffle(float value, int lane);

#ifdef __cplusplus
}
#endif
