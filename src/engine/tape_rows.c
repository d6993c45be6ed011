/* Picking rows out of a tape, and adding to them: by a row operation where the device can reach the tape, and otherwise
 * on the host's threads. */
#include "base/sizes.h"
#include "engine/tape.h"
#include "kernels/kernels.h"

enum { TASK_ROWS = 64 };

static bool device_reaches(const bm_tape *tape) {
    return tape->on_accelerator || (tape->data && bm_device_is_cpu(&tape->space->device));
}

static bm_view whole(const bm_tape *tape) {
    return bm_view_of(tape->data, tape->rows, tape->width);
}

static int64_t bytes_of(bm_view view) {
    return view.rows * view.cols * (int64_t)sizeof(float);
}

/* Listed rows of a tape, beside a view in the host's memory. */
typedef struct {
    const bm_tape *tape;
    const int32_t *rows;
    bm_view view;

    /* For adding. */
    float gain;
    const float *shares;
    float *spare; /* a row for each thread */
} listing;

static bool run_tasks(listing *work, bm_task *task, bm_error *err) {
    return bm_pool_run(work->tape->space->machine->pool, bm_ceil_div(work->view.rows, TASK_ROWS), task, work, err);
}

/* Gives `view` itself on the CPU, or else a buffer of the host's to be given back. */
static float *host_side(bm_workspace *space, bm_view view, bm_error *err) {
    return bm_device_is_cpu(&space->device) ? view.data : bm_take(space, view.rows * view.cols, err);
}

/* ---- Picking ---- */

static bool read_some(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const listing *work = context;
    for (int64_t r = index * TASK_ROWS; r < bm_min(work->view.rows, (index + 1) * TASK_ROWS); r++)
        if (!bm_tape_read(work->tape, work->rows[r], 1, bm_view_at(work->view, r, 0), err))
            return false;
    return true;
}

static bool pick_to_host(const bm_tape *tape, const int32_t *rows, int64_t first, bm_view out, bm_error *err) {
    return rows ? run_tasks(&(listing){tape, rows + first, .view = out}, read_some, err)
                : bm_tape_read(tape, first, out.rows, out.data, err);
}

bool bm_tape_pick(const bm_tape *tape, const int32_t *rows, int64_t first, bm_view out, bm_error *err) {
    const bm_device *device = &tape->space->device;
    if (tape->data && !rows)
        return device_reaches(tape)
                   ? bm_device_assign(device, out, bm_view_rows(whole(tape), first, out.rows), err)
                   : bm_device_upload(device, out.data, tape->data + first * out.cols, bytes_of(out), err);
    if (device_reaches(tape)) {
        bm_upload places;
        bool ok = bm_upload_open(&places, device, rows + first, out.rows, sizeof *rows, err) &&
                  bm_device_apply(device, (bm_row_op){BM_ROWS_GATHER, out, whole(tape), .places = places.address}, err);
        bm_upload_close(&places, device);
        return ok;
    }
    float *staged = host_side(tape->space, out, err);
    bool ok = staged && pick_to_host(tape, rows, first, bm_view_of(staged, out.rows, out.cols), err) &&
              bm_device_upload(device, out.data, staged, bytes_of(out), err);
    bm_give(tape->space, staged == out.data ? NULL : staged);
    return ok;
}

typedef struct {
    const bm_tape *from;
    const int32_t *rows; /* or NULL for all from `skipped` on */
    int64_t skipped;
    bool on_device;
} gathering;

static bool gather_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const gathering *work = context;
    return (work->on_device ? bm_tape_pick : pick_to_host)(work->from, work->rows, work->skipped + first, views[0],
                                                           err);
}

static bool gather(bm_tape *picked, int64_t count, gathering work, bm_error *err) {
    return (work.on_device ? bm_tape_open_on_device : bm_tape_open)(picked, work.from->space, count, work.from->width,
                                                                    err) &&
           bm_sweep_run(&(bm_sweep){{picked}, .writes = 1, .on_device = work.on_device, .at_once = true},
                        gather_stretch, &work, err);
}

bool bm_tape_gather(bm_tape *picked, const bm_tape *tape, const int32_t *rows, int64_t count, bm_error *err) {
    return gather(picked, count, (gathering){tape, .rows = rows}, err);
}

bool bm_tape_gather_on_device(bm_tape *picked, const bm_tape *tape, const int32_t *rows, int64_t count, bm_error *err) {
    return gather(picked, count, (gathering){tape, rows, .on_device = true}, err);
}

bool bm_tape_tail(bm_tape *tail, const bm_tape *tape, int64_t count, bm_error *err) {
    return gather(tail, count, (gathering){tape, .skipped = tape->rows - count}, err);
}

bool bm_tape_copy(bm_tape *copy, const bm_tape *tape, bm_error *err) {
    return bm_tape_tail(copy, tape, tape->rows, err);
}

/* ---- Adding ---- */

static bool add_some(void *context, int64_t index, int worker, bm_error *err) {
    const listing *work = context;
    const bm_tape *tape = work->tape;
    for (int64_t r = index * TASK_ROWS; r < bm_min(work->view.rows, (index + 1) * TASK_ROWS); r++) {
        float *row = work->spare + worker * tape->width;
        if (!bm_tape_read(tape, work->rows[r], 1, row, err))
            return false;
        tape->space->machine->kernels->accumulate(row, bm_view_at(work->view, r, 0), work->gain * work->shares[r],
                                                  tape->width);
        if (!bm_tape_write(tape, work->rows[r], 1, row, err))
            return false;
    }
    return true;
}

bool bm_tape_add_rows(const bm_tape *tape, const int32_t *rows, float gain, const float *shares, bm_view values,
                      bm_error *err) {
    bm_workspace *space = tape->space;
    const bm_device *device = &space->device;
    if (device_reaches(tape)) {
        bm_upload places = {0}, factors = {0};
        bool ok = bm_upload_open(&places, device, rows, values.rows, sizeof *rows, err) &&
                  bm_upload_open(&factors, device, shares, values.rows, sizeof *shares, err) &&
                  bm_device_apply(device,
                                  (bm_row_op){BM_ROWS_SCATTER, whole(tape), values, .alpha = gain,
                                              .factors = factors.address, .places = places.address},
                                  err);
        bm_upload_close(&places, device);
        bm_upload_close(&factors, device);
        return ok;
    }
    float *staged = host_side(space, values, err);
    float *spare = staged ? bm_take(space, bm_pool_size(space->machine->pool) * tape->width, err) : NULL;
    listing work = {tape, rows, bm_view_of(staged, values.rows, values.cols), gain, shares, spare};
    bool ok = spare && bm_device_download(device, staged, values.data, bytes_of(values), err) &&
              run_tasks(&work, add_some, err);
    bm_give(space, spare);
    bm_give(space, staged == values.data ? NULL : staged);
    return ok;
}
