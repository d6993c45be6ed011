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
    *space = (bm_workspace){.machine = machine, .device = bm_machine_device(machine), .products = BM_F32};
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

static void free_oldest(bm_workspace *space) {
    float *buffer = remove_idle(space, 0);
    int64_t bytes = size_of(buffer);
    space->held -= bytes;
    if (bytes >= BM_MIB)
        space->device.driver->pin(space->device.session, buffer - HEADER_FLOATS, 0);
    free(buffer - HEADER_FLOATS);
    if (bytes >= BM_MIB)
        bm_trim_memory();
}

void bm_workspace_close(bm_workspace *space) {
    while (space->idle_count)
        free_oldest(space);
}

float *bm_take(bm_workspace *space, int64_t floats, bm_error *err) {
    int64_t bytes = bm_claim_bytes(floats);
    space->in_use += bytes;
    space->most_in_use = bm_max(space->most_in_use, space->in_use);
    for (int i = space->idle_count; i--;)
        if (size_of(space->idle[i]) == bytes)
            return remove_idle(space, i);
    while (space->idle_count && space->held + bytes > bm_min(space->limit, space->most_in_use * 3 / 2))
        free_oldest(space);
    float *block = bm_allocate(bytes, 1, err);
    if (!block)
        return NULL;
    memcpy(block, &bytes, sizeof bytes);
    space->held += bytes;
    if (bytes >= BM_MIB)
        space->device.driver->pin(space->device.session, block, bytes);
    return block + HEADER_FLOATS;
}

void bm_give(bm_workspace *space, float *buffer) {
    if (!buffer)
        return;
    space->in_use -= size_of(buffer);
    if (space->idle_count == BM_IDLE_BUFFERS)
        free_oldest(space);
    space->idle[space->idle_count++] = buffer;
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

bool bm_claim(bm_workspace *space, int64_t floats) {
    int64_t bytes = bm_claim_bytes(floats);
    if (bytes > space->spare)
        return false;
    space->spare -= bytes;
    return true;
}

void bm_release(bm_workspace *space, int64_t floats) {
    space->spare += bm_claim_bytes(floats);
}
