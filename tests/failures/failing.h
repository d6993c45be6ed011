/* Making one allocation, write or read of the process fail. For glibc. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum call_kind { NO_CALLS, ALLOCATIONS, WRITES, READS } call_kind;

enum { MOST_CALLS = 1 << 20, MOST_FRAMES = 48 };

/* The call that was made to fail. */
typedef struct failure {
    bool happened;
    bool may_leak; /* in another library, by that one's fault */
    int depth;
    void *frames[MOST_FRAMES];
} failure;

/* Counts calls of the kind from 0. If `places` is given, it gets a digest of each call's stack. */
void start_counting(call_kind kind, uint64_t *places);

/* Called before each counted call, while the process could be forked; and with `last`, just before that ends. It ends
 * with a second thread or a temporary file. Where writes are counted it ends at the first, since a trial then runs the
 * job again, and must not share a lock. `next` is the number of the next call, and its own calls are not counted. It
 * gives the number of the call that is to fail, after which it is called no more, or -1. */
typedef long call_chooser(long next, bool last);
void set_chooser(call_chooser *chooser);

/* Whether a folder was being listed at that call, in the job that gave the `places`. The chooser is not called then. */
bool came_in_listing(long call);

/* Whether a counted job has written since the last time of asking. */
bool files_have_changed(void);

/* Gives how many there were. */
long stop_counting(void);

const failure *last_failure(void);

/* Only for comparing with an earlier figure. */
long memory_in_use(void);
