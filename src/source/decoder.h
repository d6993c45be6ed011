/* Consecutive rows of one stored module, as values or as codes. A reader is built on one. */
#pragma once

#include "format/packing/packing.h"
#include "source/watch.h"

/* Layouts that run down the rows are transposed quickly only in multiples of this many. */
enum { BM_TURNED_ROWS = 64 };

/* Set the first three members and zero the rest. */
typedef struct bm_decoder {
    const bm_store *store;
    const bm_kernels *kernels;
    int64_t window_bytes;

    bm_watch *watch; /* or NULL */
    bm_buffer bytes, tile;
    const bm_stored *loaded; /* whose rows `packed` describes and `bytes` holds; NULL for none */
    bm_packed packed;
} bm_decoder;

void bm_decoder_free(bm_decoder *decoder);

/* The most that it holds for this module, and the rows that it reads ahead. */
int64_t bm_decoder_bytes(const bm_stored *stored, int64_t window_bytes);
int64_t bm_decoder_window_rows(const bm_stored *stored, int64_t window_bytes);

/* Both refuse a value that is not finite, and raise `peak` to the largest magnitude. The first takes a plain tensor as
 * one run of elements. The second takes a quantized module, a stack as one tall matrix. */
bool bm_decode_elements(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, float *values,
                        float *peak, bm_error *err);
bool bm_decode_rows(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, float *values,
                    float *peak, bm_error *err);

/* Gives only the largest magnitude of such rows, finite or not. `scratch` has room for their values. */
bool bm_decode_peak(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t count, float *scratch,
                    float *peak, bm_error *err);

/* Fills rows 0, spread, 2 * spread, … of a tile on the stored grid with rows first, first + step, … */
bool bm_decode_codes(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t step, bm_tile *tile,
                     int64_t spread, bm_error *err);

/* Reads ahead from an aligned row, and says how many rows from there are at hand. Bands may be taken of those. */
bool bm_decoder_load(bm_decoder *decoder, const bm_stored *stored, int64_t first, int64_t *count, bm_error *err);

/* The error for element `index` of a module, whose value is not finite. */
bool bm_fail_not_finite(const bm_store *store, const bm_stored *stored, int64_t index, float value, bm_error *err);
