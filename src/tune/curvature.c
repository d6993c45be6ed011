#include "tune/curvature.h"

#include "base/sizes.h"

#include "tune/covariance.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    BATCH = 1024,        /* tokens in one product */
    BLOCK_MULTIPLE = 64, /* so that blocks seldom cut a head in two */
};

#define FISHER_DAMPING 0.25F /* in medians of its diagonal */

static int64_t bytes_of(int64_t floats) {
    return floats * (int64_t)sizeof(float);
}

static int64_t triangle(int64_t side) {
    return side * (side + 1) / 2;
}

/* ---- The layout ---- */

bool bm_curvature_is_shared(const bm_step *step, const bm_operand *matrix) {
    return matrix->expert >= 0 && bm_expert_down(step, matrix->expert)->matrix == matrix;
}

static int64_t even_block(int64_t rows, int64_t most) {
    return bm_min(bm_round_up(bm_ceil_div(rows, bm_ceil_div(rows, most)), BLOCK_MULTIPLE), rows);
}

bm_row_cuts bm_curvature_cuts(const bm_effort *effort, const bm_step *step, const bm_operand *matrix) {
    bm_row_cuts cuts = matrix->expert < 0 || bm_curvature_is_shared(step, matrix) ? effort->dense : effort->expert;
    cuts.block = even_block(matrix->rows, cuts.block);
    cuts.turns = matrix->expert < 0 ? cuts.turns : effort->expert.turns;
    return cuts;
}

static int64_t linear_count(const bm_step *step) {
    return bm_step_projections(step) * bm_max(step->experts, 1);
}

static int64_t set_aside(bm_curvature *c, int64_t floats) {
    return (c->floats += floats) - floats;
}

static int64_t block_floats(int64_t rows, int64_t block) {
    return rows / block * triangle(block) + triangle(rows % block);
}

static int64_t place_blocks(bm_curvature *c, int64_t rows, int64_t block) {
    c->adding_floats =
        bm_max(c->adding_floats, c->tokens + 2 * BATCH + (bm_round_up(rows, block) + block) * block +
                                     bm_min(BATCH, c->tokens) * rows + bm_sweep_floats(c->tokens, rows, 0));
    return set_aside(c, block_floats(rows, block));
}

/* The squares of an earlier plain product of the stage with the same input, or 0. */
static int64_t shared_squares(const bm_curvature *c, const bm_stage *stage, const bm_step *step) {
    for (const bm_step *other = stage->steps.items; step->kind == BM_STEP_LINEAR && other < step; other++)
        if (other->kind == BM_STEP_LINEAR && other->in[BM_IN_X].id == step->in[BM_IN_X].id &&
            c->places[other->linears->matrix->id].squares)
            return c->places[other->linears->matrix->id].squares;
    return 0;
}

static void place_step(bm_curvature *c, const bm_stage *stage, const bm_step *step) {
    bm_curvature_place inputs = {.squares = shared_squares(c, stage, step)}, sum = {0};
    if (step->experts)
        c->choices = bm_max(c->choices, c->tokens * step->in[BM_IN_CHOICES].width);
    for (int64_t i = 0; i < linear_count(step); i++) {
        const bm_operand *matrix = step->linears[i].matrix;
        if (!bm_role_is_body(matrix->weight->module.role))
            continue;
        const int64_t block = bm_curvature_cuts(c->effort, step, matrix).block;
        bm_curvature_place *place = bm_curvature_is_shared(step, matrix) ? &sum : &inputs;
        if (!place->squares)
            place->squares = set_aside(c, c->tokens);
        if (!place->blocks || place != &sum)
            place->blocks = place_blocks(c, matrix->rows, block);
        c->places[matrix->id] = *place;
    }
}

bool bm_curvature_lay_out(bm_curvature *curvature, const bm_network *network, const bm_effort *effort, int64_t tokens,
                          bm_error *err) {
    *curvature = (bm_curvature){effort, tokens, .slot_floats = tokens * network->widest_state};
    curvature->floats = 2 * curvature->slot_floats;
    curvature->operands = network->operand_count;
    if (!(curvature->places =
              bm_allocate_zeroed(network->operand_count + network->stage_count, sizeof *curvature->places, err)))
        return false;
    for (int32_t s = 1; s < network->stage_count - 1; s++) {
        const bm_stage *stage = &network->stages[s];
        int64_t width = 0;
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++) {
            place_step(curvature, stage, step);
            width = step->out.width;
        }
        if (width)
            curvature->places[curvature->operands + s].blocks =
                place_blocks(curvature, width, even_block(width, effort->dense.block));
    }
    return true;
}

