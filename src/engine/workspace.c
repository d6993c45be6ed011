#include "engine/workspace.h"

#include "base/memory.h"
#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"

#include <stdlib.h>

enum { HEADER_FLOATS = 16 }; /* a cache line before each buffer holds its size */

/* Sizes come in sixteen steps to a doubling, so that buffers of nearly one size serve for each other. */
int64_t bm_claim_bytes(int64_t floats) {
    int64_t bytes = (floats + HEADER_FLOATS) * (int64_t)sizeof(float), step = 64;
    while (step * 32 <= bytes)
        step *= 2;
    return bm_round_up(bytes, step);
}

static int64_t with_rounding(int64_t reserve) {
    return reserve + reserve / 16 + BM_MIB;
}

static int64_t size_of(const float *buffer) {
    int64_t bytes = 0;
    memcpy(&bytes, buffer - HEADER_FLOATS, sizeof bytes);
    return bytes;
}

bm_device bm_machine_device(const bm_machine *machine) {
    return machine->accelerator ? *machine->accelerator : bm_cpu_device(machine->pool, machine->kernels);
}

int64_t bm_workspace_bytes(const bm_machine *machine, int64_t reserve) {
    return with_rounding(reserve) + bm_algebra_bytes(bm_pool_size(machine->pool));
}

