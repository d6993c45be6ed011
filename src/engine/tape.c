#include "engine/tape.h"

#include "base/sizes.h"
#include "matrix/vector.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { STRETCH_BYTES = 32 << 20, GATHER_ROWS = 64 };

static int64_t bytes_of(const bm_tape *tape, int64_t rows) {
    return rows * tape->width * (int64_t)sizeof(float);
}

const char *bm_temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    if (folder && *folder)
        return folder;
    return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

static bool open_file(bm_tape *tape, bm_error *err) {
    const char *folder = bm_temporary_folder();
    char path[4096];
    snprintf(path, sizeof path, "%s/bitmill-XXXXXX", folder);
    int descriptor = mkstemp(path);
    if (descriptor < 0)
        return bm_fail_system(err, errno, "cannot keep activations in %s (set TMPDIR, or raise --memory)", folder);
    unlink(path);
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    tape->file = (bm_file){.path = "the activations on disk (set TMPDIR to move them, or raise --memory)",
                           .descriptor = descriptor,
                           .size = bytes_of(tape, tape->rows)};
    tape->space->spilled += tape->file.size;
    return true;
}

bool bm_tape_open(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err) {
    *tape = (bm_tape){.space = space, .rows = rows, .width = width};
    if (!bm_claim(space, rows * width))
        return open_file(tape, err);
    tape->data = bm_take(space, rows * width, err);
    if (!tape->data)
        bm_release(space, rows * width);
    return tape->data != NULL;
}

void bm_tape_close(bm_tape *tape) {
    if (tape->data) {
        bm_give(tape->space, tape->data);
        bm_release(tape->space, tape->rows * tape->width);
    }
    bm_file_close(&tape->file);
    *tape = (bm_tape){0};
}

bm_tape bm_tape_move(bm_tape *from) {
    bm_tape tape = *from;
    *from = (bm_tape){0};
    return tape;
}

bool bm_tape_read(const bm_tape *tape, int64_t first, int64_t count, float *values, bm_error *err) {
    if (!tape->data)
        return bm_file_read(&tape->file, bytes_of(tape, first), values, bytes_of(tape, count), err);
    memcpy(values, tape->data + first * tape->width, (size_t)bytes_of(tape, count));
    return true;
}

bool bm_tape_write(const bm_tape *tape, int64_t first, int64_t count, const float *values, bm_error *err) {
    if (!tape->data)
        return bm_file_write(&tape->file, bytes_of(tape, first), values, bytes_of(tape, count), err);
    memcpy(tape->data + first * tape->width, values, (size_t)bytes_of(tape, count));
    return true;
}

bool bm_tape_add(const bm_tape *tape, int64_t row, const float *values, float factor, float *spare, bm_error *err) {
    if (tape->data) {
        bm_accumulate(tape->data + row * tape->width, values, factor, tape->width);
        return true;
    }
    if (!bm_tape_read(tape, row, 1, spare, err))
        return false;
    bm_accumulate(spare, values, factor, tape->width);
    return bm_tape_write(tape, row, 1, spare, err);
}

/* ---- Sweeps ---- */

int64_t bm_sweep_stretch(int64_t rows, int64_t width, int64_t multiple) {
    multiple = multiple ? multiple : BM_SWEEP_ROWS;
    int64_t fitting = STRETCH_BYTES / (int64_t)sizeof(float) / bm_max(width, 1);
    return bm_min(rows, bm_max(multiple, bm_round_down(fitting, multiple)));
}

int64_t bm_sweep_floats(int64_t rows, int64_t width, int64_t multiple) {
    return bm_sweep_stretch(rows, width, multiple) * width;
}

static bool visit_stretch(const bm_sweep *sweep, float *const *buffers, int64_t first, int64_t count, bm_visit *visit,
                          void *context, bm_error *err) {
    bm_view views[BM_SWEEP_TAPES] = {0};
    for (unsigned i = 0; i < BM_SWEEP_TAPES; i++) {
        const bm_tape *tape = sweep->tapes[i];
        if (!tape || !tape->space)
            continue;
        views[i] = bm_view_of(buffers[i] ? buffers[i] : tape->data + first * tape->width, count, tape->width);
        if (buffers[i] && !(sweep->writes >> i & 1) && !bm_tape_read(tape, first, count, buffers[i], err))
            return false;
    }
    if (!visit(context, first, views, err))
        return false;
    for (unsigned i = 0; i < BM_SWEEP_TAPES; i++)
        if (buffers[i] && (sweep->writes | sweep->updates) >> i & 1 &&
            !bm_tape_write(sweep->tapes[i], first, count, buffers[i], err))
            return false;
    return true;
}

