#include "tune/student.h"

#include "base/sizes.h"
#include "engine/ops/ops.h"
#include "tune/scaling.h"
#include "tune/untuned.h"

#include <stdlib.h>

enum { BAND = 128, BATCH = 1024 }; /* rows of a matrix in a task, and tokens in a product */

typedef enum role { AS_IN_SOURCE, UNTUNED_MATRIX, TUNED_MATRIX, TRAINED_NORM } role;

typedef struct place {
    const bm_operand *operand;
    role role;
    int64_t first, count; /* of its parameters */
    float offset;         /* a norm's gain is its weight plus this */
} place;

/* What a thread holds of its band. */
typedef struct {
    bm_buffer packed, tile, row;
} buffers;

struct bm_student {
    const bm_tuning_job *job;
    place *places; /* by operand */
    struct {
        int64_t parameters, bytes;
    } * before;      /* [stages + 1] */
    float norm_pace; /* the mean of the matrices' */
    buffers *threads;

    const bm_file *file;
    bm_loader *source, *loader;
    bm_learning *learn;
    void *context;
};

static int64_t bytes_of(int64_t floats) {
    return floats * (int64_t)sizeof(float);
}

/* ---- The layout ---- */

typedef struct {
    bm_student *student;
    int32_t *uses; /* by weight: how many steps have it as a constant */
    int64_t parameters, bytes;
    double paces, weights;
} laying_out;

static size_t index_of(const bm_student *student, const bm_operand *operand) {
    return (size_t)(operand->weight - student->job->network->source->weights.items);
}

static void place_matrix(laying_out *l, const bm_operand *matrix, bool trained) {
    const bm_tuning_job *job = l->student->job;
    const bm_grid *grid = bm_tuning_grid(job, matrix);
    const bm_scheme scheme = bm_plan_choice(bm_tuned_tiles_plan(job->tuned_tiles), matrix->weight)->scheme;
    const int64_t count = grid && trained ? matrix->rows * bm_scaling_floats(grid, matrix->cols) : 0;
    l->student->places[matrix->id] =
        (place){matrix, grid ? TUNED_MATRIX : UNTUNED_MATRIX, l->parameters, .count = count};
    l->parameters += count;
    if (!trained)
        return;
    l->bytes += (int64_t)((double)bm_operand_floats(matrix) * bm_scheme_width(scheme) / 8);
    l->paces += grid ? (double)bm_operand_floats(matrix) * bm_scaling_pace(grid->scheme) : 0;
    l->weights += (double)bm_operand_floats(matrix);
}

static void place_norm(laying_out *l, const bm_step *step) {
    const bm_operand *weight = step->op == &BM_OP_NORM ? step->constants[0] : NULL;
    if (!weight || l->uses[index_of(l->student, weight)] != 1 ||
        !bm_tuned_tiles_has_vector(l->student->job->tuned_tiles, weight->weight, bm_operand_floats(weight)))
        return;
    const bm_norm *norm = step->settings;
    l->student->places[weight->id] =
        (place){weight, TRAINED_NORM, l->parameters, bm_operand_floats(weight), norm->from_one ? 1 : 0};
    l->parameters += bm_operand_floats(weight);
}

static void lay_out(laying_out *l) {
    const bm_network *network = l->student->job->network;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            for (int i = 0; i < BM_STEP_CONSTANTS; i++)
                if (step->constants[i])
                    l->uses[index_of(l->student, step->constants[i])]++;
    for (int32_t s = 0; s < network->stage_count; s++) {
        const bm_stage *stage = &network->stages[s];
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++) {
            place_norm(l, step);
            for (int64_t i = 0; i < bm_step_projections(step) * bm_max(step->experts, 1); i++)
                place_matrix(l, step->linears[i].matrix, true);
        }
        l->student->before[s + 1].parameters = l->parameters;
        l->student->before[s + 1].bytes = l->bytes;
    }
    place_matrix(l, network->embedding, false);
    for (int64_t i = 0; i < network->head_slices; i++)
        place_matrix(l, network->head[i], false);
    l->student->norm_pace = (float)(l->paces / (l->weights + 1));
}

