#include "mill/tuned_tiles.h"

#include "base/sizes.h"
#include "matrix/algebra.h"
#include "mill/piece.h"
#include "rounding/search.h"

#include <float.h>
#include <stdlib.h>

enum { BAND_ROWS = 128, BAND_WEIGHTS = 1024 * 1024, WINDOW_BYTES = 1024 * 1024 };

/* Rows of one matrix that is rounded anew: a slab of an item, or every `turns`th row of one from its row `turn`. */
typedef struct slot {
    const bm_item *item;
    bm_matrix matrix;
    int64_t first, rows; /* all of the matrix's, unless the item is a cut of it */
    int64_t slab, turn, turns, rows_recalled;
    struct slot *next; /* of those over the same stored module */
} slot;

/* What the output has of a weight that is no matrix. */
typedef struct vector {
    const bm_item *item;
    int32_t items;
    bool claimed;
} vector;

struct bm_tuned_tiles {
    const bm_plan *plan;
    const bm_machine *machine;
    bm_output *output;
    slot **by_stored, **by_item; /* the latter gives an array, [slab][turn], or NULL */
    float *peaks;                /* by leader; negative until known */
    pthread_mutex_t lock;        /* guards them */
    vector *vectors;             /* by weight */
    bm_arena arena;
};

static int64_t turns_of(const bm_item *item) {
    return item->interleaved ? 2 : 1;
}

static vector *vector_of(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight) {
    return &tuned_tiles->vectors[weight - tuned_tiles->plan->source->weights.items];
}

static bool index_slabs(bm_tuned_tiles *tuned_tiles, bm_error *err) {
    const bm_plan *plan = tuned_tiles->plan;
    for (size_t i = plan->items.count; i-- > 0;) {
        const bm_item *item = &plan->items.items[i];
        tuned_tiles->peaks[i] = -1;
        if (!item->weight->module.is_matrix)
            *vector_of(tuned_tiles, item->weight) =
                (vector){item, .items = vector_of(tuned_tiles, item->weight)->items + 1};
        if (item->action != BM_ROUND)
            continue;
        int64_t turns = turns_of(item), count = item->slab_count * turns;
        slot *slots = tuned_tiles->by_item[i] =
            bm_arena_allocate(&tuned_tiles->arena, (size_t)count, sizeof *slots, err);
        for (int64_t at = 0; slots && at < count; at++) {
            bm_matrix matrix = bm_matrix_rows(item->slabs[at / turns], at % turns, item->slabs->rows / turns, turns);
            int64_t rows = matrix.rows, start = item->slab_rows ? item->slab_rows[at] : 0;
            matrix = item->slab_rows ? item->weight->matrix : matrix;
            slot **first = &tuned_tiles->by_stored[bm_matrix_origin(&matrix) - plan->source->stored.items];
            slots[at] = (slot){item, matrix, start, rows, at / turns, at % turns, turns, 0, *first};
            *first = &slots[at];
        }
        if (!slots)
            return false;
    }
    return true;
}

bm_tuned_tiles *bm_tuned_tiles_new(const bm_plan *plan, const bm_machine *machine, bm_output *output, bm_error *err) {
    bm_tuned_tiles *tuned_tiles = bm_allocate_zeroed(1, sizeof *tuned_tiles, err);
    if (!tuned_tiles)
        return NULL;
    *tuned_tiles =
        (bm_tuned_tiles){.plan = plan, .machine = machine, .output = output, .lock = PTHREAD_MUTEX_INITIALIZER};
    if ((tuned_tiles->by_stored =
             bm_arena_allocate(&tuned_tiles->arena, plan->source->stored.count, sizeof(slot *), err)) &&
        (tuned_tiles->by_item = bm_arena_allocate(&tuned_tiles->arena, plan->items.count, sizeof(slot *), err)) &&
        (tuned_tiles->peaks = bm_arena_allocate(&tuned_tiles->arena, plan->items.count, sizeof(float), err)) &&
        (tuned_tiles->vectors =
             bm_arena_allocate(&tuned_tiles->arena, plan->source->weights.count, sizeof(vector), err)) &&
        index_slabs(tuned_tiles, err))
        return tuned_tiles;
    bm_tuned_tiles_free(tuned_tiles);
    return NULL;
}

