/* Cuts a tile into bands of rows, and takes each through the method: products on the device, with band steps between.
 * The CPU gives each thread a band that fits its cache. An accelerator takes thousands of rows at once. */
#include "rounding/hessian.h"

#include "base/sizes.h"
#include "rounding/band_cpu.h"
#include "rounding/candidates.h"

enum { ACCELERATOR_ROWS = 4096, RESTRAINED_ROWS = 1024 };

#define MOST_SHIFT 2.0 /* of a row by its correction, in lengths of the row */

bm_tuning bm_tuning_for(bm_scheme scheme, bool closes_block) {
    const bool coarse = scheme.bits < 4;
    return (bm_tuning){.damping = 0.5f,
                       .cancelling = 0.5f,
                       .cancel_damping = 1.5f,
                       .descents = coarse ? 3 : 2,
                       .restores = coarse && !closes_block};
}

/* ---- Memory ---- */

static int64_t band_rows(const bm_device *device) {
    return bm_device_is_cpu(device) ? BM_TUNER_ROWS : ACCELERATOR_ROWS;
}

/* Points the arrays of a band, whose sizes are set, into `memory` unless that is NULL. Gives the floats they take. */
static int64_t lay_out(bm_band *band, float *memory) {
    const int64_t whole = band->rows * band->cols, block = band->rows * BM_SWEEP_COLUMNS;
    float *codes = NULL;
    const struct {
        float **array;
        int64_t floats;
    } parts[] = {{&band->targets, whole},
                 {&band->levels, whole},
                 {&band->errors, whole},
                 {&band->scales, band->rows * band->groups},
                 {&band->offsets, band->rows * band->groups},
                 {&band->super_scales, band->rows * band->supers},
                 {&band->super_offsets, band->rows * band->supers},
                 {&codes, bm_ceil_div(whole, sizeof(float))},
                 {&band->aims, block},
                 {&band->level_pushes, block},
                 {&band->scratch, bm_sweep_scratch_floats(band->cols)}};
    int64_t used = 0;
    for (size_t i = 0; i < BM_COUNT(parts); used += bm_round_up(parts[i++].floats, 16))
        *parts[i].array = memory ? memory + used : NULL;
    band->codes = (uint8_t *)codes;
    band->pulls = band->aims; /* no step reads both */
    return used;
}

int64_t bm_tuner_bytes(const bm_device *device, bm_scheme scheme, bool narrow, int64_t rows, int64_t cols,
                       int threads) {
    enum { PER_COLUMN = 128, STACK = 128 << 10 }; /* the order, the blocks and sorting; candidates and a sweep */
    bm_band band = {.rows = bm_min(rows, band_rows(device)),
                    .cols = cols,
                    .groups = bm_scheme_groups(scheme, cols),
                    .supers = bm_scheme_supers(scheme, cols)};
    const int64_t bands = bm_device_is_cpu(device) ? threads : 1;
    /* The Hessian, the feedback and the canceller; an accelerator factorises a copy. */
    const int64_t squares = bm_device_is_cpu(device) ? 3 : 4;
    const int64_t copies = bm_tuner_narrows(device, narrow, cols, scheme.group)
                               ? bm_int16_square_bytes(cols, false) + bm_int16_square_bytes(cols, true)
                               : 0;
    return copies + (squares * cols * cols + bands * lay_out(&band, NULL)) * (int64_t)sizeof(float) +
           cols * PER_COLUMN + bands * STACK;
}

/* ---- One band ---- */

typedef struct {
    const bm_device *device;
    const bm_tuner *tuner;
    bm_band band;
} rounding;

static bm_view whole_rows(const bm_band *band, const float *array) {
    return bm_view_of(array, band->rows, band->cols);
}

static bm_view block_rows(const bm_band *band, const float *array) {
    return bm_view_of(array, band->rows, band->block.size);
}

static bool run_step(const rounding *r, bm_band_step step, bm_error *err) {
    if (!bm_device_is_cpu(r->device))
        return r->device->driver->round(r->device->session, (int)step, &r->band, err);
    bm_band_run_on_cpu(step, &r->band);
    return true;
}

