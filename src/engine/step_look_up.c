/* Steps that read a table by token. Only the rows of the tokens at hand are read: a table may be half of the model. */
#include "base/sizes.h"
#include "engine/step.h"

int64_t bm_look_up_floats(const bm_pass *pass, const bm_step *step, int threads) {
    return threads * step->table->cols + bm_sweep_floats(pass->sequences * pass->length, step->out.width, 0);
}

typedef struct {
    const bm_pass *pass;
    const bm_step *step;
    float *rows;        /* one for each thread */
    const int32_t *ids; /* of the current stretch */
    bm_view out;
} search;

static bool look_up_token(void *context, int64_t index, int worker, bm_error *err) {
    const search *work = context;
    const bm_operand *table = work->step->table;
    float *row = work->rows + worker * table->cols;
    int64_t id = work->ids[index] < table->rows ? work->ids[index] : 0;
    if (!bm_read_values(work->pass->loader->readers[worker], &table->matrix, id, 1, row, NULL, err))
        return false;
    memcpy(bm_view_at(work->out, index, 0), row + work->step->first_column, (size_t)work->out.cols * sizeof *row);
    return true;
}

static bool look_up_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    search *work = context;
    work->ids = work->pass->ids + first;
    work->out = views[0];
    return bm_pool_run(work->pass->loader->space->machine->pool, views[0].rows, look_up_token, work, err);
}

bool bm_run_look_up(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err) {
    bm_workspace *space = pass->loader->space;
    search work = {pass, step, .rows = bm_take(space, bm_pool_size(space->machine->pool) * step->table->cols, err)};
    bool ok = work.rows && bm_tape_open(tapes->out, space, pass->sequences * pass->length, step->out.width, err) &&
              bm_sweep_run(&(bm_sweep){{tapes->out}, .writes = 1}, look_up_stretch, &work, err);
    bm_give(space, work.rows);
    for (int s = 1; ok && s < pass->streams; s++)
        ok = bm_tape_copy(&tapes->out[s], tapes->out, err);
    return ok;
}
