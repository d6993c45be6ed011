#include "engine/tape.h"

#include "base/sizes.h"
#include "kernels/kernels.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { STRETCH_BYTES = 32 << 20, MESSAGE_FLOATS = 1 << 21 };

static int64_t bytes_of(const bm_tape *tape, int64_t rows) {
    return rows * tape->width * (int64_t)sizeof(float);
}

const char *bm_temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    if (folder && *folder)
        return folder;
    return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

bool bm_open_scratch_file(bm_file *file, const char *what, bm_error *err) {
    const char *folder = bm_temporary_folder();
    char path[4096];
    snprintf(path, sizeof path, "%s/bitmill-XXXXXX", folder);
    int descriptor = mkstemp(path);
    if (descriptor < 0)
        return bm_fail_system(err, errno, "cannot keep activations in %s (set TMPDIR, or raise --memory)", folder);
    unlink(path);
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    *file = (bm_file){.path = what, .descriptor = descriptor};
    return true;
}

static bool open_file(bm_tape *tape, bm_error *err) {
    if (!bm_open_scratch_file(&tape->file, "the activations on disk (set TMPDIR to move them, or raise --memory)", err))
        return false;
    tape->file.size = bytes_of(tape, tape->rows);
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

bool bm_tape_open_on_disk(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err) {
    *tape = (bm_tape){.space = space, .rows = rows, .width = width};
    return open_file(tape, err);
}

static bool clear_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)context, (void)first, (void)err;
    memset(views[0].data, 0, (size_t)(views[0].rows * views[0].cols) * sizeof(float));
    return true;
}

bool bm_tape_open_zeroed(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err) {
    return bm_tape_open(tape, space, rows, width, err) &&
           bm_sweep_run(&(bm_sweep){{tape}, .writes = 1, .at_once = true}, clear_stretch, NULL, err);
}

/* Its room is claimed already. */
static bool open_on_accelerator(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err) {
    *tape = (bm_tape){space, rows, width, bm_take_on_device(space, rows * width, err), .on_accelerator = true};
    return tape->data != NULL;
}

bool bm_tape_open_on_device(bm_tape *tape, bm_workspace *space, int64_t rows, int64_t width, bm_error *err) {
    if (bm_claim_on_accelerator(space, rows * width))
        return open_on_accelerator(tape, space, rows, width, err);
    return bm_tape_open(tape, space, rows, width, err);
}