void bm_curvature_free(bm_curvature *curvature) {
    free(curvature->places);
    free(curvature->chosen_squares);
    *curvature = (bm_curvature){0};
}

/* ---- Adding a matrix's gradients ---- */

bool bm_curvature_clear(const bm_curvature *curvature, const bm_stage *stage, bm_error *err) {
    float *zeros = bm_take(curvature->space, curvature->tokens, err);
    bool ok = zeros && memset(zeros, 0, (size_t)bytes_of(curvature->tokens));
    for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
        for (int64_t i = 0, cleared = 0; ok && i < linear_count(step); i++) {
            const int64_t at = curvature->places[step->linears[i].matrix->id].squares;
            ok = at <= cleared || bm_file_write(curvature->file, bytes_of(at), zeros, bytes_of(curvature->tokens), err);
            cleared = bm_max(cleared, at);
        }
    bm_give(curvature->space, zeros);
    return ok;
}

typedef struct {
    const bm_curvature *curvature;
    const bm_gradient *gradient;
    int64_t block;
    float filler_share; /* the mean share of the expert's own tokens */
    float *squares;     /* [tokens], then [BATCH] factors; the host's. An expert has only the factors */
    float *host_factors;

    /* The device's. */
    float *blocks, *factors; /* [blocks][block · block] and [BATCH] */
    bm_view scaled;          /* a batch of rows, each times its factor */
} summing;

static bm_view block_of(const summing *s, int64_t index) {
    const int64_t size = bm_min(s->block, s->scaled.cols - index * s->block);
    return bm_view_of(s->blocks + index * s->block * s->block, size, size);
}

static bool add_gram(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const summing *s = context;
    const bm_workspace *space = s->curvature->space;
    const bm_view block = block_of(s, index);
    return bm_device_add_gram(&space->device, space->products, bm_view_cols(s->scaled, index * s->block, block.cols),
                              false, block, err);
}

/* Adds a row's squared length to its token's, and gives what the row is to be multiplied by for G. */
static float weigh_row(const summing *s, int64_t row, float square) {
    const bm_gradient *g = s->gradient;
    const bool filler = g->tokens && row >= g->routed;
    const float share = (g->step ? g->step->gain : 1) * (filler ? s->filler_share : g->shares ? g->shares[row] : 1);
    square *= share * share;
    if (!filler)
        *(g->tokens ? &s->curvature->chosen_squares[g->choices[row]] : &s->squares[row]) += square;
    return square >= FLT_MIN ? share * powf(square, -s->curvature->effort->gradient_power / 4) : 0;
}

static bool add_batch(summing *s, int64_t first, bm_view rows, bm_error *err) {
    const bm_device *device = &s->curvature->space->device;
    const bm_view column = bm_view_of(s->factors, rows.rows, 1);
    float *factors = s->host_factors;
    if (!bm_device_fill(device, column, 0, err) ||
        !bm_device_apply(device, (bm_row_op){BM_ROWS_DOT, column, rows, .b = rows}, err) ||
        !bm_device_download(device, factors, s->factors, bytes_of(rows.rows), err))
        return false;
    if (!bm_all_within(0, FLT_MAX, factors, (size_t)rows.rows))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "its gradients on the calibration text are not finite; see whether the source model runs, with "
                       "`bitmill eval`, or pass --effort fast");
    for (int64_t i = 0; i < rows.rows; i++)
        factors[i] = weigh_row(s, first + i, factors[i]);
    s->scaled.rows = rows.rows;
    return bm_device_upload(device, s->factors, factors, bytes_of(rows.rows), err) &&
           bm_device_apply(device, (bm_row_op){BM_ROWS_COMBINE, s->scaled, rows, .alpha = 1, .factors = s->factors},
                           err) &&
           bm_device_run(device, bm_ceil_div(s->scaled.cols, s->block), add_gram, s, err);
}

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    bool ok = true;
    for (int64_t row = 0; ok && row < views[0].rows; row += BATCH)
        ok = add_batch(context, first + row, bm_view_rows(views[0], row, bm_min(BATCH, views[0].rows - row)), err);
    return ok;
}