void bm_tuned_tiles_free(bm_tuned_tiles *tuned_tiles) {
    if (tuned_tiles)
        bm_arena_free(&tuned_tiles->arena);
    free(tuned_tiles);
}

/* The first slot that holds the matrix, or with `after` the next. */
static slot *find(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, const slot *after) {
    bm_matrix matrix = bm_weight_matrix(weight, weight->module.stack && expert > 0 ? expert : 0);
    slot *one = after ? after->next
                      : tuned_tiles->by_stored[bm_matrix_origin(&matrix) - tuned_tiles->plan->source->stored.items];
    while (one && !bm_matrix_equal(&one->matrix, &matrix))
        one = one->next;
    return one;
}

const bm_grid *bm_tuned_tiles_grid(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert) {
    const slot *one = find(tuned_tiles, weight, expert, NULL);
    return one ? &one->item->encoding.grid : NULL;
}

static bool measure_group(const bm_tuned_tiles *tuned_tiles, int32_t leader, float *peak, bm_error *err) {
    const bm_plan *plan = tuned_tiles->plan;
    bm_worker worker = {.plan = plan, .kernels = tuned_tiles->machine->kernels};
    bool ok = (worker.reader = bm_reader_new(plan->source->store, worker.kernels, WINDOW_BYTES, err)) != NULL;
    for (const bm_item *item = &plan->items.items[leader]; ok && item < plan->items.items + plan->items.count; item++) {
        for (int64_t slab = 0; ok && item->leader == leader && slab < item->slab_count; slab++) {
            bm_piece piece = {item, bm_cuts_for(plan, item, (bm_allowance){0}), slab, .count = item->slabs->rows};
            double measure = *peak;
            ok = bm_piece_measure(&worker, &piece, &measure, err);
            *peak = (float)measure;
        }
    }
    bm_worker_free(&worker);
    return ok;
}

bool bm_tuned_tiles_peak(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, float *peak,
                         bm_error *err) {
    int32_t leader = find(tuned_tiles, weight, expert, NULL)->item->leader;
    pthread_mutex_lock(&tuned_tiles->lock);
    *peak = tuned_tiles->peaks[leader] < 0 ? 0 : tuned_tiles->peaks[leader];
    bool ok = tuned_tiles->peaks[leader] >= 0 || measure_group(tuned_tiles, leader, peak, err);
    if (ok)
        tuned_tiles->peaks[leader] = *peak;
    pthread_mutex_unlock(&tuned_tiles->lock);
    return ok;
}

static int64_t band_rows(int64_t cols) {
    return bm_round_up(bm_max(1, BAND_WEIGHTS / cols), BAND_ROWS);
}

/* Rows of a slot in their stored form, with those between them, laid out in `buffer`. A ":decoded" item's are BF16
 * values. */
static bool lay_out(const slot *one, int64_t first, int64_t count, bm_buffer *buffer, bm_packed *packed,
                    bm_error *err) {
    const bm_item *item = one->item;
    *packed = (bm_packed){&item->encoding,    bm_item_rows(item),
                          item->slabs->cols,  one->slab * item->slabs->rows + first * one->turns,
                          count * one->turns, {0}};
    bool decoded = item->encoding.grid.scheme.decoded;
    if (!bm_buffer_reserve(buffer,
                           decoded ? count * packed->cols * (int64_t)(sizeof(float) + sizeof(uint16_t))
                                   : bm_packed_bytes(packed),
                           err))
        return false;
    if (decoded)
        packed->data[0] = (uint8_t *)buffer->data + count * packed->cols * (int64_t)sizeof(float);
    else
        bm_packed_place(packed, buffer->data);
    return true;
}

/* How many of the tile's rows lie together in the slot. */
static int64_t run_rows(const slot *one, const bm_tile *tile) {
    return one->turns > 1 ? 1 : tile->rows;
}

