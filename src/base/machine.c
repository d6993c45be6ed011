#include "base/machine.h"

#include "base/cap.h"
#include "base/sizes.h"
#include "base/system.h"

int64_t bm_machine_room(const bm_machine *machine) {
    bm_trim_memory();
    int64_t margin = 4 * BM_MIB + bm_pool_size(machine->pool) * (128 * BM_KIB);
    return machine->memory - (bm_resident_memory() - machine->memory_borrowed) - margin;
}

bool bm_machine_require(const bm_machine *machine, int64_t bytes, const char *what, bm_error *err) {
    int64_t room = bm_machine_room(machine);
    if (bytes <= room)
        return true;
    int64_t needed = machine->memory + (bytes - room) + 2 * BM_MIB; /* the next run will not be resident to the page */
    bm_cap_set_error(machine->memory, needed, what, err);
    return false;
}
