#pragma once

#include "base/dtype.h"
#include "base/memory.h"

enum { BM_MAX_RANK = 8, BM_MAX_NAME_BYTES = 512 };

/* A stored tensor, in a source or in a planned output. */
typedef struct bm_tensor {
    const char *name;
    bm_dtype dtype;
    int32_t file;          /* an index into the checkpoint's weight files */
    int64_t offset, bytes; /* within that file */
    int32_t rank;
    int64_t shape[BM_MAX_RANK];
} bm_tensor;

typedef BM_LIST(bm_tensor) bm_tensors;

static inline int64_t bm_tensor_elements(const bm_tensor *tensor) {
    int64_t elements = 1;
    for (int i = 0; i < tensor->rank; i++)
        elements *= tensor->shape[i];
    return elements;
}
