#include "jobs/accelerator.h"

#include "base/sizes.h"
#include "rounding/comparison.h"

#include <stdlib.h>

/* What CUDA's libraries and a context make resident on the host. They are measured once loaded; this keeps the loading
 * itself under the cap. */
#define LIBRARY_BYTES (1024 * BM_MIB)

static const char *wanted(const bm_call *call) {
    return bm_equal(call->options->device, "cpu") ? NULL : call->options->device;
}

bool bm_call_open_accelerator(bm_call *call, bm_error *err) {
    bm_machine *machine = &call->machine;
    if (!wanted(call) || machine->accelerator)
        return true;
    if (!bm_algebra_load(err) || !bm_machine_require(machine, LIBRARY_BYTES, "starting the GPU", err) ||
        !(machine->accelerator = bm_allocate_zeroed(1, sizeof *machine->accelerator, err)))
        return false;
    if (!bm_device_open(machine->accelerator, wanted(call), bm_pool_size(machine->pool), err) ||
        !bm_compare_with_cpu(machine->accelerator, machine->kernels, err))
        return bm_fail_within(err, "--device %s", wanted(call));
    bm_json_put_string(call->result, "device", machine->accelerator->facts.name);
    return true;
}

void bm_call_close_accelerator(bm_call *call, bool succeeded) {
    if (call->machine.accelerator)
        bm_device_close(call->machine.accelerator);
    else if (succeeded && wanted(call))
        bm_note(call->machine.observer, "--device %s was not used, since this job has no forward pass", wanted(call));
    free(call->machine.accelerator);
    call->machine.accelerator = NULL;
}