bool bm_curvature_receive(const bm_curvature *curvature, const bm_letter *letter, const void *data, bm_error *err) {
    return bm_file_write(curvature->file, letter->offset, data, letter->bytes, err);
}

static bool write_blocks(const summing *s, int64_t at, bm_error *err) {
    bm_workspace *space = s->curvature->space;
    bm_team *team = space->machine->team;
    float *square = bm_take(space, s->block * s->block, err);
    bool ok = square != NULL;
    for (int64_t i = 0; ok && i * s->block < s->scaled.cols; i++) {
        const bm_view block = block_of(s, i);
        ok = bm_device_download(&space->device, square, block.data, bytes_of(block.rows * block.cols), err);
        for (int64_t row = 0; ok && row < block.rows; row++)
            memmove(square + triangle(row), square + row * block.cols, (size_t)bytes_of(row + 1));
        const bm_letter letter = {BM_LETTER_CURVATURE, .offset = bytes_of(at + i * triangle(s->block)),
                                  .bytes = bytes_of(triangle(block.rows))};
        ok = ok && (bm_team_follows(team) ? bm_team_post(team, letter, square, err)
                                          : bm_curvature_receive(s->curvature, &letter, square, err));
    }
    bm_give(space, square);
    return ok;
}

/* For the sum of a step's experts, any down projection that has a place. */
static const bm_operand *matrix_of(const bm_curvature *c, const bm_gradient *gradient) {
    const bm_operand *matrix = gradient->matrix;
    for (int32_t e = 0; !gradient->matrix && e < gradient->step->experts && !(matrix && c->places[matrix->id].blocks);
         e++)
        matrix = bm_expert_down(gradient->step, e)->matrix;
    return matrix;
}

static float mean_share(const bm_gradient *gradient) {
    double sum = 0;
    for (int64_t row = 0; row < gradient->routed; row++)
        sum += gradient->shares[row];
    return gradient->routed ? (float)(sum / (double)gradient->routed) : 1;
}

static bool add_rows(const bm_curvature *c, const bm_gradient *gradient, bm_curvature_place place, int64_t block,
                     bm_error *err) {
    summing s = {c, gradient, block, .filler_share = mean_share(gradient)};
    const int64_t rows = gradient->rows->width, batch = bm_min(BATCH, gradient->rows->rows),
                  sides = bm_round_up(rows, s.block);
    const int64_t tokens = gradient->tokens ? 0 : c->tokens, kept = place.squares ? bytes_of(tokens) : 0;
    bool ok = (s.squares = bm_take(c->space, tokens + BATCH, err)) &&
              (s.blocks = bm_take_on_device(c->space, sides * s.block + BATCH + batch * rows, err));
    if (ok) {
        memset(s.squares, 0, (size_t)bytes_of(tokens));
        s.host_factors = s.squares + tokens;
        s.factors = s.blocks + sides * s.block;
        s.scaled = bm_view_of(s.factors + BATCH, batch, rows);
    }
    ok = ok && bm_device_fill(&c->space->device, bm_view_of(s.blocks, sides, s.block), 0, err) &&
         (!kept || bm_file_read(c->file, bytes_of(place.squares), s.squares, kept, err)) &&
         bm_sweep_run(&(bm_sweep){{gradient->rows}, .on_device = true}, add_stretch, &s, err) &&
         (!kept || bm_file_write(c->file, bytes_of(place.squares), s.squares, kept, err)) &&
         write_blocks(&s, place.blocks, err);
    bm_give_on_device(c->space, s.blocks);
    bm_give(c->space, s.squares);
    return ok;
}

static bool begin_experts(bm_curvature *c, const bm_step *step, bm_error *err) {
    c->chosen_squares = bm_allocate_zeroed(c->tokens * step->in[BM_IN_CHOICES].width, sizeof(float), err);
    return c->chosen_squares != NULL;
}

bool bm_curvature_end_experts(bm_curvature *c, const bm_step *step, bm_team *team, bm_error *err) {
    const int64_t chosen = step->in[BM_IN_CHOICES].width;
    if (!bm_team_merge(team, c->chosen_squares, bytes_of(c->tokens * chosen), err))
        return false;
    int64_t at = 0;
    for (int64_t i = 0; !at && i < linear_count(step); i++)
        at = bm_curvature_is_shared(step, step->linears[i].matrix) ? 0 : c->places[step->linears[i].matrix->id].squares;
    for (int64_t token = 0; token < c->tokens; token++) {
        float sum = 0;
        for (int64_t i = 0; i < chosen; i++)
            sum += c->chosen_squares[token * chosen + i];
        c->chosen_squares[token] = sum;
    }
    bool ok = !at || bm_team_follows(team) ||
              bm_file_write(c->file, bytes_of(at), c->chosen_squares, bytes_of(c->tokens), err);
    free(c->chosen_squares);
    c->chosen_squares = NULL;
    return ok;
}

