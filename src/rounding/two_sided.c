/* A block of G is ordered and factorised as a Hessian is: weakest first, G = F D Fᵀ with F lower triangular. For a band
 * b of rows, and the rows d after it that are rounded already, the loss holds |F[b,b]ᵀ E[b] + F[d,b]ᵀ E[d]|². That
 * vanishes if the band is rounded to its targets plus F[b,b]⁻ᵀ F[d,b]ᵀ E[d]. */
#include "rounding/two_sided.h"

#include "base/memory.h"
#include "base/sizes.h"
#include "rounding/hessian.h"

#include <stdlib.h>

enum { TASKS = 8 }; /* into which the CPU cuts the turn of a lone matrix, unless that gives over BM_TUNER_ROWS each */

struct bm_coupling {
    bm_device device;
    int64_t rows, block, band; /* a band is one block's rows in a turn */
    int64_t tasks;             /* in a turn, at least */
    int64_t count;             /* of blocks so far */
    bm_tuner **blocks;
    int32_t *order; /* [rows], the host's: within each block, the row at each place */
};

static int64_t band_rows(int64_t block, int64_t turns) {
    return bm_round_up(bm_ceil_div(block, turns), BM_PANEL_ROWS);
}

static int64_t turn_rows(int64_t rows, int64_t block, int64_t band) {
    return bm_min(rows, bm_ceil_div(rows, block) * band);
}

int64_t bm_coupling_bytes(int64_t rows, int64_t block) {
    enum { PER_ROW = 128 }; /* orders, pivots and a tuner's lists */
    return rows * (2 * block * (int64_t)sizeof(float) + PER_ROW);
}

int64_t bm_two_sided_bytes(const bm_grid *grid, int64_t rows, int64_t cols, int64_t block, int64_t turns) {
    const int64_t turn = turn_rows(rows, block, band_rows(block, turns));
    return (rows + 2 * turn) * cols * (int64_t)sizeof(float) + bm_tile_bytes(grid, turn, cols);
}

bm_coupling *bm_coupling_new(const bm_device *device, int64_t rows, int64_t block, int64_t turns, bool alone,
                             bm_error *err) {
    bm_coupling *c = bm_allocate_zeroed(1, sizeof *c, err);
    if (!c)
        return NULL;
    *c = (bm_coupling){*device, rows, block, band_rows(block, turns), .tasks = alone ? TASKS : 1};
    if ((c->blocks = bm_allocate(bm_ceil_div(rows, block), sizeof(bm_tuner *), err)) &&
        (c->order = bm_allocate(rows, sizeof *c->order, err)))
        return c;
    bm_coupling_free(c);
    return NULL;
}

void bm_coupling_free(bm_coupling *coupling) {
    if (!coupling)
        return;
    for (int64_t i = 0; i < coupling->count; i++)
        bm_tuner_free(coupling->blocks[i]);
    free(coupling->blocks);
    free(coupling->order);
    free(coupling);
}

bool bm_coupling_add_block(bm_coupling *coupling, const float *square, float damping, bm_error *err) {
    const int64_t first = coupling->count * coupling->block, size = bm_min(coupling->block, coupling->rows - first);
    bm_tuner *block = bm_tuner_new(&coupling->device, square, size, 0, (bm_tuning){.damping = damping}, err);
    if (!block)
        return false;
    coupling->blocks[coupling->count++] = block;
    return bm_device_download(&coupling->device, coupling->order + first, block->factors.order,
                              size * (int64_t)sizeof(int32_t), err);
}

/* ---- Rounding. Views are on the device, with their columns in the tuner's order unless said otherwise. ---- */

typedef struct {
    const bm_kernels *kernels;
    const bm_tuner *tuner;
    const bm_coupling *coupling;
    const bm_device *device;
    bm_view values; /* in the matrix's own order */
    bool cancels;
    const bm_tile *tile;

    /* [rows][cols], each block's rows in its order. A row holds its correction for the drift until its turn, then its
     * targets, and once it is rounded its errors. */
    bm_view errors;

    int64_t turn;
    bm_view aims;    /* [the turn's rows][cols]: what they are rounded toward, and then what they became */
    bm_tile rounded; /* the same rows */
    float *decoded;  /* their values, the host's, in the matrix's own order of columns */
} rounding;

/* One block's rows in the current turn. */
typedef struct {
    const bm_tuner *block;
    int64_t origin;       /* the block's first row in the matrix */
    int64_t first, count; /* its places in the block */
    int64_t at;           /* its first row in the turn */
} band;

typedef bool band_work(const rounding *r, const band *b, bm_error *err);

/* Only the last block can be smaller, so the bands before any other are as large as the first. */
static band band_of(const rounding *r, int64_t index) {
    const bm_coupling *c = r->coupling;
    const int64_t end = bm_max(c->blocks[index]->cols - r->turn * c->band, 0), first = bm_max(end - c->band, 0);
    return (band){c->blocks[index], index * c->block, first, end - first,
                  index * bm_min(c->blocks[0]->cols - r->turn * c->band, c->band)};
}

typedef struct {
    const rounding *rounding;
    band_work *work;
} banding;

static bool work_on_band(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const banding *each = context;
    const band b = band_of(each->rounding, index);
    return !b.count || each->work(each->rounding, &b, err);
}

static bool each_band(const rounding *r, band_work *work, bm_error *err) {
    return bm_device_run(r->device, r->coupling->count, work_on_band, &(banding){r, work}, err);
}