bool bm_workspace_open(bm_workspace *space, const bm_machine *machine, int64_t reserve, const char *what,
                       bm_error *err) {
    *space = (bm_workspace){.machine = machine,
                            .device = bm_machine_device(machine),
                            .products = BM_F32,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    bm_trim_memory();
    int64_t needed = bm_workspace_bytes(machine, reserve);
    if (!bm_algebra_load(err) || !bm_machine_require(machine, needed, what, err))
        return false;
    space->spare = bm_max(bm_machine_room(machine) - needed, 0);
    space->limit = space->spare + with_rounding(reserve);
    if (!machine->accelerator)
        return true;
    const bm_device_facts *facts = &machine->accelerator->facts;
    space->device_spare = facts->memory - with_rounding(reserve);
    return space->device_spare >= 0 ||
           bm_fail(err, BITMILL_ERROR_MEMORY,
                   "%s needs %s on the %s, which has %s free; free more, or leave --device out", what,
                   bm_show_memory(with_rounding(reserve)).text, facts->name, bm_show_memory(facts->memory).text);
}

static float *remove_idle(bm_workspace *space, int index) {
    float *buffer = space->idle[index];
    space->idle_count--;
    memmove(&space->idle[index], &space->idle[index + 1], (size_t)(space->idle_count - index) * sizeof(float *));
    return buffer;
}

/* The lock is held before and after, but not while the system takes the pages back. */
static void free_oldest(bm_workspace *space) {
    float *buffer = remove_idle(space, 0);
    int64_t bytes = size_of(buffer);
    pthread_mutex_unlock(&space->lock);
    if (bytes >= BM_MIB)
        space->device.driver->pin(space->device.session, buffer - HEADER_FLOATS, 0);
    free(buffer - HEADER_FLOATS);
    pthread_mutex_lock(&space->lock);
    space->held -= bytes;
    space->freed += bytes >= BM_MIB ? bytes : 0;
}

/* Trimming takes the free pages of every thread, which then fault them in again. So it waits while there is room. */
static void trim_to(bm_workspace *space, int64_t bytes) {
    if (!space->freed || (space->held + space->freed <= bytes && space->freed < space->most_in_use / 4))
        return;
    const int64_t freed = space->freed;
    pthread_mutex_unlock(&space->lock);
    bm_trim_memory();
    pthread_mutex_lock(&space->lock);
    space->freed = bm_max(space->freed - freed, 0);
}

static void shrink_to(bm_workspace *space, int64_t bytes) {
    pthread_mutex_lock(&space->lock);
    while (space->idle_count && space->held > bytes)
        free_oldest(space);
    trim_to(space, bytes);
    pthread_mutex_unlock(&space->lock);
}

void bm_workspace_close(bm_workspace *space) {
    if (space->machine)
        shrink_to(space, 0);
}

/* The C library keeps what a thread has freed for that thread, so the room stays set aside for good. */
int bm_workspace_widen(bm_workspace *space, int wanted, bm_thread_needs needs, int64_t left) {
    const int64_t each = with_rounding(needs.reserve), room = space->spare + space->thread_room - left - needs.tapes;
    int64_t more = bm_min(wanted - 1, bm_max(room, 0) / (each + needs.tapes));
    if (!bm_device_is_cpu(&space->device)) {
        const int64_t fitting = bm_max(space->device_spare - left - needs.tapes, 0) / (each + needs.tapes);
        more = bm_min(more, bm_min(space->device.facts.queues - 1, fitting));
        space->device_spare -= more * each;
    }
    const int64_t growth = bm_max(more * each - space->thread_room, 0);
    space->thread_room += growth;
    space->spare -= growth;
    space->limit += more * (each - needs.outside) - growth;
    shrink_to(space, space->limit);
    return 1 + (int)more;
}

void bm_workspace_narrow(bm_workspace *space, int threads, bm_thread_needs needs) {
    space->limit -= (threads - 1) * (with_rounding(needs.reserve) - needs.outside);
    if (!bm_device_is_cpu(&space->device))
        space->device_spare += (threads - 1) * with_rounding(needs.reserve);
}

/* Counts the bytes as in use. Gives an idle buffer of them, or NULL once it has made room for a new one. */
static float *reuse(bm_workspace *space, int64_t bytes) {
    space->in_use += bytes;
    space->most_in_use = bm_max(space->most_in_use, space->in_use);
    for (int i = space->idle_count; i--;)
        if (size_of(space->idle[i]) == bytes)
            return remove_idle(space, i);
    space->held += bytes;
    while (space->idle_count && space->held > bm_min(space->limit, space->most_in_use * 3 / 2))
        free_oldest(space);
    trim_to(space, space->limit);
    return NULL;
}

float *bm_take(bm_workspace *space, int64_t floats, bm_error *err) {
    const int64_t bytes = bm_claim_bytes(floats);
    pthread_mutex_lock(&space->lock);
    float *idle = reuse(space, bytes);
    pthread_mutex_unlock(&space->lock);
    if (idle)
        return idle;
    float *block = bm_allocate_with(space->machine->pool, bytes, err);
    if (!block)
        return NULL;
    memcpy(block, &bytes, sizeof bytes);
    if (bytes >= BM_MIB)
        space->device.driver->pin(space->device.session, block, bytes);
    return block + HEADER_FLOATS;
}

void bm_give(bm_workspace *space, float *buffer) {
    if (!buffer)
        return;
    pthread_mutex_lock(&space->lock);
    space->in_use -= size_of(buffer);
    while (space->idle_count == BM_IDLE_BUFFERS)
        free_oldest(space);
    space->idle[space->idle_count++] = buffer;
    pthread_mutex_unlock(&space->lock);
}

float *bm_take_on_device(bm_workspace *space, int64_t floats, bm_error *err) {
    return bm_device_is_cpu(&space->device) ? bm_take(space, floats, err)
                                            : bm_device_allocate(&space->device, floats, sizeof(float), err);
}

void bm_give_on_device(bm_workspace *space, float *buffer) {
    if (bm_device_is_cpu(&space->device))
        bm_give(space, buffer);
    else
        bm_device_release(&space->device, buffer);
}

static bool claim_from(bm_workspace *space, int64_t *spare, int64_t floats) {
    const int64_t bytes = bm_claim_bytes(floats);
    pthread_mutex_lock(&space->lock);
    const bool fits = bytes <= *spare;
    *spare -= fits ? bytes : 0;
    pthread_mutex_unlock(&space->lock);
    return fits;
}

static void release_to(bm_workspace *space, int64_t *spare, int64_t floats) {
    pthread_mutex_lock(&space->lock);
    *spare += bm_claim_bytes(floats);
    pthread_mutex_unlock(&space->lock);
}

bool bm_claim(bm_workspace *space, int64_t floats) {
    return claim_from(space, &space->spare, floats);
}

void bm_release(bm_workspace *space, int64_t floats) {
    release_to(space, &space->spare, floats);
}

bool bm_claim_on_accelerator(bm_workspace *space, int64_t floats) {
    return !bm_device_is_cpu(&space->device) && claim_from(space, &space->device_spare, floats);
}

void bm_release_on_accelerator(bm_workspace *space, int64_t floats) {
    release_to(space, &space->device_spare, floats);
}