bool bm_curvature_add(bm_curvature *c, const bm_gradient *gradient, bm_error *err) {
    if (!gradient->matrix && !begin_experts(c, gradient->step, err))
        return false;
    const bm_operand *matrix = matrix_of(c, gradient);
    const bm_curvature_place place = c->places[matrix->id];
    if (!place.blocks ||
        (gradient->matrix ? bm_curvature_is_shared(gradient->step, matrix) : bm_team_follows(c->space->machine->team)))
        return true;
    return add_rows(c, gradient, place, bm_curvature_cuts(c->effort, gradient->step, matrix).block, err) ||
           bm_fail_within(err, "%s", matrix->weight->module.name);
}

bool bm_curvature_add_output(const bm_curvature *curvature, int32_t stage, const bm_tape *gradient, bm_error *err) {
    const bm_curvature_place place = curvature->places[curvature->operands + stage];
    return !place.blocks ||
           add_rows(curvature, &(bm_gradient){.rows = gradient}, place,
                    even_block(gradient->width, curvature->effort->dense.block), err) ||
           bm_fail_within(err, "layer %d", stage - 1);
}

/* ---- The gradient between stages ---- */

typedef struct {
    const bm_curvature *curvature;
    int slot;
    bool saving;
} copying;

static bool copy_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const copying *work = context;
    const int64_t offset = bytes_of(work->slot * work->curvature->slot_floats + first * views[0].cols),
                  bytes = bytes_of(views[0].rows * views[0].cols);
    return work->saving ? bm_file_write(work->curvature->file, offset, views[0].data, bytes, err)
                        : bm_file_read(work->curvature->file, offset, views[0].data, bytes, err);
}

bool bm_curvature_save(const bm_curvature *curvature, int slot, const bm_tape *gradient, bm_error *err) {
    return bm_sweep_run(&(bm_sweep){.tapes = {gradient}}, copy_stretch, &(copying){curvature, slot, true}, err);
}

bool bm_curvature_restore(const bm_curvature *curvature, int slot, const bm_tape *gradient, bm_error *err) {
    return bm_sweep_run(&(bm_sweep){{gradient}, .writes = 1}, copy_stretch, &(copying){curvature, slot, false}, err);
}

/* ---- Reading ---- */

/* A step's places lie together, and its first squares before all else. */
bool bm_curvature_share_experts(const bm_curvature *c, const bm_step *step, bm_team *team, bm_error *err) {
    int64_t first = c->floats, end = 0;
    for (int64_t i = 0; c->places && i < linear_count(step); i++) {
        const bm_operand *matrix = step->linears[i].matrix;
        const bm_curvature_place place = c->places[matrix->id];
        if (!place.blocks)
            continue;
        first = bm_min(first, place.squares);
        end = bm_max(end, place.blocks + block_floats(matrix->rows, bm_curvature_cuts(c->effort, step, matrix).block));
    }
    if (!team || !end)
        return true;
    if (bm_team_follows(team) && ftruncate(c->file->descriptor, 0) != 0)
        return bm_fail_system(err, errno, "%s: cannot empty", c->file->path);
    const bm_tape floats = {c->space, end - first, 1, .file = *c->file, .skipped = first};
    return bm_tape_send(&floats, BM_LEADER, BM_ALL_RANKS, err);
}

bool bm_curvature_emphases(const bm_curvature *curvature, const bm_operand *matrix, float *emphases, bm_error *err) {
    const bm_effort *effort = curvature->effort;
    const int64_t tokens = curvature->tokens;
    float *sorted = bm_take(curvature->space, tokens, err);
    bool ok = sorted && bm_file_read(curvature->file, bytes_of(curvature->places[matrix->id].squares), emphases,
                                     bytes_of(tokens), err);
    const float median = ok ? bm_positive_median(memcpy(sorted, emphases, (size_t)bytes_of(tokens)), tokens) : 1;
    for (int64_t t = 0; ok && t < tokens; t++)
        emphases[t] =
            powf(fminf(emphases[t] / median, effort->token_cap) + effort->token_floor, effort->token_power / 2);
    bm_give(curvature->space, sorted);
    return ok;
}

