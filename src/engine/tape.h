/* A tape holds one activation of every token, [rows][width]: in memory while there is room, otherwise in a nameless
 * file under $TMPDIR. Those that experts work on lie on the accelerator, if there is one with room. Where a tape lies
 * changes no result. */
#pragma once

#include "base/file.h"
#include "engine/workspace.h"
#include "matrix/algebra.h"

/* $TMPDIR, or else /var/tmp, since /tmp is often memory itself. */
const char *bm_temporary_folder(void);

/* An empty file there with no name. Errors call it `what`, which is static. */
bool bm_open_scratch_file(bm_file *file, const char *what, bm_error *err);

/* Zero-initialised means closed. */
typedef struct bm_tape {
    bm_workspace *space;
    int64_t rows, width;
    float *data;         /* NULL if it lies in `file` */
    bool on_accelerator; /* `data` is in its memory */
    bm_file file;
    int64_t skipped; /* rows of the file before its own */
} bm_tape;

/* Its rows are unspecified until written, unless it is zeroed. */
bool bm_tape_open(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err);
bool bm_tape_open_on_device(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err);
bool bm_tape_open_on_disk(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err);
bool bm_tape_open_zeroed(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err);
void bm_tape_close(bm_tape *tape);

/* Gives the tape a new owner, and leaves `from` closed. */
bm_tape bm_tape_move(bm_tape *from);

/* Some of its rows, borrowed: the part is not to be closed or moved. */
bm_tape bm_tape_part(const bm_tape *tape, int64_t first, int64_t count);

/* Moves the rows to the accelerator, if there is one with room, or back to the host. */
bool bm_tape_send_to_device(bm_tape *tape, bm_error *err);
bool bm_tape_bring_to_host(bm_tape *tape, bm_error *err);

/* As bm_team_send, between tapes of one shape. A rank that takes no part needs only the shape and the `space`. */
bool bm_tape_send(const bm_tape *tape, int from, int to, bm_error *err);

/* Opens `copy` with the rows of `tape`. */
bool bm_tape_copy(bm_tape *copy, const bm_tape *tape, bm_error *err);

/* Writes the rows of `tape` over those of another of its shape, or adds them. */
bool bm_tape_assign(const bm_tape *to, const bm_tape *tape, bm_error *err);
bool bm_tape_add(const bm_tape *to, const bm_tape *tape, bm_error *err);

/* Opens `tail` with the last `count` rows. */
bool bm_tape_tail(bm_tape *tail, const bm_tape *tape, int64_t count, bm_error *err);

/* Opens `picked` with the listed rows of `tape`. For the first, `tape` is not on an accelerator. */
bool bm_tape_gather(bm_tape *picked, const bm_tape *tape, const int32_t *rows, int64_t count, bm_error *err);
bool bm_tape_gather_on_device(bm_tape *picked, const bm_tape *tape, const int32_t *rows, int64_t count, bm_error *err);

/* Adds to `squares`, [width], the sums of squares down its columns. */
bool bm_tape_add_squares(const bm_tape *tape, float *squares, bm_error *err);

/* Raises `peak` to the tape's largest magnitude. */
bool bm_tape_peak(const bm_tape *tape, float *peak, bm_error *err);

/* To and from the host's memory. Threads may call these at once for different rows, but on an accelerator
 * only those with a queue of their own. */
bool bm_tape_read(const bm_tape *tape, int64_t first, int64_t count, float *values, bm_error *err);
bool bm_tape_write(const bm_tape *tape, int64_t first, int64_t count, const float *values, bm_error *err);

/* Below, views are dense and on the device, and lists are the host's. */

/* Row r of `out` becomes the tape's row `rows[first + r]`, or with no list its row `first + r`. */
bool bm_tape_pick(const bm_tape *tape, const int32_t *rows, int64_t first, bm_view out, bm_error *err);

/* Adds `gain * shares[r]` times row r of `values` to the tape's row `rows[r]`. No row is listed twice. */
bool bm_tape_add_rows(const bm_tape *tape, const int32_t *rows, float gain, const float *shares, bm_view values,
                      bm_error *err);

/* ---- Sweeps: tapes of one length, brought into memory side by side, a stretch at a time ---- */

enum { BM_SWEEP_TAPES = 32, BM_SWEEP_ROWS = BM_PRODUCT_ROWS };

typedef struct bm_sweep {
    const bm_tape *tapes[BM_SWEEP_TAPES]; /* the first is open; NULL or closed ones get empty views */
    unsigned writes;                      /* bit i: tape i is written, and what it held is not wanted */
    unsigned updates;                     /* bit i: tape i is read and written */
    int64_t multiple;                     /* of which every stretch but the last has its rows; 0 for BM_SWEEP_ROWS */
    bool on_device;                       /* the views are in the device's memory, not the host's */
    bool at_once;                         /* threads may visit several stretches at once */
} bm_sweep;

/* `views` are in the order of the tapes and start at row `first`. The stretches depend on the shapes alone. */
typedef bool bm_visit(void *context, int64_t first, const bm_view *views, bm_error *err);

bool bm_sweep_run(const bm_sweep *sweep, bm_visit *visit, void *context, bm_error *err);

/* The rows of a stretch, for tapes whose widths sum to `width`; and the most reserve that such a sweep takes. */
int64_t bm_sweep_stretch(int64_t rows, int64_t width, int64_t multiple);
int64_t bm_sweep_floats(int64_t rows, int64_t width, int64_t multiple);