/* These go with a stack's first matrix, but any other may be read back before that one is put. */
static bool put_whole_parts(const bm_tuned_tiles *tuned_tiles, const bm_item *item, const bm_packed *packed,
                            bm_error *err) {
    bool ok = true;
    for (int i = 0; ok && i < item->encoding.part_count; i++)
        if (item->encoding.parts[i].arrangement == BM_WHOLE && !item->encoding.parts[i].matrix_rows)
            ok = bm_output_write(tuned_tiles->output, item->tensors[i], 0, packed->data[i],
                                 bm_packed_region(packed, i).run_bytes, err);
    return ok;
}

static void pack_band(const bm_kernels *kernels, const slot *one, bm_tile *band, bm_packed *packed) {
    band->input_scale = 1; /* the mill writes the real one, once the whole pass has been seen */
    for (int64_t row = 0; row < band->rows; row += run_rows(one, band)) {
        bm_tile run = bm_tile_rows(band, row, run_rows(one, band));
        bm_pack(kernels, &run, packed->first_row + row * one->turns + one->turn, packed);
    }
}

static bool put_band(const bm_tuned_tiles *tuned_tiles, const slot *one, int64_t first, bm_tile *band,
                     bm_buffer *buffer, bm_error *err) {
    const bm_kernels *kernels = tuned_tiles->machine->kernels;
    bm_packed packed;
    if (!lay_out(one, first, band->rows, buffer, &packed, err))
        return false;
    if (!one->item->encoding.grid.scheme.decoded) {
        if (one->turns > 1 && !bm_output_read_packed(tuned_tiles->output, one->item, &packed, err))
            return false;
        pack_band(kernels, one, band, &packed);
        return bm_output_write_packed(tuned_tiles->output, one->item, &packed, err) &&
               (first || !one->slab || put_whole_parts(tuned_tiles, one->item, &packed, err));
    }
    bm_tile_decode(kernels, band, buffer->data);
    kernels->narrow[BM_BF16](buffer->data, packed.data[0], (size_t)(band->rows * band->cols));
    return bm_output_write(tuned_tiles->output, one->item->tensors[0], packed.first_row * band->cols * 2,
                           packed.data[0], band->rows * band->cols * 2, err);
}

bool bm_tuned_tiles_put(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                        const bm_tile *tile, bm_error *err) {
    bm_buffer buffer = {0};
    bool ok = true;
    for (slot *one = NULL; ok && (one = find(tuned_tiles, weight, expert, one));) {
        int64_t end = bm_min(first + tile->rows, one->first + one->rows);
        for (int64_t row = bm_max(first, one->first); ok && row < end; row += band_rows(tile->cols)) {
            bm_tile band = bm_tile_rows(tile, row - first, bm_min(band_rows(tile->cols), end - row));
            ok = put_band(tuned_tiles, one, row - one->first, &band, &buffer, err);
        }
    }
    free(buffer.data);
    return ok;
}

/* The first slot that holds the row, as any other is a copy; and how many rows before `end` it has from there. */
static const slot *holder_of(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t row,
                             int64_t end, int64_t *count) {
    const slot *one = find(tuned_tiles, weight, expert, NULL);
    while (row < one->first || row >= one->first + one->rows)
        one = find(tuned_tiles, weight, expert, one);
    *count = bm_min(end, one->first + one->rows) - row;
    return one;
}

bool bm_tuned_tiles_get_decoded(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert,
                                int64_t first, int64_t count, float *values, bm_buffer *buffer, bm_error *err) {
    for (int64_t row = first, rows = 0; row < first + count; row += rows) {
        const slot *one = holder_of(tuned_tiles, weight, expert, row, first + count, &rows);
        bm_packed packed;
        if (!lay_out(one, row - one->first, rows, buffer, &packed, err) ||
            !bm_output_read(tuned_tiles->output, one->item->tensors[0], packed.first_row * packed.cols * 2,
                            packed.data[0], rows * packed.cols * 2, err))
            return false;
        tuned_tiles->machine->kernels->widen[BM_BF16](packed.data[0], values + (row - first) * packed.cols,
                                                      (size_t)(rows * packed.cols));
    }
    return true;
}

