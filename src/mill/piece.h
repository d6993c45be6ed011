/* The work of one thread: some rows of one item, read, rounded, packed and written, a tile at a time. */
#pragma once

#include "base/machine.h"
#include "measure/statistics.h"
#include "mill/erasure.h"
#include "output/output.h"
#include "plan/cuts.h"
#include "source/reader.h"

/* A thread's buffers. They grow to the largest item's needs, and so each to its own largest. */
enum {
    BM_VALUES_BUFFER,
    BM_TILE_BUFFER,
    BM_SPARE_TILE_BUFFER,
    BM_STAGING_BUFFER,
    BM_DEFERRED_BUFFER,
    BM_IMPORTANCE_BUFFER,
    BM_READER_BUFFERS,
    BM_BUFFER_KINDS
};

/* Raises each of `bytes` to what this item needs. */
void bm_piece_needs(const bm_plan *plan, const bm_item *item, bm_allowance allowance, int64_t bytes[BM_BUFFER_KINDS]);

/* How a tensor's values compare with the source's: the same, off by the last bit of a scale or a float, rounded
 * anew, or erased or clipped by that. */
typedef enum bm_fidelity { BM_EXACT, BM_ROUNDED, BM_REQUANTIZED, BM_RUINED, BM_FIDELITIES } bm_fidelity;

typedef struct bm_piece {
    const bm_item *item;
    bm_cuts cuts;
    int64_t slab, first, count; /* rows within the slab */
    int64_t task;               /* its number in the schedule */
} bm_piece;

/* A piece that was packed while another thread was writing to its file. Its worker goes on, and writes it later. */
typedef struct bm_deferred {
    const bm_item *item; /* NULL if there is none */
    int64_t task;
    bm_packed packed;
} bm_deferred;

typedef struct bm_worker {
    const bm_plan *plan;
    bm_output *output;
    const bm_statistics *statistics; /* may be NULL */
    const bm_kernels *kernels;
    atomic_char *losses; /* by item; may be NULL */
    bm_reader *reader;
    bm_buffer buffers[BM_READER_BUFFERS];
    int64_t rows_rescaled;      /* put under the tensor scale of another member of their unit */
    int64_t rows_rounded_again; /* of those that were to keep their codes */
    const float *importance;    /* of the columns of the piece in hand; NULL to count all alike */
    bool defers;                /* as its allowance says */
    bm_deferred deferred;
    bm_erasure seen; /* what became of the rows that it rounded, since its owner last cleared this */
} bm_worker;

/* Frees its reader and buffers. */
void bm_worker_free(bm_worker *worker);

/* Whether the item cannot be written until it, and all that share its tensor scale, have been measured. */
bool bm_item_needs_measure(const bm_item *item);

/* Whether its measure is one stored number, which comes with any row. */
static inline bool bm_item_has_measure(const bm_item *item) {
    return item->action == BM_REPACK && bm_matrix_origin(item->slabs)->encoding.grid.tensor_scale != BM_NO_TENSOR_SCALE;
}

/* Raises `measure` to the piece's: its largest magnitude, or where codes pass through, its tensor scale as a factor. */
bool bm_piece_measure(bm_worker *worker, const bm_piece *piece, double *measure, bm_error *err);

/* `measure` is the largest of all that share the item's tensor scale. The piece may be left deferred. */
bool bm_piece_write(bm_worker *worker, const bm_piece *piece, double measure, bm_error *err);

/* Writes the deferred piece, if there is one. It stays deferred if that fails. */
bool bm_worker_flush(bm_worker *worker, bm_error *err);

/* For rows that are written already: only the item's input scale, if it has one and the piece is its first. */
bool bm_piece_write_input_scale(bm_worker *worker, const bm_piece *piece, bm_error *err);
