/* The ranks of MPI that share one job. The leader runs the job and alone writes its files; followers do parts of its
 * passes. Every exchange starts by asking whether any rank has failed, so a failure ends them all and none is left
 * waiting. Unless said otherwise, all ranks call a function at the same point, and not from a pool's task. */
#pragma once

#include "base/file.h"
#include "base/transport.h"

#include <pthread.h>

/* What a follower would have written to one of the leader's files. The numbers mean what its subject says. */
typedef struct bm_letter {
    int64_t subject, item, offset;
    int64_t bytes;
    int64_t room; /* that the receiver needs from the start of those, if that is more */
} bm_letter;

typedef struct bm_team {
    bm_ranks ranks;
    const bm_transport *transport;
    bool broken; /* every rank knows that one has failed */

    /* A follower's letters, each before its bytes, until they are delivered. */
    bm_file post;
    int64_t posted, largest;
    pthread_mutex_t lock;
} bm_team;

/* Starts MPI. If it succeeds, bm_team_leave follows. */
bool bm_team_join(bm_team *team, bm_error *err);

/* Waits for the others, and gives whether all have succeeded. `ok` and `err` are this rank's own outcome. */
bool bm_team_leave(bm_team *team, bool ok, bm_error *err);

/* With no team, a process is its own leader. */
static inline bool bm_team_follows(const bm_team *team) {
    return team && team->ranks.own != BM_LEADER;
}

/* Copies bytes from one rank to another, or to BM_ALL_RANKS. Any other may pass NULL. */
bool bm_team_send(bm_team *team, int from, int to, void *data, int64_t bytes, bm_error *err);

/* These three do nothing with no team. */
bool bm_team_tell(bm_team *team, void *data, int64_t bytes, bm_error *err); /* from the leader to all */
bool bm_team_highest(bm_team *team, int64_t *value, bm_error *err);
bool bm_team_merge(bm_team *team, void *data, int64_t bytes, bm_error *err); /* all but one have 0 in each place */

/* For a follower alone, from any thread, once `post` is open. */
bool bm_team_post(bm_team *team, bm_letter letter, const void *data, bm_error *err);

/* Has the leader receive all that was posted. `buffer` has room for the `largest` that any rank has. */
typedef bool bm_receiver(void *context, const bm_letter *letter, void *data, bm_error *err);
bool bm_team_deliver(bm_team *team, void *buffer, bm_receiver *receive, void *context, bm_error *err);