static bool unpack_band(const bm_kernels *kernels, const slot *one, const bm_packed *packed, bm_tile *band,
                        bm_error *err) {
    for (int64_t row = 0; row < band->rows; row += run_rows(one, band)) {
        bm_tile run = bm_tile_rows(band, row, run_rows(one, band));
        if (!bm_unpack(kernels, packed, packed->first_row + row * one->turns + one->turn, &run))
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s was damaged in the unfinished output; remove the folder and start again",
                           one->item->name);
        band->tensor_scale = run.tensor_scale;
    }
    return true;
}

static bool get_band(const bm_tuned_tiles *tuned_tiles, const slot *one, int64_t first, bm_tile *band,
                     bm_buffer *buffer, bm_error *err) {
    bm_packed packed;
    return lay_out(one, first, band->rows, buffer, &packed, err) &&
           bm_output_read_packed(tuned_tiles->output, one->item, &packed, err) &&
           unpack_band(tuned_tiles->machine->kernels, one, &packed, band, err);
}

bool bm_tuned_tiles_get(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                        bm_tile *tile, bm_buffer *buffer, bm_error *err) {
    for (int64_t row = first, rows = 0; row < first + tile->rows; row += rows) {
        const slot *one = holder_of(tuned_tiles, weight, expert, row, first + tile->rows, &rows);
        bm_tile band = bm_tile_rows(tile, row - first, rows);
        if (!get_band(tuned_tiles, one, row - one->first, &band, buffer, err))
            return false;
        tile->tensor_scale = band.tensor_scale;
    }
    return true;
}

static bool recall_band(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                        int64_t count, bm_buffer buffers[2], float *values, bm_error *err) {
    const bm_grid *grid = bm_tuned_tiles_grid(tuned_tiles, weight, expert);
    if (grid->scheme.decoded)
        return bm_tuned_tiles_get_decoded(tuned_tiles, weight, expert, first, count, values, &buffers[0], err);
    if (!bm_buffer_reserve(&buffers[1], bm_tile_bytes(grid, count, weight->module.cols), err))
        return false;
    bm_tile tile = bm_tile_at(buffers[1].data, grid, count, weight->module.cols);
    bool ok = bm_tuned_tiles_get(tuned_tiles, weight, expert, first, &tile, &buffers[0], err);
    if (ok)
        bm_tile_decode(tuned_tiles->machine->kernels, &tile, values);
    return ok;
}

bool bm_tuned_tiles_recall(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                           int64_t count, float *values, bm_error *err) {
    int64_t cols = weight->module.cols;
    bm_buffer buffers[2] = {{0}};
    bool ok = true;
    for (int64_t row = 0; ok && row < count; row += band_rows(cols))
        ok = recall_band(tuned_tiles, weight, expert, first + row, bm_min(band_rows(cols), count - row), buffers,
                         values + row * cols, err);
    bm_tuned_tiles_count_rows(tuned_tiles, weight, expert, first, count);
    free(buffers[0].data);
    free(buffers[1].data);
    return ok;
}

void bm_tuned_tiles_count_rows(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                               int64_t count) {
    for (slot *one = NULL; (one = find(tuned_tiles, weight, expert, one));)
        one->rows_recalled += bm_max(bm_min(first + count, one->first + one->rows) - bm_max(first, one->first), 0);
}

/* A format may store a scale in another form, so the tile goes through its bytes. */
static bool foresee_band(const bm_kernels *kernels, const slot *one, int64_t first, bm_tile *band, float *values,
                         bm_buffer *buffer, bm_error *err) {
    bm_packed packed;
    if (band->grid->scheme.decoded) {
        bm_tile_decode(kernels, band, values);
        kernels->round_to[BM_BF16](values, (size_t)(band->rows * band->cols));
        return true;
    }
    if (!lay_out(one, first, band->rows, buffer, &packed, err))
        return false;
    pack_band(kernels, one, band, &packed);
    if (!unpack_band(kernels, one, &packed, band, err))
        return false;
    bm_tile_decode(kernels, band, values);
    return true;
}