static bool read_block(const bm_curvature *curvature, int64_t at, bm_view square, bm_error *err) {
    if (!bm_file_read(curvature->file, bytes_of(at), square.data, bytes_of(triangle(square.rows)), err))
        return false;
    for (int64_t row = square.rows - 1; row > 0; row--)
        memmove(bm_view_at(square, row, 0), square.data + triangle(row), (size_t)bytes_of(row + 1));
    bm_mirror_lower(curvature->space->machine->pool, square);
    return true;
}

bm_coupling *bm_curvature_coupling(const bm_curvature *curvature, const bm_step *step, const bm_operand *matrix,
                                   int64_t tokens, bm_error *err) {
    bm_workspace *space = curvature->space;
    const bm_row_cuts cuts = bm_curvature_cuts(curvature->effort, step, matrix);
    const float damping = curvature->effort->row_damping * bm_doubt(cuts.block, tokens);
    float *square = bm_take(space, cuts.block * cuts.block, err);
    bm_coupling *coupling =
        square ? bm_coupling_new(&space->device, matrix->rows, cuts.block, cuts.turns, matrix->expert < 0, err) : NULL;
    bool ok = coupling != NULL;
    for (int64_t i = 0; ok && i * cuts.block < matrix->rows; i++) {
        const int64_t size = bm_min(cuts.block, matrix->rows - i * cuts.block);
        bm_upload copy = {0};
        ok = read_block(curvature, curvature->places[matrix->id].blocks + i * triangle(cuts.block),
                        bm_view_of(square, size, size), err) &&
             bm_upload_open(&copy, &space->device, square, size * size, sizeof *square, err) &&
             bm_coupling_add_block(coupling, copy.address, damping, err);
        bm_upload_close(&copy, &space->device);
    }
    bm_give(space, square);
    if (ok)
        return coupling;
    bm_coupling_free(coupling);
    return NULL;
}

/* ---- A layer's output ---- */

int64_t bm_fisher_floats(const bm_effort *effort, int64_t width) {
    return width * (bm_min(width, effort->dense.block) + 1);
}

static bm_view fisher_block(const bm_fisher *fisher, int64_t first) {
    const int64_t size = bm_min(fisher->block, fisher->width - first);
    return bm_view_of(fisher->blocks + first * fisher->block, size, size);
}

/* What no gradient reaches, such as a choice that is carried on, stays out of the loss. */
bool bm_fisher_read(bm_fisher *fisher, const bm_curvature *curvature, int32_t stage, int64_t width, bm_error *err) {
    const int64_t at = curvature->places[curvature->operands + stage].blocks,
                  block = even_block(width, curvature->effort->dense.block);
    *fisher = (bm_fisher){width, block, bm_take(curvature->space, bm_fisher_floats(curvature->effort, width), err)};
    for (int64_t first = 0; fisher->blocks && first < width; first += block) {
        const bm_view square = fisher_block(fisher, first);
        float *diagonal = fisher->blocks + width * block;
        if (!read_block(curvature, at + first / block * triangle(block), square, err))
            return false;
        for (int64_t i = 0; i < square.rows; i++)
            diagonal[i] = *bm_view_at(square, i, i);
        const float damping =
            FISHER_DAMPING * bm_doubt(block, curvature->tokens) * bm_positive_median(diagonal, square.rows);
        for (int64_t i = 0; i < square.rows; i++)
            *bm_view_at(square, i, i) += *bm_view_at(square, i, i) > 0 ? damping : 0;
    }
    return fisher->blocks != NULL;
}

void bm_fisher_free(bm_fisher *fisher, bm_workspace *space) {
    bm_give(space, fisher->blocks);
    *fisher = (bm_fisher){0};
}

void bm_fisher_multiply(const bm_fisher *fisher, bm_pool *pool, bm_view errors, bm_view out) {
    for (int64_t first = 0; first < fisher->width; first += fisher->block) {
        const bm_view square = fisher_block(fisher, first);
        bm_multiply(pool, 1, bm_view_cols(errors, first, square.rows), square, 0,
                    bm_view_cols(out, first, square.rows));
    }
}
