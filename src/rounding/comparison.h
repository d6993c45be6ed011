/* A small job that an accelerator must do as the CPU does before it is trusted with a model. */
#pragma once

#include "device/device.h"
#include "kernels/kernels.h"

/* Runs every operation of the device, and tuned rounding of each kind of scheme. Call bm_algebra_load first. */
bool bm_compare_with_cpu(const bm_device *accelerator, const bm_kernels *kernels, bm_error *err);