static bool multiply(const rounding *r, bm_view a, bm_view b, bm_view out, bm_error *err) {
    return bm_device_multiply(r->device, BM_F32, 1, a, b, 0, out, err);
}

/* out = a times the Hessian's columns from `first`. */
static bool multiply_hessian(const rounding *r, bm_view a, int64_t first, bm_view out, bm_error *err) {
    const bm_view lines = bm_view_rows(bm_tuner_view(r->tuner, r->band.factors.hessian), first, out.cols);
    return r->tuner->narrow_hessian ? bm_int16_multiply_square(a, r->tuner->narrow_hessian, 0, first, out, err)
                                    : multiply(r, a, bm_view_transpose(lines), out, err);
}

static bool put_in_order(const rounding *r, const float *from, float *to, bm_error *err) {
    const bm_row_op gather = {BM_ROWS_GATHER, whole_rows(&r->band, to), whole_rows(&r->band, from),
                              .columns = r->band.factors.order};
    return bm_device_apply(r->device, gather, err);
}

bool bm_tuner_divide(const bm_tuner *tuner, const bm_device *device, bm_view drift, bm_error *err) {
    const bm_view factor = bm_tuner_view(tuner, tuner->canceller);
    return bm_device_solve(device, factor, bm_view_transpose(drift), err) &&
           bm_device_solve(device, bm_view_transpose(factor), bm_view_transpose(drift), err);
}

/* `squares` is the device's, and has room for two numbers a row. */
static bool restrain_rows(const bm_tuner *tuner, const bm_device *device, bm_view corrections, bm_view values,
                          float *squares, bm_error *err) {
    const int64_t rows = values.rows;
    const bm_row_op of_corrections = {BM_ROWS_DOT, bm_view_of(squares, rows, 1), corrections, .b = corrections},
                    of_values = {BM_ROWS_DOT, bm_view_of(squares + rows, rows, 1), values, .b = values},
                    shrink = {BM_ROWS_COMBINE, corrections, corrections, .alpha = 1, .factors = squares};
    float found[2 * RESTRAINED_ROWS];
    if (!bm_device_fill(device, bm_view_of(squares, 2, rows), 0, err) ||
        !bm_device_apply(device, of_corrections, err) || !bm_device_apply(device, of_values, err) ||
        !bm_device_download(device, found, squares, 2 * rows * (int64_t)sizeof(float), err))
        return false;
    const double reach = MOST_SHIFT / tuner->tuning.cancelling;
    for (int64_t i = 0; i < rows; i++) {
        const double most = reach * reach * found[rows + i];
        found[i] = found[i] > most ? (float)(most / found[i]) : 1;
    }
    return bm_device_upload(device, squares, found, rows * (int64_t)sizeof(float), err) &&
           bm_device_apply(device, shrink, err);
}

bool bm_tuner_restrain(const bm_tuner *tuner, const bm_device *device, bm_view corrections, bm_view values,
                       bm_error *err) {
    float *squares = bm_device_allocate(device, 2 * bm_min(values.rows, RESTRAINED_ROWS), sizeof(float), err);
    bool ok = squares != NULL;
    for (int64_t first = 0; ok && first < values.rows; first += RESTRAINED_ROWS) {
        const int64_t rows = bm_min(RESTRAINED_ROWS, values.rows - first);
        ok = restrain_rows(tuner, device, bm_view_rows(corrections, first, rows), bm_view_rows(values, first, rows),
                           squares, err);
    }
    bm_device_release(device, squares);
    return ok;
}

/* targets += cancelling * drift / Hessian */
static bool cancel_drift(const rounding *r, const float *drift, bm_error *err) {
    const bm_view correction = whole_rows(&r->band, r->band.errors), targets = whole_rows(&r->band, r->band.targets);
    return put_in_order(r, drift, correction.data, err) && bm_tuner_divide(r->tuner, r->device, correction, err) &&
           bm_tuner_restrain(r->tuner, r->device, correction, targets, err) &&
           bm_device_add(r->device, targets, r->tuner->tuning.cancelling, correction, err);
}

