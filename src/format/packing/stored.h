/* Recognising a checkpoint's encodings from its tensors' names, types and shapes. */
#pragma once

#include "format/manifest/declaration.h"

/* A quantized module with all its parts, or any other single tensor. */
typedef struct bm_stored {
    const char *name; /* without the parts' suffixes; a plain tensor's suffix is ".weight" if it ends so, else "" */
    bm_encoding encoding;
    const bm_tensor *parts[BM_MAX_PARTS];
    int64_t stack, rows, cols; /* a quantized module is `stack` (0: no such axis) matrices of [rows, cols]; a plain
                                  tensor of rank 2 or 3 likewise, and any other is a column of its elements */
    const char *format;        /* whose layout this is, as bm_declared.kind; NULL if plain */
    bool reordered;            /* declared to have its columns out of group order */
    const char *fault;         /* NULL if sound; else why it cannot be decoded, and only `name` and parts[0] are set */
} bm_stored;

static inline bool bm_stored_is_quantized(const bm_stored *stored) {
    return bm_scheme_is_quantized(stored->encoding.grid.scheme);
}

/* With a stack taken as one tall matrix. */
static inline int64_t bm_stored_rows(const bm_stored *stored) {
    return (stored->stack ? stored->stack : 1) * stored->rows;
}

typedef BM_LIST(bm_stored) bm_stored_list;

/* Appends one item for each module, in the store's order, so that every tensor belongs to exactly one. Parts of a sound
 * item have exactly the bytes that its encoding and shape imply. Codes without their scales, FP8 above all, and scales
 * without codes are faults. `declaration` may be NULL; it settles what shapes cannot, such as GPTQ's zero points. */
bool bm_recognise(const bm_store *store, const bm_declaration *declaration, bm_arena *arena, bm_stored_list *list,
                  bm_error *err);
