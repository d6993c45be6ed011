#include "base/cap.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"

#include <stdatomic.h>

/* A bitmill command starts with less than this resident. More belongs to a program that embeds the library. */
#define OWN_BASELINE (16 * BM_MIB)

/* For what nobody takes: stacks, pages of code, and the small allocations of other libraries. */
#define MARGIN (2 * BM_MIB)

/* A look takes some microseconds. Each renews the credit to half of the room, within these bounds. */
#define LEAST_CREDIT (64 * BM_KIB)
#define MOST_CREDIT (16 * BM_MIB)

/* A thread draws this much ahead, so that most takings need no lock. */
#define ADVANCE (16 * BM_KIB)

static _Thread_local bm_cap *current;
static _Thread_local size_t advance;

static atomic_int running;
static atomic_uint_fast64_t starts;

void bm_cap_open(bm_cap *cap, int64_t bytes, int64_t usual) {
    int64_t resident = bm_resident_memory(), borrowed = resident > OWN_BASELINE ? resident : 0;
    bool hopeless = bytes < resident - borrowed + MARGIN;
    *cap = (bm_cap){.bytes = bytes,
                    .borrowed = borrowed,
                    .limit = hopeless ? OWN_BASELINE : bytes,
                    .usual = usual,
                    .resident = resident,
                    .own = resident - borrowed,
                    .starts = atomic_fetch_add(&starts, 1) + 1};
    cap->shared = atomic_fetch_add(&running, 1) > 0 || borrowed;
    pthread_mutex_init(&cap->lock, NULL);
}

void bm_cap_close(bm_cap *cap) {
    pthread_mutex_destroy(&cap->lock);
    atomic_fetch_sub(&running, 1);
}

bm_cap *bm_cap_current(void) {
    return current;
}

bm_cap *bm_cap_set_current(bm_cap *cap) {
    bm_cap *before = current;
    current = cap;
    advance = 0;
    return before;
}

void bm_cap_raise(int64_t bytes) {
    pthread_mutex_lock(&current->lock);
    current->bytes = bm_max(current->bytes, bytes);
    current->limit = bm_max(current->limit, bytes);
    pthread_mutex_unlock(&current->lock);
}

/* Gives the room that is left. The system counts by process, so where the process is shared, a job answers for its
 * growth only as far as the job's own takings can explain it. */
static int64_t look(bm_cap *cap) {
    int64_t resident = bm_resident_memory(), growth = resident - cap->resident;
    cap->shared |= atomic_load(&starts) != cap->starts;
    cap->own = cap->shared ? bm_max(cap->own + bm_min(growth, cap->taken + cap->taken / 4), 0) : resident;
    cap->resident = resident;
    cap->taken = 0;
    return cap->limit - MARGIN - cap->own;
}

static void renew_credit(bm_cap *cap, int64_t bytes) {
    int64_t room = look(cap) - bytes;
    if (room < 0) {
        bm_trim_memory();
        room = look(cap) - bytes;
    }
    cap->refused = room < 0;
    cap->credit = bytes + bm_max(LEAST_CREDIT, bm_min(room / 2, MOST_CREDIT));
    if (cap->refused)
        cap->foreseen = bm_max(cap->foreseen, 2 * (cap->own + bytes));
}

static bool draw(bm_cap *cap, int64_t bytes) {
    pthread_mutex_lock(&cap->lock);
    if (!cap->refused && cap->credit < bytes)
        renew_credit(cap, bytes);
    bool granted = !cap->refused;
    cap->credit -= granted ? bytes : 0;
    cap->taken += granted ? bytes : 0;
    pthread_mutex_unlock(&cap->lock);
    return granted;
}

bool bm_cap_take(size_t bytes) {
    if (bytes <= advance) {
        advance -= bytes;
        return true;
    }
    bool granted = !current || (bytes < INT64_MAX / 8 && draw(current, (int64_t)bytes + ADVANCE));
    advance = granted ? ADVANCE : 0;
    if (!granted)
        bm_shortage_set(true);
    return granted;
}

void bm_cap_foresee(int64_t bytes) {
    if (!current)
        return;
    pthread_mutex_lock(&current->lock);
    current->foreseen = bm_max(current->foreseen, bytes);
    pthread_mutex_unlock(&current->lock);
}

void bm_cap_set_error(int64_t cap, int64_t enough, const char *what, bm_error *err) {
    bm_error_set(err, BITMILL_ERROR_MEMORY, "%s needs more memory than the cap of %s; pass --memory %s or more", what,
                 bm_show_memory(cap).text, bm_show_memory(enough).text);
}

bool bm_cap_explain(bm_error *err) {
    if (!current)
        return false;
    pthread_mutex_lock(&current->lock);
    bool refused = current->refused;
    int64_t enough = current->usual + current->foreseen;
    pthread_mutex_unlock(&current->lock);
    if (refused)
        bm_error_set(err, BITMILL_ERROR_MEMORY,
                     "this job needs more memory than the cap of %s; pass --memory %s (a generous estimate, since the "
                     "job stopped before it could size its work)",
                     bm_show_memory(current->bytes).text, bm_show_memory(enough).text);
    return refused;
}

bool bm_cap_check(bm_cap *cap, bm_error *err) {
    if (cap->limit == cap->bytes)
        return true;
    look(cap);
    int64_t peak = cap->shared ? cap->own : bm_peak_memory();
    if (peak > cap->bytes)
        bm_cap_set_error(cap->bytes, peak + 2 * MARGIN, "this job", err);
    return peak <= cap->bytes;
}
