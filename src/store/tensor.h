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
    uint16_t block_id; /* if not 0, each row of this U8 tensor is blocks of that bm_block_type */

    /* If not 0, the rows come in heads of this many, and the file holds each head's two halves interleaved, so that the
     * pairs that RoPE turns are neighbours. For 8 rows, it has 0 4 1 5 2 6 3 7. Only bm_tensor_locate knows. */
    uint16_t paired_rows;
    int64_t shape[BM_MAX_RANK];
} bm_tensor;

typedef BM_LIST(bm_tensor) bm_tensors;

static inline int64_t bm_tensor_elements(const bm_tensor *tensor) {
    int64_t elements = 1;
    for (int i = 0; i < tensor->rank; i++)
        elements *= tensor->shape[i];
    return elements;
}

/* Where byte `offset` of the tensor lies in its file. Lowers `bytes` to as many as lie together from there. */
static inline int64_t bm_tensor_locate(const bm_tensor *tensor, int64_t offset, int64_t *bytes) {
    if (!tensor->paired_rows || !*bytes)
        return tensor->offset + offset;
    int64_t row_bytes = tensor->bytes / tensor->shape[0], row = offset / row_bytes, within = offset % row_bytes;
    int64_t half = tensor->paired_rows / 2, in_head = row % tensor->paired_rows;
    *bytes = *bytes < row_bytes - within ? *bytes : row_bytes - within;
    return tensor->offset + (row - in_head + in_head % half * 2 + in_head / half) * row_bytes + within;
}