bm_student *bm_student_new(const bm_tuning_job *job, bm_error *err) {
    const bm_network *network = job->network;
    laying_out l = {.student = bm_allocate_zeroed(1, sizeof(bm_student), err)};
    bm_student *student = l.student;
    if (!student)
        return NULL;
    student->job = job;
    bool ok = (student->places = bm_allocate_zeroed(network->operand_count, sizeof(place), err)) &&
              (student->before = bm_allocate_zeroed(network->stage_count + 1, sizeof *student->before, err)) &&
              (student->threads = bm_allocate_zeroed(bm_pool_size(job->machine->pool), sizeof(buffers), err)) &&
              (l.uses = bm_allocate_zeroed((int64_t)network->source->weights.count, sizeof *l.uses, err));
    if (ok)
        lay_out(&l);
    else
        bm_student_free(student);
    free(l.uses);
    return ok ? student : NULL;
}

void bm_student_free(bm_student *student) {
    if (!student)
        return;
    for (int i = 0; student->threads && i < bm_pool_size(student->job->machine->pool); i++) {
        free(student->threads[i].packed.data);
        free(student->threads[i].tile.data);
        free(student->threads[i].row.data);
    }
    free(student->threads);
    free(student->before);
    free(student->places);
    free(student);
}

int64_t bm_student_first_parameter(const bm_student *student, int32_t stage) {
    return student->before[stage].parameters;
}

int64_t bm_student_bytes_before(const bm_student *student, int32_t stage) {
    return student->before[stage].bytes;
}

int64_t bm_student_bytes(const bm_student *student, int64_t tokens, int64_t *outside) {
    const bm_tuning_job *job = student->job;
    int64_t band = 0, most = 0;
    for (const place *at = student->places; at < student->places + job->network->operand_count; at++) {
        const bm_operand *m = at->operand;
        if (!m)
            continue;
        const bm_grid *grid =
            at->role != TRAINED_NORM ? bm_tuned_tiles_grid(job->tuned_tiles, m->weight, m->expert) : NULL;
        const int64_t rows = m == job->network->embedding ? job->network->head[0]->rows : m->rows;
        int64_t bytes = grid ? bm_tile_bytes(grid, rows, m->cols) : 0;
        if (at->role == TUNED_MATRIX)
            band = bm_max(band, 2 * bm_tile_bytes(grid, BAND, m->cols) + bytes_of((2 * BAND + 1) * m->cols));
        if (at->count) /* its gradient, and the parameters with theirs and the optimiser's */
            bytes += bytes_of(bm_operand_floats(m) + 4 * at->count + bm_min(BATCH, tokens) * m->rows +
                              bm_sweep_floats(tokens, m->rows + 2 * m->cols, 0));
        most = bm_max(most, bytes);
    }
    *outside = (bm_pool_size(job->machine->pool) + 1) * band + job->network->operand_count * (int64_t)sizeof(place);
    return most + *outside;
}

/* ---- A tuned matrix, a band to a thread ---- */

typedef struct {
    bm_student *student;
    const bm_operand *matrix;
    const bm_grid *grid;
    int64_t stride;    /* a row's parameters */
    float *parameters; /* which are settled as they are used */

    /* Each may be NULL. */
    float *values;
    const float *of_values;
    float *of_parameters;
} banding;

static bool get_band(const banding *b, int64_t index, buffers *own, bm_tile *tile, bm_error *err) {
    const bm_operand *matrix = b->matrix;
    if (!bm_buffer_reserve(&own->tile, bm_tile_bytes(b->grid, BAND, matrix->cols), err))
        return false;
    *tile = bm_tile_at(own->tile.data, b->grid, bm_min(BAND, matrix->rows - index * BAND), matrix->cols);
    return bm_tuned_tiles_get(b->student->job->tuned_tiles, matrix->weight, matrix->expert,
                              matrix->first_row + index * BAND, tile, &own->packed, err);
}

