/* The definition of every kernel. Vector variants call these for shapes that they do not cover. */
#pragma once

#include "kernels/kernels.h"

extern const bm_kernels BM_PORTABLE;
