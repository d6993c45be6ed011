/* One thread of the mill: its buffers, the piece in its hands, and what it has packed but not yet written.
 *
 * Calls run one way: piece.c (a piece from start to end) -> repack.c (codes that pass through) -> rounder.c (values
 * that are rounded anew) -> worker.c. */
#pragma once

#include "base/machine.h"
#include "measure/statistics.h"
#include "mill/erasure.h"
#include "output/output.h"
#include "plan/cuts.h"
#include "source/reader.h"

/* A thread's buffers. They grow to the largest item's needs, and so each to its own largest. */
enum {
    BM_VALUES_BUFFER,     /* floats, [cuts.tile][cols]; two rows where codes only move */
    BM_TILE_BUFFER,       /* the tile that is being filled, of cuts.pack rows */
    BM_SPARE_TILE_BUFFER, /* the source's tile while repacking, or the source's bytes while casting */
    BM_STAGING_BUFFER,    /* cuts.write rows as they are stored */
    BM_DEFERRED_BUFFER,   /* a full staging buffer that waits for its file */
    BM_IMPORTANCE_BUFFER, /* floats, [cols] */
    BM_READER_BUFFERS,    /* the reader's own, which are only counted here */
    BM_BUFFER_KINDS
};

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

static inline const bm_matrix *bm_piece_slab(const bm_piece *piece) {
    return &piece->item->slabs[piece->slab];
}

static inline float *bm_worker_values(const bm_worker *worker) {
    return worker->buffers[BM_VALUES_BUFFER].data;
}

/* Writes rows that lie in the staging buffer, or if their file is busy, keeps them as the deferred piece. */
bool bm_worker_write(bm_worker *worker, const bm_piece *piece, const bm_packed *packed, bm_error *err);

/* Writes the deferred piece, if there is one. It stays deferred if that fails. */
bool bm_worker_flush(bm_worker *worker, bm_error *err);

/* The same, but only if nobody is writing to its file. */
bool bm_flush_if_free(bm_worker *worker, bm_error *err);

/* Raises the item's loss, if the worker keeps count. */
void bm_note_loss(const bm_worker *worker, const bm_item *item, bm_fidelity fidelity);

/* Fails because the piece's values overflow `dtype`. `what` is "" or "scales in ". */
bool bm_fail_too_large(const bm_worker *worker, const bm_piece *piece, const char *what, bm_dtype dtype, bm_error *err);