static bool run_band(void *context, int64_t index, int worker, bm_error *err) {
    const banding *b = context;
    const bm_kernels *kernels = b->student->job->machine->kernels;
    const bm_operand *matrix = b->matrix;
    buffers *own = &b->student->threads[worker];
    if (b->grid->scheme.decoded)
        return bm_tuned_tiles_get_decoded(b->student->job->tuned_tiles, matrix->weight, matrix->expert,
                                          matrix->first_row + index * BAND, bm_min(BAND, matrix->rows - index * BAND),
                                          b->values + index * BAND * matrix->cols, &own->packed, err);
    bm_tile tile;
    if (!get_band(b, index, own, &tile, err) || !bm_buffer_reserve(&own->row, bytes_of(tile.cols), err))
        return false;
    for (int64_t r = 0, at = index * BAND; b->stride && r < tile.rows; r++, at++) {
        const bm_tile row = bm_tile_rows(&tile, r, 1);
        bm_scaling_settle(&row, b->parameters + at * b->stride);
        bm_scaling_set(&row, b->parameters + at * b->stride);
        if (!b->of_values)
            continue;
        bm_tile_decode(kernels, &row, own->row.data);
        bm_scaling_backward(kernels, &row, own->row.data, b->of_values + at * row.cols,
                            b->of_parameters + at * b->stride);
    }
    if (b->values)
        bm_tile_decode(kernels, &tile, b->values + index * BAND * tile.cols);
    return true;
}

/* Gives the numbers of a place from the area that starts at `area`, in a buffer of the workspace's. */
static float *read_area(const bm_student *student, const place *at, int64_t area, bm_error *err) {
    float *numbers = bm_take(student->loader->space, at->count, err);
    if (numbers && bm_file_read(student->file, bytes_of(area + at->first), numbers, bytes_of(at->count), err))
        return numbers;
    bm_give(student->loader->space, numbers);
    return NULL;
}

static banding banding_of(bm_student *student, const bm_operand *matrix) {
    return (banding){student, matrix, bm_tuning_grid(student->job, matrix),
                     .stride = student->places[matrix->id].count / matrix->rows};
}

/* The caller gives `parameters` back. */
static bool run_bands(banding *b, bm_error *err) {
    return (b->parameters = read_area(b->student, &b->student->places[b->matrix->id], 0, err)) &&
           bm_pool_run(b->student->job->machine->pool, bm_ceil_div(b->matrix->rows, BAND), run_band, b, err);
}

/* ---- Values ---- */

/* Smoothing may have changed it already. */
static bool load_norm(const bm_student *student, const place *at, float *values, bm_error *err) {
    float *parameters = read_area(student, at, 0, err);
    bool ok = parameters && bm_load_into(student->source, at->operand, values, err) &&
              bm_tuned_tiles_recall_vector(student->job->tuned_tiles, at->operand->weight, values, at->count, err);
    for (int64_t i = 0; ok && i < at->count; i++)
        values[i] += (values[i] + at->offset) * (bm_scaling_factor(student->norm_pace, parameters[i]) - 1);
    if (ok)
        bm_tuned_tiles_round_vector(student->job->tuned_tiles, at->operand->weight, values, at->count);
    bm_give(student->loader->space, parameters);
    return ok;
}

static bool substitute(void *context, const bm_operand *operand, float *values, bool *given, bm_error *err) {
    bm_student *student = context;
    const place *at = &student->places[operand->id];
    *given = at->role != AS_IN_SOURCE;
    if (at->role == TRAINED_NORM)
        return load_norm(student, at, values, err);
    if (at->role != TUNED_MATRIX)
        return !*given ||
               (bm_load_into(student->source, operand, values, err) &&
                bm_foresee_rounding(student->job->tuned_tiles, student->loader->space, operand, values, err));
    banding b = banding_of(student, operand);
    b.values = values;
    bool ok = run_bands(&b, err);
    bm_give(student->loader->space, b.parameters);
    return ok;
}

void bm_student_open(bm_student *student, const bm_file *file, bm_loader *source, bm_loader *loader) {
    student->file = file;
    student->source = source;
    student->loader = loader;
    loader->substitute = substitute;
    loader->context = student;
}