bool bm_sweep_run(const bm_sweep *sweep, bm_visit *visit, void *context, bm_error *err) {
    bm_workspace *space = sweep->tapes[0]->space;
    int64_t rows = sweep->tapes[0]->rows, width = 0;
    for (int i = 0; i < BM_SWEEP_TAPES; i++)
        width += sweep->tapes[i] ? sweep->tapes[i]->width : 0;
    int64_t stretch = bm_sweep_stretch(rows, width, sweep->multiple);

    float *buffers[BM_SWEEP_TAPES] = {0};
    bool ok = true;
    for (int i = 0; ok && i < BM_SWEEP_TAPES; i++)
        if (sweep->tapes[i] && sweep->tapes[i]->file.path)
            ok = (buffers[i] = bm_take(space, stretch * sweep->tapes[i]->width, err)) != NULL;
    for (int64_t first = 0; ok && first < rows; first += stretch)
        ok = bm_progress_add(space->machine->observer, 0, err) &&
             visit_stretch(sweep, buffers, first, bm_min(stretch, rows - first), visit, context, err);
    for (int i = 0; i < BM_SWEEP_TAPES; i++)
        bm_give(space, buffers[i]);
    return ok;
}

static bool raise_peak(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    float *peak = context, own = bm_peak(views[0].data, views[0].rows * views[0].cols);
    *peak = own > *peak ? own : *peak;
    return true;
}

bool bm_tape_peak(const bm_tape *tape, float *peak, bm_error *err) {
    return bm_sweep_run(&(bm_sweep){.tapes = {tape}}, raise_peak, peak, err);
}

static bool add_squares(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    for (int64_t row = 0; row < views[0].rows; row++)
        bm_accumulate_squares(context, bm_view_at(views[0], row, 0), views[0].cols);
    return true;
}

bool bm_tape_add_squares(const bm_tape *tape, float *squares, bm_error *err) {
    return bm_sweep_run(&(bm_sweep){.tapes = {tape}}, add_squares, squares, err);
}

/* ---- Copies ---- */

typedef struct {
    const bm_tape *from;
    const int32_t *rows; /* NULL for its last ones */
    int64_t count;
    int64_t first;
    bm_view to;
} gathering;

static bool gather_some(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const gathering *work = context;
    for (int64_t r = index * GATHER_ROWS; r < bm_min(work->to.rows, (index + 1) * GATHER_ROWS); r++)
        if (!bm_tape_read(work->from, work->rows[work->first + r], 1, bm_view_at(work->to, r, 0), err))
            return false;
    return true;
}

static bool gather_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    gathering *work = context;
    if (!work->rows)
        return bm_tape_read(work->from, work->from->rows - work->count + first, views[0].rows, views[0].data, err);
    work->first = first;
    work->to = views[0];
    return bm_pool_run(work->from->space->machine->pool, bm_ceil_div(work->to.rows, GATHER_ROWS), gather_some, work,
                       err);
}

bool bm_tape_gather(bm_tape *picked, const bm_tape *tape, const int32_t *rows, int64_t count, bm_error *err) {
    return bm_tape_open(picked, tape->space, count, tape->width, err) &&
           bm_sweep_run(&(bm_sweep){{picked}, .writes = 1}, gather_stretch,
                        &(gathering){.from = tape, .rows = rows, .count = count}, err);
}

bool bm_tape_tail(bm_tape *tail, const bm_tape *tape, int64_t count, bm_error *err) {
    return bm_tape_gather(tail, tape, NULL, count, err);
}

bool bm_tape_copy(bm_tape *copy, const bm_tape *tape, bm_error *err) {
    return bm_tape_gather(copy, tape, NULL, tape->rows, err);
}
