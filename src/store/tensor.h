#pragma once

#include "base/dtype.h"
#include "base/memory.h"

enum { BM_MAX_RANK = 8, BM_MAX_NAME_BYTES = 512 };

/* Another order for rows or columns. From `first` on, in each `period`, a table of [outer][inner] runs of `unit` is
 * transposed. To make neighbours of the pairs that RoPE turns in heads of 8, it is {8, 0, 2, 4, 1}: 0 4 1 5 2 6 3 7. */
typedef struct bm_order {
    int64_t period; /* 0 for once */
    int64_t first, outer, inner, unit;
} bm_order;

/* The new place of `index`, and how many from there stay together. */
static inline int64_t bm_order_place(const bm_order *order, int64_t index, int64_t *run) {
    int64_t at = (order->period ? index % order->period : index) - order->first, cell = at / order->unit;
    bool moves = at >= 0 && cell < order->outer * order->inner;
    *run = moves ? order->unit - at % order->unit : at < 0 ? -at : 1;
    return moves ? index + (cell % order->inner * order->outer + cell / order->inner - cell) * order->unit : index;
}

/* A stored tensor, in a source or in a planned output. */
typedef struct bm_tensor {
    const char *name;
    bm_dtype dtype;
    int32_t file;          /* an index into the checkpoint's weight files */
    int64_t offset, bytes; /* within that file */
    int32_t rank;
    uint16_t block_id; /* if not 0, each row of this U8 tensor is blocks of that bm_block_type */
    bool in_header;    /* it is one entry of a key's list, and none of the file's own tensors */
    int64_t shape[BM_MAX_RANK];
    const bm_order *row_order; /* in the file, or NULL; the metadata owns it. Only bm_tensor_locate knows */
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
    if (!tensor->row_order || !*bytes)
        return tensor->offset + offset;
    int64_t row_bytes = tensor->bytes / tensor->shape[0], within = offset % row_bytes, rows = 0;
    int64_t row = bm_order_place(tensor->row_order, offset / row_bytes, &rows);
    *bytes = *bytes < rows * row_bytes - within ? *bytes : rows * row_bytes - within;
    return tensor->offset + row * row_bytes + within;
}