bool bm_tuned_tiles_foresee(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                            const bm_tile *tile, float *values, bm_error *err) {
    bm_buffer buffer = {0};
    bool ok = true;
    for (int64_t row = 0, rows = 0; ok && row < tile->rows; row += rows) {
        const int64_t end = first + bm_min(row + band_rows(tile->cols), tile->rows);
        const slot *one = holder_of(tuned_tiles, weight, expert, first + row, end, &rows);
        bm_tile band = bm_tile_rows(tile, row, rows);
        ok = foresee_band(tuned_tiles->machine->kernels, one, first + row - one->first, &band,
                          values + row * tile->cols, &buffer, err);
    }
    free(buffer.data);
    return ok;
}

/* ---- Vectors. A naming may store one with a number added to each value. ---- */

bool bm_tuned_tiles_has_vector(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int64_t count) {
    const vector *one = vector_of(tuned_tiles, weight);
    if (one->items != 1 || one->item->slab_count != 1 || (one->item->action != BM_COPY && one->item->action != BM_CAST))
        return false;
    const bm_dtype dtype = one->item->encoding.grid.scheme.dtype;
    bm_matrix slab = *one->item->slabs;
    slab.addend = weight->matrix.addend;
    return (dtype == BM_F32 || dtype == BM_F16 || dtype == BM_BF16) && slab.rows * slab.cols == count &&
           bm_matrix_equal(&slab, &weight->matrix);
}

static void shift_vector(const bm_item *item, float sign, float *values, int64_t count) {
    const float addend = sign * (item->slabs->addend - item->weight->matrix.addend);
    for (int64_t i = 0; addend != 0 && i < count; i++)
        values[i] += addend;
}

void bm_tuned_tiles_round_vector(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, float *values,
                                 int64_t count) {
    const bm_item *item = vector_of(tuned_tiles, weight)->item;
    shift_vector(item, 1, values, count);
    tuned_tiles->machine->kernels->round_to[item->encoding.grid.scheme.dtype](values, (size_t)count);
    shift_vector(item, -1, values, count);
}

bool bm_tuned_tiles_put_vector(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, const float *values, int64_t count,
                               bm_error *err) {
    const bm_item *item = vector_of(tuned_tiles, weight)->item;
    const bm_dtype dtype = item->encoding.grid.scheme.dtype;
    if (!bm_all_within(-FLT_MAX, FLT_MAX, values, (size_t)count))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s is too large for %s; give a wider --dtype", item->name,
                       bm_dtype_name(dtype));
    float *stored = bm_allocate(2 * count, sizeof *stored, err);
    if (!stored)
        return false;
    shift_vector(item, 1, memcpy(stored, values, (size_t)count * sizeof *stored), count);
    tuned_tiles->machine->kernels->narrow[dtype](stored, stored + count, (size_t)count);
    bool ok = bm_output_write(tuned_tiles->output, item->tensors[0], 0, stored + count,
                              tuned_tiles->plan->tensors.items[item->tensors[0]].bytes, err);
    free(stored);
    return ok;
}

bool bm_tuned_tiles_recall_vector(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, float *values,
                                  int64_t count, bm_error *err) {
    const bm_item *item = vector_of(tuned_tiles, weight)->item;
    if (!vector_of(tuned_tiles, weight)->claimed)
        return true;
    float *stored = bm_allocate(count, sizeof *stored, err);
    bool ok = stored && bm_output_read(tuned_tiles->output, item->tensors[0], 0, stored,
                                       tuned_tiles->plan->tensors.items[item->tensors[0]].bytes, err);
    if (ok) {
        tuned_tiles->machine->kernels->widen[item->encoding.grid.scheme.dtype](stored, values, (size_t)count);
        shift_vector(item, -1, values, count);
    }
    free(stored);
    return ok;
}

void bm_tuned_tiles_claim_vector(bm_tuned_tiles *tuned_tiles, const bm_weight *weight) {
    vector_of(tuned_tiles, weight)->claimed = true;
}