static bool load_slice(void *loader, const bm_operand *slice, float *values, bm_error *err) {
    return bm_load_into(loader, slice, values, err);
}

bool bm_student_embed(bm_student *student, bm_pass *pass, bm_error *err) {
    return !bm_tuned_tiles_grid(student->job->tuned_tiles, student->job->network->embedding->weight, -1) ||
           bm_embed_anew(pass, 0, load_slice, student->loader, err);
}

/* ---- Gradients ---- */

/* Views are the device's. */
typedef struct {
    const bm_gradient *gradient;
    bm_upload shares;
    bm_view of_values, scaled;
} multiplying;

static bool add_products(void *context, int64_t first, const bm_view *views, bm_error *err) {
    multiplying *m = context;
    const bm_workspace *space = m->gradient->rows->space;
    bool ok = true;
    for (int64_t row = 0; ok && row < views[0].rows; row += BATCH) {
        const int64_t count = m->scaled.rows = bm_min(BATCH, views[0].rows - row);
        const bm_view rows = bm_view_rows(views[0], row, count);
        const float *shares = m->shares.address;
        ok = (!shares ||
              bm_device_apply(
                  &space->device,
                  (bm_row_op){BM_ROWS_COMBINE, m->scaled, rows, .alpha = 1, .factors = shares + first + row}, err)) &&
             bm_device_multiply(&space->device, space->products, m->gradient->step->gain,
                                bm_view_transpose(shares ? m->scaled : rows), bm_view_rows(views[1], row, count),
                                first + row ? 1 : 0, m->of_values, err);
    }
    return ok;
}

static bool learn_from(bm_student *student, const bm_operand *matrix, const float *of_values, bm_error *err) {
    const place *at = &student->places[matrix->id];
    banding b = banding_of(student, matrix);
    b.of_values = of_values;
    bool ok = (b.of_parameters = bm_take(student->loader->space, at->count, err)) && run_bands(&b, err);
    bm_give(student->loader->space, b.parameters);
    ok = ok && student->learn(student->context, at->first, at->count, b.of_parameters, err);
    bm_give(student->loader->space, b.of_parameters);
    return ok;
}

static bool at_matrix(void *context, const bm_gradient *gradient, bm_error *err) {
    bm_student *student = context;
    const bm_operand *matrix = gradient->matrix;
    if (!matrix || !student->places[matrix->id].count)
        return true;
    bm_workspace *space = student->loader->space;
    const int64_t floats = bm_operand_floats(matrix), batch = bm_min(BATCH, gradient->rows->rows);
    const bool apart = !bm_device_is_cpu(&space->device);
    float *memory = bm_take_on_device(space, floats + (gradient->shares ? batch * matrix->rows : 0), err);
    float *host = memory && apart ? bm_take(space, floats, err) : memory;
    multiplying m = {gradient, .of_values = bm_view_of(memory, matrix->rows, matrix->cols),
                     .scaled = bm_view_of(host ? memory + floats : NULL, batch, matrix->rows)};
    bool ok = host &&
              bm_upload_open(&m.shares, &space->device, gradient->shares, gradient->rows->rows, sizeof(float), err) &&
              bm_sweep_run(&(bm_sweep){{gradient->rows, gradient->in}, .on_device = true}, add_products, &m, err) &&
              bm_device_download(&space->device, host, memory, bytes_of(floats), err) &&
              learn_from(student, matrix, host, err);
    bm_upload_close(&m.shares, &space->device);
    bm_give(space, apart ? host : NULL);
    bm_give_on_device(space, memory);
    return ok;
}

typedef struct {
    int64_t count;
    float pace;
    float *bias, *of_parameters;
} norming;

/* A channel's output, less its bias, is in proportion to its gain. */
static bool add_channels(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    const norming *n = context;
    for (int64_t at = 0; at < views[0].rows * views[0].cols; at += n->count)
        for (int64_t i = 0; i < n->count; i++)
            n->of_parameters[i] +=
                n->pace * views[1].data[at + i] * (views[0].data[at + i] - (n->bias ? n->bias[i] : 0));
    return true;
}

