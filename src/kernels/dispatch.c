#include "kernels/portable.h"

#include <string.h>

bool bm_kernels_select(const char *level, bm_kernels *kernels) {
    *kernels = BM_PORTABLE;
    return !level || strcmp(level, kernels->name) == 0;
}