/* The rows of `matrix` that stand at some places of a block. */
static bool gather(const rounding *r, bm_view matrix, const band *b, bm_view out, bm_error *err) {
    const bm_row_op op = {BM_ROWS_GATHER, out, bm_view_rows(matrix, b->origin, b->block->cols),
                          .places = b->block->factors.order + b->first, .columns = r->tuner->factors.order};
    return bm_device_apply(r->device, op, err);
}

static bool find_corrections(const rounding *r, const float *drift, bm_error *err) {
    const bm_coupling *c = r->coupling;
    bool ok = true;
    for (int64_t i = 0; ok && i < c->count; i++) {
        const band all = {c->blocks[i], i * c->block, .count = c->blocks[i]->cols};
        ok = gather(r, bm_view_of(drift, c->rows, r->values.cols), &all, bm_view_rows(r->errors, all.origin, all.count),
                    err);
    }
    return ok && bm_tuner_divide(r->tuner, r->device, r->errors, err);
}

static bool find_aims(const rounding *r, const band *b, bm_error *err) {
    const int64_t end = b->first + b->count, done = b->block->cols - end;
    const bm_view factor = bm_tuner_view(b->block, b->block->factors.feedback);
    const bm_view targets = bm_view_rows(r->errors, b->origin + b->first, b->count),
                  aims = bm_view_rows(r->aims, b->at, b->count);
    const bm_row_op correct = {
        BM_ROWS_COMBINE, targets, aims, r->cancels ? targets : (bm_view){0}, 1, .beta = r->tuner->tuning.cancelling};
    if (!gather(r, r->values, b, aims, err) ||
        (r->cancels && !bm_tuner_restrain(r->tuner, r->device, targets, aims, err)) ||
        !bm_device_apply(r->device, correct, err))
        return false;
    if (!done)
        return bm_device_assign(r->device, aims, targets, err);
    return bm_device_multiply(r->device, BM_F32, 1,
                              bm_view_transpose(bm_view_part(factor, end, done, b->first, b->count)),
                              bm_view_rows(r->errors, b->origin + end, done), 0, aims, err) &&
           bm_device_solve(r->device, bm_view_transpose(bm_view_part(factor, b->first, b->count, b->first, b->count)),
                           aims, err) &&
           bm_device_add(r->device, aims, 1, targets, err);
}

/* Errors are those of the stored values, so they hold whatever a scheme does to its scales. */
static bool settle(const rounding *r, const band *b, bm_error *err) {
    const int64_t cols = r->values.cols;
    const bm_tile rounded = bm_tile_rows(&r->rounded, b->at, b->count);
    const bm_view became = bm_view_rows(r->aims, b->at, b->count);
    bm_upload decoded;
    bm_tile_decode(r->kernels, &rounded, r->decoded + b->at * cols);
    for (int64_t i = 0; i < b->count; i++)
        bm_tile_copy_row(r->tile, b->origin + r->coupling->order[b->origin + b->first + i], &rounded, i);
    bool ok = bm_upload_open(&decoded, r->device, r->decoded + b->at * cols, b->count * cols, sizeof(float), err) &&
              bm_device_apply(r->device,
                              (bm_row_op){BM_ROWS_GATHER, became, bm_view_of(decoded.address, b->count, cols),
                                          .columns = r->tuner->factors.order},
                              err) &&
              bm_device_add(r->device, bm_view_rows(r->errors, b->origin + b->first, b->count), -1, became, err);
    bm_upload_close(&decoded, r->device);
    return ok;
}

static bool round_turn(rounding *r, float peak, bm_error *err) {
    const band last = band_of(r, r->coupling->count - 1);
    const int64_t rows = r->rounded.rows = r->aims.rows = last.at + last.count;
    const int64_t task_rows = bm_min(bm_round_up(bm_ceil_div(rows, r->coupling->tasks), BM_PANEL_ROWS), BM_TUNER_ROWS);
    return each_band(r, find_aims, err) &&
           bm_round_targets(r->kernels, r->tuner, r->aims.data, task_rows, peak, &r->rounded, err) &&
           each_band(r, settle, err);
}

bool bm_round_two_sided(const bm_kernels *kernels, const bm_tuner *tuner, const bm_coupling *coupling,
                        const float *values, const float *drift, float peak, bm_tile *tile, bm_error *err) {
    const int64_t rows = tile->rows, cols = tile->cols, most = turn_rows(rows, coupling->block, coupling->band);
    rounding r = {
        kernels,     tuner, coupling, &tuner->device, bm_view_of(values, rows, cols), drift && tuner->canceller,
        .tile = tile};
    float *memory = bm_device_allocate(r.device, (rows + most) * cols, sizeof(float), err);
    void *tile_memory = memory ? bm_allocate(bm_tile_bytes(tile->grid, most, cols), 1, err) : NULL;
    bool ok = tile_memory && (r.decoded = bm_allocate(most * cols, sizeof(float), err));
    if (ok) {
        r.errors = bm_view_of(memory, rows, cols);
        r.aims = bm_view_of(memory + rows * cols, most, cols);
        r.rounded = bm_tile_at(tile_memory, tile->grid, most, cols);
        ok = !r.cancels || find_corrections(&r, drift, err);
    }
    for (; ok && r.turn * coupling->band < bm_min(rows, coupling->block); r.turn++)
        ok = round_turn(&r, peak, err);
    tile->tensor_scale = r.rounded.tensor_scale;
    free(r.decoded);
    free(tile_memory);
    bm_device_release(r.device, memory);
    return ok;
}