void bm_tape_close(bm_tape *tape) {
    if (tape->on_accelerator) {
        bm_give_on_device(tape->space, tape->data);
        bm_release_on_accelerator(tape->space, tape->rows * tape->width);
    } else if (tape->data) {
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

bm_tape bm_tape_part(const bm_tape *tape, int64_t first, int64_t count) {
    bm_tape part = *tape;
    part.rows = count;
    part.skipped += first;
    part.data = tape->data ? tape->data + first * tape->width : NULL;
    return part;
}

bool bm_tape_read(const bm_tape *tape, int64_t first, int64_t count, float *values, bm_error *err) {
    if (!tape->data)
        return bm_file_read(&tape->file, bytes_of(tape, tape->skipped + first), values, bytes_of(tape, count), err);
    if (tape->on_accelerator)
        return bm_device_download(&tape->space->device, values, tape->data + first * tape->width, bytes_of(tape, count),
                                  err);
    memcpy(values, tape->data + first * tape->width, (size_t)bytes_of(tape, count));
    return true;
}

bool bm_tape_write(const bm_tape *tape, int64_t first, int64_t count, const float *values, bm_error *err) {
    if (!tape->data)
        return bm_file_write(&tape->file, bytes_of(tape, tape->skipped + first), values, bytes_of(tape, count), err);
    if (tape->on_accelerator)
        return bm_device_upload(&tape->space->device, tape->data + first * tape->width, values, bytes_of(tape, count),
                                err);
    memcpy(tape->data + first * tape->width, values, (size_t)bytes_of(tape, count));
    return true;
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

/* The buffers through which one tape's stretch travels. A tape that lies where the sweep works needs neither. */
typedef struct {
    float *host, *device;
} staging;

static bool take_staging(const bm_sweep *sweep, const bm_tape *tape, int64_t rows, staging *via, bm_error *err) {
    if (!tape || !tape->space)
        return true;
    bool to_host = !tape->data || (tape->on_accelerator && !sweep->on_device);
    bool to_device = sweep->on_device && !tape->on_accelerator && !bm_device_is_cpu(&tape->space->device);
    return (!to_host || (via->host = bm_take(tape->space, rows * tape->width, err))) &&
           (!to_device || (via->device = bm_take_on_device(tape->space, rows * tape->width, err)));
}

static float *near_end(const bm_tape *tape, staging via, int64_t first) {
    return via.host ? via.host : tape->data + first * tape->width;
}

static bool stage_in(const bm_tape *tape, staging via, int64_t first, int64_t count, bm_error *err) {
    return (!via.host || bm_tape_read(tape, first, count, via.host, err)) &&
           (!via.device ||
            bm_device_upload(&tape->space->device, via.device, near_end(tape, via, first), bytes_of(tape, count), err));
}

static bool stage_out(const bm_tape *tape, staging via, int64_t first, int64_t count, bm_error *err) {
    return (!via.device || bm_device_download(&tape->space->device, near_end(tape, via, first), via.device,
                                              bytes_of(tape, count), err)) &&
           (!via.host || bm_tape_write(tape, first, count, via.host, err));
}

typedef struct {
    const bm_sweep *sweep;
    bm_visit *visit;
    void *context;
    int64_t stretch;
    staging via[BM_SWEEP_TAPES];
} sweeping;

static bool visit_stretch(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const sweeping *s = context;
    const bm_sweep *sweep = s->sweep;
    const staging *via = s->via;
    const int64_t first = index * s->stretch, count = bm_min(s->stretch, sweep->tapes[0]->rows - first);
    bm_view views[BM_SWEEP_TAPES] = {0};
    if (!bm_progress_add(sweep->tapes[0]->space->machine->observer, 0, err))
        return false;
    for (unsigned i = 0; i < BM_SWEEP_TAPES; i++) {
        const bm_tape *tape = sweep->tapes[i];
        if (!tape || !tape->space)
            continue;
        views[i] = bm_view_of(via[i].device ? via[i].device : near_end(tape, via[i], first), count, tape->width);
        if (!(sweep->writes >> i & 1) && !stage_in(tape, via[i], first, count, err))
            return false;
    }
    if (!s->visit(s->context, first, views, err))
        return false;
    for (unsigned i = 0; i < BM_SWEEP_TAPES; i++)
        if ((sweep->writes | sweep->updates) >> i & 1 && !stage_out(sweep->tapes[i], via[i], first, count, err))
            return false;
    return true;
}

/* There is one set of buffers, and one queue of an accelerator, so with either the stretches take turns. */
bool bm_sweep_run(const bm_sweep *sweep, bm_visit *visit, void *context, bm_error *err) {
    bm_workspace *space = sweep->tapes[0]->space;
    int64_t rows = sweep->tapes[0]->rows, width = 0;
    for (int i = 0; i < BM_SWEEP_TAPES; i++)
        width += sweep->tapes[i] ? sweep->tapes[i]->width : 0;
    sweeping s = {sweep, visit, context, .stretch = bm_sweep_stretch(rows, width, sweep->multiple)};
    const int64_t count = rows ? bm_ceil_div(rows, s.stretch) : 0;
    bool ok = true, at_once = sweep->at_once && bm_device_is_cpu(&space->device);
    for (int i = 0; ok && i < BM_SWEEP_TAPES; i++) {
        ok = take_staging(sweep, sweep->tapes[i], s.stretch, &s.via[i], err);
        at_once &= !s.via[i].host;
    }
    if (at_once)
        ok = ok && bm_pool_run(space->machine->pool, count, visit_stretch, &s, err);
    for (int64_t i = 0; ok && !at_once && i < count; i++)
        ok = visit_stretch(&s, i, 0, err);
    for (int i = 0; i < BM_SWEEP_TAPES; i++) {
        bm_give(space, s.via[i].host);
        bm_give_on_device(space, s.via[i].device);
    }
    return ok;
}

/* What a sweep keeps up: one peak, or a sum for each column. */
typedef struct {
    const bm_kernels *kernels;
    float *figures;
} summary;

static bool raise_peak(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    const summary *work = context;
    float *peak = work->figures, own = work->kernels->peak(views[0].data, views[0].rows * views[0].cols);
    *peak = own > *peak ? own : *peak;
    return true;
}

bool bm_tape_peak(const bm_tape *tape, float *peak, bm_error *err) {
    return bm_sweep_run(&(bm_sweep){.tapes = {tape}}, raise_peak, &(summary){tape->space->machine->kernels, peak}, err);
}

static bool add_squares(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    const summary *work = context;
    for (int64_t row = 0; row < views[0].rows; row++)
        work->kernels->accumulate_squares(work->figures, bm_view_at(views[0], row, 0), views[0].cols);
    return true;
}

bool bm_tape_add_squares(const bm_tape *tape, float *squares, bm_error *err) {
    return bm_sweep_run(&(bm_sweep){.tapes = {tape}}, add_squares, &(summary){tape->space->machine->kernels, squares},
                        err);
}

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    const bm_workspace *space = context;
    const bm_device cpu = bm_cpu_device(space->machine->pool, space->machine->kernels);
    return bm_device_add(&cpu, views[0], 1, views[1], err);
}

bool bm_tape_add(const bm_tape *to, const bm_tape *tape, bm_error *err) {
    return bm_sweep_run(&(bm_sweep){{to, tape}, .updates = 1, .at_once = true}, add_stretch, to->space, err);
}

/* ---- Moving between the host and an accelerator ---- */

static bool read_stretch(void *from, int64_t first, const bm_view *views, bm_error *err) {
    return bm_tape_read(from, first, views[0].rows, views[0].data, err);
}

static bool write_stretch(void *to, int64_t first, const bm_view *views, bm_error *err) {
    return bm_tape_write(to, first, views[0].rows, views[0].data, err);
}

bool bm_tape_assign(const bm_tape *to, const bm_tape *tape, bm_error *err) {
    bm_tape target = *to;
    return bm_sweep_run(&(bm_sweep){{tape}, .at_once = true}, write_stretch, &target, err);
}

bool bm_tape_send_to_device(bm_tape *tape, bm_error *err) {
    if (tape->on_accelerator || !bm_claim_on_accelerator(tape->space, tape->rows * tape->width))
        return true;
    bm_tape old = bm_tape_move(tape);
    bool ok = open_on_accelerator(tape, old.space, old.rows, old.width, err) && bm_tape_assign(tape, &old, err);
    bm_tape_close(&old);
    return ok;
}

bool bm_tape_bring_to_host(bm_tape *tape, bm_error *err) {
    if (!tape->on_accelerator)
        return true;
    bm_tape old = bm_tape_move(tape);
    bool ok = bm_tape_open(tape, old.space, old.rows, old.width, err) &&
              bm_sweep_run(&(bm_sweep){{tape}, .writes = 1}, read_stretch, &old, err);
    bm_tape_close(&old);
    return ok;
}

/* ---- Moving between ranks ---- */

bool bm_tape_send(const bm_tape *tape, int from, int to, bm_error *err) {
    bm_team *team = tape->space->machine->team;
    const bool sends = team->ranks.own == from, receives = !sends && (to == BM_ALL_RANKS || to == team->ranks.own);
    const bool staged = (sends || receives) && (!tape->data || tape->on_accelerator);
    const int64_t stretch = bm_min(tape->rows, bm_ceil_div(MESSAGE_FLOATS, tape->width));
    float *buffer = staged ? bm_take(tape->space, stretch * tape->width, err) : NULL;
    bool ok = !staged || buffer;
    for (int64_t first = 0; ok && first < tape->rows; first += stretch) {
        const int64_t count = bm_min(stretch, tape->rows - first);
        float *rows = staged || !(sends || receives) ? buffer : tape->data + first * tape->width;
        ok = (!(staged && sends) || bm_tape_read(tape, first, count, rows, err)) &&
             bm_team_send(team, from, to, rows, bytes_of(tape, count), err) &&
             (!(staged && receives) || bm_tape_write(tape, first, count, rows, err));
    }
    bm_give(tape->space, buffer);
    return ok;
}
