/* Holds a job under its memory cap wherever the need is not known ahead: headers, configs, tokenizers, plans, results.
 *
 * Whatever is about to make memory resident first takes that many bytes from its thread's cap. The allocators, lists,
 * texts and JSON trees of this folder do so themselves. Nothing is ever given back: takings only use up a credit, and
 * when that is gone the cap looks at the true resident size, and renews the credit or refuses. So an estimate that is
 * too high costs one more look, and no error builds up. A refusal is a shortage (see error.h), and lasts for the job.
 *
 * Bulk work is sized ahead instead, with bm_machine_room, which leaves a wider margin than this guard needs. */
#pragma once

#include "base/error.h"

#include <pthread.h>

typedef struct bm_cap {
    int64_t bytes;
    int64_t borrowed; /* resident at the start, if a program embeds us; otherwise 0 */

    /* Private, and guarded by `lock`. */
    pthread_mutex_t lock;
    int64_t limit;         /* `bytes`, unless no program could run in so little */
    int64_t usual;         /* the job's default cap */
    int64_t credit, taken; /* what may be taken until the next look, and what was since the last */
    int64_t resident, own; /* at the last look: the process's bytes, and those that count against the cap */
    int64_t foreseen;
    uint64_t starts; /* how many jobs the process had started, this one included */
    bool shared;     /* other jobs or an embedding program may be using memory too */
    bool refused;
} bm_cap;

/* `usual` is the least that a refusal advises. */
void bm_cap_open(bm_cap *cap, int64_t bytes, int64_t usual);
void bm_cap_close(bm_cap *cap);

/* The cap that this thread takes from, or NULL for none. Setting gives the one before. A pool's threads work under
 * their caller's. */
bm_cap *bm_cap_current(void);
bm_cap *bm_cap_set_current(bm_cap *cap);

/* Raises this thread's cap, for a job that turns out to be of a kind with a larger default. */
void bm_cap_raise(int64_t bytes);

/* False, with a shortage, if `bytes` more would pass the cap. The caller makes them resident before it takes again. */
bool bm_cap_take(size_t bytes);

/* Says that input which is about to be read may cost this much before the job is done, so that a refusal can advise a
 * cap that gets the job to its end, and not just to the next refusal. */
void bm_cap_foresee(int64_t bytes);

/* If this thread's cap has refused, fills `err` with that and gives true. */
bool bm_cap_explain(bm_error *err);

/* For a job's end. Fails if the cap was too small for the program itself, and the job was let run to learn its need. */
bool bm_cap_check(bm_cap *cap, bm_error *err);

/* Fails because `what` does not fit the cap, and advises `enough`. */
void bm_cap_set_error(int64_t cap, int64_t enough, const char *what, bm_error *err);