static bool at_operation(void *context, const bm_step *step, const bm_tape *out, const bm_tape *of_out, bm_error *err) {
    bm_student *student = context;
    const place *at = step->constants[0] ? &student->places[step->constants[0]->id] : NULL;
    if (!at || at->role != TRAINED_NORM)
        return true;
    norming n = {at->count, student->norm_pace, .of_parameters = bm_take(out->space, at->count, err)};
    bool ok = n.of_parameters && memset(n.of_parameters, 0, (size_t)bytes_of(at->count)) &&
              bm_load(student->loader, step->constants[1], &n.bias, err) &&
              bm_sweep_run(&(bm_sweep){.tapes = {out, of_out}}, add_channels, &n, err) &&
              student->learn(student->context, at->first, at->count, n.of_parameters, err);
    bm_unload(student->loader, step->constants[1], n.bias);
    bm_give(out->space, n.of_parameters);
    return ok;
}

static bool after_step(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    (void)layer;
    const bm_student *student = context;
    return !step->table || bm_foresee_look_up(student->job->tuned_tiles, step, out, err);
}

bm_hook bm_student_hook(bm_student *student, bm_learning *learn, void *context) {
    student->learn = learn;
    student->context = context;
    return (bm_hook){student, .output = after_step, .gradient = at_matrix, .operation_gradient = at_operation};
}

/* ---- Into the output ---- */

static bool settle_place(bm_student *student, const place *at, int64_t to, bm_error *err) {
    banding b = at->role == TRAINED_NORM ? (banding){.parameters = bm_take(student->loader->space, at->count, err)}
                                         : banding_of(student, at->operand);
    bool ok =
        (at->role == TRAINED_NORM ? b.parameters && load_norm(student, at, b.parameters, err) : run_bands(&b, err)) &&
        bm_file_write(student->file, bytes_of(to + at->first), b.parameters, bytes_of(at->count), err);
    bm_give(student->loader->space, b.parameters);
    return ok;
}

static bool write_matrix(bm_student *student, const bm_operand *matrix, const float *settled, bm_error *err) {
    const banding b = banding_of(student, matrix);
    for (int64_t index = 0; index * BAND < matrix->rows; index++) {
        bm_tile tile;
        if (!get_band(&b, index, student->threads, &tile, err))
            return false;
        for (int64_t r = 0; r < tile.rows; r++) {
            const bm_tile row = bm_tile_rows(&tile, r, 1);
            bm_scaling_set(&row, settled + (index * BAND + r) * b.stride);
        }
        if (!bm_tuned_tiles_put(student->job->tuned_tiles, matrix->weight, matrix->expert,
                                matrix->first_row + index * BAND, &tile, err))
            return false;
    }
    return true;
}

static bool write_place(bm_student *student, const place *at, int64_t from, bm_error *err) {
    float *settled = read_area(student, at, from, err);
    bool ok = settled &&
              (at->role == TRAINED_NORM
                   ? bm_tuned_tiles_put_vector(student->job->tuned_tiles, at->operand->weight, settled, at->count, err)
                   : write_matrix(student, at->operand, settled, err));
    bm_give(student->loader->space, settled);
    return ok;
}

static bool each_place(bm_student *student,
                       bool (*visit)(bm_student *student, const place *at, int64_t area, bm_error *err), int64_t area,
                       bm_error *err) {
    for (const place *at = student->places; at < student->places + student->job->network->operand_count; at++)
        if (at->count &&
            !(visit(student, at, area, err) && bm_progress_add(student->job->machine->observer, at->count, err)))
            return false;
    return true;
}

bool bm_student_settle(bm_student *student, int64_t to, bm_error *err) {
    return each_place(student, settle_place, to, err);
}

bool bm_student_write(bm_student *student, int64_t from, bm_error *err) {
    return each_place(student, write_place, from, err);
}

void bm_student_claim_norms(const bm_student *student) {
    for (const place *at = student->places; at < student->places + student->job->network->operand_count; at++)
        if (at->role == TRAINED_NORM)
            bm_tuned_tiles_claim_vector(student->job->tuned_tiles, at->operand->weight);
}
