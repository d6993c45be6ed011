/* The memory of a job with a forward pass. Work in hand (a matrix, a stretch of activations) draws on a reserve that is
 * sized before the job starts. What remains under the cap holds whatever may as well be on disk.
 * An accelerator's memory is split in the same way, with a reserve of the same size. Any number of threads
 * may take, give, claim and release at once. */
#pragma once

#include "base/machine.h"
#include "device/device.h"

enum { BM_IDLE_BUFFERS = 256 };

typedef struct bm_workspace {
    const bm_machine *machine;
    bm_device device;
    int64_t device_spare; /* bytes of an accelerator that may still be claimed */
    bm_dtype products;    /* the operands of products over all tokens: BM_F32, unless its owner sets another */
    int64_t limit, held;  /* bytes of all buffers, idle ones included */
    int64_t in_use, most_in_use;
    int64_t freed;           /* bytes that the C library may still hold, since it was last trimmed */
    int64_t spare;           /* bytes that may still be claimed */
    _Atomic int64_t spilled; /* bytes of activations that went to disk so far */
    int64_t thread_room;     /* bytes set aside for threads that work beside the caller: see bm_workspace_widen */

    /* Buffers given back, oldest first. Fresh pages cost more than most of the steps that fill them. */
    float *idle[BM_IDLE_BUFFERS];
    int idle_count;
    pthread_mutex_t lock;
} bm_workspace;

/* The accelerator, or else the CPU with all its threads. */
bm_device bm_machine_device(const bm_machine *machine);

/* The memory that a workspace with this reserve needs. */
int64_t bm_workspace_bytes(const bm_machine *machine, int64_t reserve);

/* Loads the BLAS, and fails unless `reserve` bytes fit. `what` is as for bm_machine_require. */
bool bm_workspace_open(bm_workspace *space, const bm_machine *machine, int64_t reserve, const char *what,
                       bm_error *err);
void bm_workspace_close(bm_workspace *space);

/* What one more thread needs to do the work that the reserve is sized for, in bytes. */
typedef struct bm_thread_needs {
    int64_t reserve, outside; /* what it takes, and the part of that which is not from the workspace */
    int64_t tapes;            /* what it claims */
} bm_thread_needs;

/* Makes room for as many threads as fit, up to `wanted`, while `left` bytes can still be claimed. On an accelerator
 * each also needs room and a queue there. Gives their number, the caller included. bm_workspace_narrow follows, with
 * that number. */
int bm_workspace_widen(bm_workspace *space, int wanted, bm_thread_needs needs, int64_t left);
void bm_workspace_narrow(bm_workspace *space, int threads, bm_thread_needs needs);

/* A buffer from the reserve, not initialised. Giving back NULL does nothing. */
float *bm_take(bm_workspace *space, int64_t floats, bm_error *err);
void bm_give(bm_workspace *space, float *buffer);

/* The same in the device's memory. */
float *bm_take_on_device(bm_workspace *space, int64_t floats, bm_error *err);
void bm_give_on_device(bm_workspace *space, float *buffer);

/* Whether a buffer of this size fits beside the reserve. If so, its room is set aside until it is released. */
bool bm_claim(bm_workspace *space, int64_t floats);
void bm_release(bm_workspace *space, int64_t floats);

/* The same on an accelerator. With none, nothing fits. */
bool bm_claim_on_accelerator(bm_workspace *space, int64_t floats);
void bm_release_on_accelerator(bm_workspace *space, int64_t floats);

/* The bytes that a claim takes. */
int64_t bm_claim_bytes(int64_t floats);
