/* Working out a quantized module's layout, scheme and shape from its tensors. stored.c then holds every part to it. */
#pragma once

#include "format/manifest/reader.h"
#include "format/packing/stored.h"

/* The tensors that may stand beside a module's codes. */
typedef enum bm_companion {
    BM_HAS_SCALES,
    BM_HAS_BIASES,
    BM_HAS_QZEROS,
    BM_HAS_G_IDX,
    BM_HAS_SCALE,
    BM_HAS_ZERO_POINT,
    BM_HAS_WEIGHT_SCALE,
    BM_HAS_WEIGHT_SCALE_INV,
    BM_HAS_WEIGHT_SCALE_2,
    BM_HAS_WEIGHT_GLOBAL_SCALE,
    BM_HAS_WEIGHT_SHAPE,
    BM_HAS_WEIGHT_ZERO_POINT,
    BM_HAS_WEIGHT_G_IDX,
    BM_HAS_INPUT_SCALE,
    BM_HAS_INPUT_GLOBAL_SCALE,
    BM_HAS_BLOCK_SCALES,
    BM_COMPANION_COUNT
} bm_companion;

/* The widths of packed rows that were read from a "weight_shape", so that like modules need no read. */
typedef struct bm_known_width {
    int64_t rows, words, groups, declared_bits, cols;
} bm_known_width;

typedef struct bm_recognition {
    const bm_store *store;
    bm_declaration *declaration; /* or NULL */
    bm_arena *arena;
    bm_error *err;
    bool failed; /* `err` is set; a fault in a module is no failure */
    BM_LIST(bm_known_width) widths;

    /* The module at hand. */
    bm_stored *item;
    bm_scheme declared; /* a hint, which counts where it fits the shapes */
    const bm_tensor *codes, *beside[BM_COMPANION_COUNT];
} bm_recognition;

/* Sets the item's encoding, shape and format, or its fault. */
bool bm_guess_layout(bm_recognition *state);

/* Sets the item's fault, and gives false. */
bool bm_fault(bm_recognition *state, const char *format, ...) BM_PRINTF(2);