/* GPTQ: the block aims at its targets, plus what makes up for the errors of the blocks that are rounded already. */
static bool find_aims(const rounding *r, bm_error *err) {
    const bm_band *band = &r->band;
    const bm_column_block *block = &band->block;
    const int64_t end = block->first + block->size, done = band->cols - end;
    const bm_view aims = block_rows(band, band->aims), feedback = bm_tuner_view(r->tuner, band->factors.feedback);
    const bm_view targets = bm_view_cols(whole_rows(band, band->targets), block->first, block->size);
    if (!done)
        return bm_device_assign(r->device, aims, targets, err);
    const bm_view errors = bm_view_cols(whole_rows(band, band->errors), end, done);
    return (r->tuner->narrow_feedback
                ? bm_int16_multiply_square(errors, r->tuner->narrow_feedback, end, block->first, aims, err)
                : multiply(r, errors, bm_view_part(feedback, end, done, block->first, block->size), aims, err)) &&
           bm_device_solve(r->device, bm_view_transpose(bm_tuner_corner(r->tuner, feedback.data, block)),
                           bm_view_transpose(aims), err) &&
           bm_device_add(r->device, aims, 1, targets, err);
}

static bool sweep_block(const rounding *r, bm_error *err) {
    const bm_column_block *block = &r->band.block;
    const bool opens_large_group =
        block->size < block->group_size && block->first + block->size == block->group_first + block->group_size;
    return (!opens_large_group || run_step(r, BM_BAND_CHOOSE, err)) && find_aims(r, err) &&
           run_step(r, BM_BAND_SWEEP, err);
}

static bool descend_block(const rounding *r, bm_error *err) {
    const bm_band *band = &r->band;
    const bm_column_block *block = &band->block;
    return multiply_hessian(r, whole_rows(band, band->errors), block->first, block_rows(band, band->pulls), err) &&
           multiply(r, bm_view_cols(whole_rows(band, band->levels), block->first, block->size),
                    bm_tuner_corner(r->tuner, band->factors.hessian, block), block_rows(band, band->level_pushes),
                    err) &&
           run_step(r, BM_BAND_DESCEND, err);
}

static bool each_block(rounding *r, bool (*work)(const rounding *r, bm_error *err), bm_error *err) {
    bool ok = true;
    for (int64_t b = r->tuner->block_count - 1; ok && b >= 0; b--) {
        r->band.block = r->tuner->blocks[b];
        ok = work(r, err);
    }
    return ok;
}

/* After the sweep. The two flags lie where the aims did, and each is seen as a column with stride 0. */
static bool check_finite(const rounding *r, bm_error *err) {
    const bm_band *band = &r->band;
    const float *arrays[] = {band->targets, band->errors};
    float flags[BM_COUNT(arrays)];
    bool ok = bm_device_fill(r->device, bm_view_of(band->aims, 1, BM_COUNT(flags)), 0, err);
    for (size_t i = 0; ok && i < BM_COUNT(arrays); i++) {
        const bm_row_op flag = {BM_ROWS_FLAG, bm_view_repeat(band->aims + i, band->rows, 1),
                                .a = whole_rows(band, arrays[i])};
        ok = bm_device_apply(r->device, flag, err);
    }
    if (!ok || !bm_device_download(r->device, flags, band->aims, sizeof flags, err))
        return false;
    if (isnan(flags[0]))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "its outputs on the calibration text are not finite; see whether the source model runs, with "
                       "`bitmill eval`");
    return !isnan(flags[1]) ||
           bm_fail(err, BITMILL_ERROR_INPUT, "its weights are too large for %s scales; keep it as it is, with --set",
                   bm_dtype_name(band->grid.scale_type));
}

static bool restore_gains(const rounding *r, bm_error *err) {
    const bm_band *band = &r->band;
    return multiply_hessian(r, whole_rows(band, band->targets), 0, whole_rows(band, band->levels), err) &&
           run_step(r, BM_BAND_RESTORE, err);
}