/* ---- A weight that is held as several matrices ---- */

/* `part` is dense, [rows][cols] as the slot has them. It is filled from its place in `whole`, or put back there. */
static void exchange(const slot *one, bm_view whole, float *part, bool back) {
    const bm_matrix *m = &one->matrix;
    for (int64_t r = 0; r < m->rows; r++)
        for (int64_t c = 0; c < m->cols; c++) {
            float *place = m->transposed
                               ? bm_view_at(whole, m->first_row + c * m->row_step, m->first_col + r * m->col_step)
                               : bm_view_at(whole, m->first_row + r * m->row_step, c);
            if (back)
                *place = part[r * m->cols + c];
            else
                part[r * m->cols + c] = *place;
        }
}

static bool round_part(const bm_kernels *kernels, const slot *one, bm_view whole, bm_buffer buffers[2], bm_error *err) {
    const bm_grid *grid = &one->item->encoding.grid;
    const int64_t rows = one->matrix.rows, cols = one->matrix.cols;
    if (!bm_buffer_reserve(&buffers[0], rows * cols * (int64_t)sizeof(float), err) ||
        !bm_buffer_reserve(&buffers[1], bm_tile_bytes(grid, rows, cols), err))
        return false;
    float *part = buffers[0].data;
    bm_tile tile = bm_tile_at(buffers[1].data, grid, rows, cols);
    exchange(one, whole, part, false);
    if (bm_round_search(kernels, part, BM_F32, 0, NULL, &tile)) { /* if not, the mill will say why */
        bm_tile_decode(kernels, &tile, part);
        exchange(one, whole, part, true);
    }
    return true;
}

bool bm_tuned_tiles_foresee_split(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, float *values,
                                  bm_error *err) {
    const bm_matrix *whole = &weight->matrix;
    if (!bm_matrix_is_direct(whole) || whole->first_row || whole->row_step != 1)
        return true;
    bm_buffer buffers[2] = {{0}};
    bool ok = true;
    for (const slot *one = tuned_tiles->by_stored[whole->stored - tuned_tiles->plan->source->stored.items]; ok && one;
         one = one->next)
        if (one->item->weight == weight && bm_item_has_other_inputs(one->item))
            ok = round_part(tuned_tiles->machine->kernels, one, bm_view_of(values, whole->rows, whole->cols), buffers,
                            err);
    free(buffers[0].data);
    free(buffers[1].data);
    return ok;
}

static int64_t copy_mark(char *marks, int64_t at, void *mark, size_t bytes, bool restores) {
    if (marks)
        memcpy(restores ? mark : marks + at, restores ? marks + at : mark, bytes);
    return at + (int64_t)bytes;
}

int64_t bm_tuned_tiles_marks(bm_tuned_tiles *tuned_tiles, char *marks, bool restores) {
    const bm_plan *plan = tuned_tiles->plan;
    int64_t at = 0;
    for (size_t i = 0; i < plan->items.count; i++) {
        const bm_item *item = &plan->items.items[i];
        for (int64_t s = 0; tuned_tiles->by_item[i] && s < item->slab_count * turns_of(item); s++)
            at = copy_mark(marks, at, &tuned_tiles->by_item[i][s].rows_recalled, sizeof(int64_t), restores);
    }
    for (size_t i = 0; i < plan->source->weights.count; i++)
        at = copy_mark(marks, at, &tuned_tiles->vectors[i].claimed, sizeof(bool), restores);
    return at;
}

const bm_plan *bm_tuned_tiles_plan(const bm_tuned_tiles *tuned_tiles) {
    return tuned_tiles->plan;
}

bool bm_tuned_tiles_has(const bm_tuned_tiles *tuned_tiles, const bm_item *item, int64_t slab) {
    const slot *slots = tuned_tiles->by_item[item - tuned_tiles->plan->items.items];
    for (int64_t at = slab * turns_of(item); slots && at < (slab + 1) * turns_of(item); at++)
        if (slots[at].rows_recalled < slots[at].rows)
            return false;
    return slots || vector_of(tuned_tiles, item->weight)->claimed;
}