static bool fetch_tile(const rounding *r, const bm_tile *tile, bm_error *err) {
    const int64_t scale_bytes = tile->rows * tile->groups * (int64_t)sizeof(float);
    const int64_t super_bytes = tile->rows * tile->supers * (int64_t)sizeof(float);
    if (super_bytes && (!bm_device_download(r->device, tile->super_scales, r->band.super_scales, super_bytes, err) ||
                        !bm_device_download(r->device, tile->super_offsets, r->band.super_offsets, super_bytes, err)))
        return false;
    return bm_device_download(r->device, tile->codes, r->band.codes, tile->rows * tile->cols, err) &&
           bm_device_download(r->device, tile->scales, r->band.scales, scale_bytes, err) &&
           bm_device_download(r->device, tile->offsets, r->band.offsets, scale_bytes, err);
}

/* ---- A tile ---- */

typedef struct {
    const bm_tuner *tuner;
    const float *values, *drift;
    bool ordered; /* the columns of `values` are in the tuner's order already */
    bm_tile *tile;
    bm_device device; /* the tuner's, but on the CPU with no pool, since each band is a task of that */
    bm_band largest;  /* with no arrays */
    int64_t band_floats;
} job;

static bool round_band(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const job *j = context;
    const bm_tuning *tuning = &j->tuner->tuning;
    const int64_t first_row = index * j->largest.rows, skipped = first_row * j->tuner->cols;
    const bm_tile tile = bm_tile_rows(j->tile, first_row, bm_min(j->largest.rows, j->tile->rows - first_row));
    rounding r = {&j->device, j->tuner, j->largest};
    float *memory = bm_device_allocate(r.device, j->band_floats, sizeof(float), err);
    if (!memory)
        return false;
    lay_out(&r.band, memory);
    r.band.rows = tile.rows;
    const bm_view values = whole_rows(&r.band, j->values + skipped);
    bool ok = (j->ordered ? bm_device_assign(r.device, whole_rows(&r.band, r.band.targets), values, err)
                          : put_in_order(&r, values.data, r.band.targets, err)) &&
              (!j->drift || !j->tuner->canceller || cancel_drift(&r, j->drift + skipped, err)) &&
              (!tile.supers || run_step(&r, BM_BAND_CHOOSE_SUPERS, err)) && each_block(&r, sweep_block, err) &&
              check_finite(&r, err);
    for (int pass = 0; ok && pass < tuning->descents; pass++)
        ok = each_block(&r, descend_block, err);
    ok = ok && run_step(&r, BM_BAND_ENCODE, err) && (!tuning->restores || restore_gains(&r, err)) &&
         fetch_tile(&r, &tile, err);
    bm_device_release(r.device, memory);
    return ok;
}

static bool round_tile(const bm_kernels *kernels, job j, int64_t task_rows, float peak, bm_error *err) {
    const bm_tuner *tuner = j.tuner;
    bm_tile *tile = j.tile;
    bm_candidates_prepare_tile(tile, peak);
    j.device = bm_device_is_cpu(&tuner->device) ? bm_cpu_device(NULL, kernels) : tuner->device;
    const int64_t most = bm_device_is_cpu(&j.device) ? task_rows : ACCELERATOR_ROWS;
    j.largest = (bm_band){*tile->grid,    tile->tensor_scale, bm_min(bm_max(tile->rows, 1), most),
                          tile->cols,     tile->groups,       tile->supers,
                          tuner->factors, .kernels = kernels};
    j.band_floats = lay_out(&j.largest, NULL);
    return bm_device_run(&tuner->device, bm_ceil_div(tile->rows, j.largest.rows), round_band, &j, err);
}

bool bm_round_tuned(const bm_kernels *kernels, const bm_tuner *tuner, const float *values, const float *drift,
                    float peak, bm_tile *tile, bm_error *err) {
    return round_tile(kernels, (job){tuner, values, drift, .tile = tile}, BM_TUNER_ROWS, peak, err);
}

bool bm_round_targets(const bm_kernels *kernels, const bm_tuner *tuner, const float *targets, int64_t task_rows,
                      float peak, bm_tile *tile, bm_error *err) {
    return round_tile(kernels, (job){tuner, targets, .ordered = true, .tile = tile}, task_rows, peak, err);
}
