#include "engine/loader.h"

#include "base/sizes.h"

#include <stdlib.h>

enum { READ_AHEAD_BYTES = 1 << 20, TASK_FLOATS = 1 << 18 };

int64_t bm_loader_bytes(const bm_network *network, const bm_machine *machine) {
    int64_t most = 0;
    for (size_t i = 0; i < network->source->weights.count; i++) {
        const bm_weight *weight = &network->source->weights.items[i];
        if (weight->module.is_matrix)
            most = bm_max(most, bm_reader_bytes(&weight->matrix, READ_AHEAD_BYTES));
    }
    return most * bm_pool_size(machine->pool) + bm_operand_floats(network->head_bias) * (int64_t)sizeof(float) +
           bm_prefetch_bytes(network);
}

bool bm_loader_open(bm_loader *loader, const bm_network *network, bm_workspace *space, bool keep, bm_error *err) {
    int threads = bm_pool_size(space->machine->pool);
    *loader = (bm_loader){network, space, .readers = bm_allocate_zeroed(threads, sizeof(bm_reader *), err)};
    if (!loader->readers ||
        (keep && !(loader->kept = bm_allocate_zeroed(network->operand_count, sizeof(float *), err))))
        return false;
    for (int i = 0; i < threads; i++)
        if (!(loader->readers[i] =
                  bm_reader_new(network->source->store, space->machine->kernels, READ_AHEAD_BYTES, err)))
            return false;
    if (!keep && !bm_prefetch_start(&loader->prefetch, network, space->machine, err))
        return false;
    space->limit -= bm_loader_bytes(network, space->machine);
    return !network->head_bias || ((loader->head_bias = bm_allocate(network->vocabulary, sizeof(float), err)) &&
                                   bm_load_into(loader, network->head_bias, loader->head_bias, err));
}

void bm_loader_close(bm_loader *loader) {
    if (!loader->space)
        return;
    bm_prefetch_stop(loader->prefetch);
    for (int i = 0; loader->readers && i < bm_pool_size(loader->space->machine->pool); i++)
        bm_reader_free(loader->readers[i]);
    for (int64_t i = 0; loader->kept && i < loader->network->operand_count; i++)
        bm_give(loader->space, loader->kept[i]);
    loader->space->spare += loader->kept_bytes;
    free(loader->readers);
    free(loader->head_bias);
    free(loader->kept);
    *loader = (bm_loader){0};
}

typedef struct {
    const bm_loader *loader;
    const bm_matrix *matrix;
    float *values;
    int64_t band; /* rows in a task */
} loading;

static bool load_band(void *context, int64_t index, int worker, bm_error *err) {
    const loading *work = context;
    int64_t first = index * work->band;
    return bm_read_values(work->loader->readers[worker], work->matrix, first,
                          bm_min(work->band, work->matrix->rows - first), work->values + first * work->matrix->cols,
                          NULL, err);
}

bool bm_load_into(const bm_loader *loader, const bm_operand *operand, float *values, bm_error *err) {
    bool given = false;
    if (loader->substitute && !loader->substitute(loader->context, operand, values, &given, err))
        return false;
    if (given)
        return true;
    if (!loader->substitute)
        bm_prefetch_follow(loader->prefetch, operand, loader->backward);
    const bm_matrix *matrix = &operand->matrix;
    loading work = {loader, matrix, values, bm_round_up(bm_ceil_div(TASK_FLOATS, matrix->cols), 32)};
    if (!bm_pool_run(loader->space->machine->pool, bm_ceil_div(matrix->rows, work.band), load_band, &work, err))
        return false;
    for (int64_t i = 0; operand->bound && i < bm_operand_floats(operand); i++)
        if (!(values[i] >= 0 && values[i] < (float)operand->bound))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s holds %g, where numbers from 0 to %d were expected",
                           loader->network->source->store->path, operand->weight->module.name, values[i],
                           operand->bound - 1);
    return true;
}

void bm_loader_keep(bm_loader *loader, const bm_operand *operand, float *values, int64_t floats) {
    if (!loader->kept)
        return;
    pthread_mutex_lock(&loader->space->lock);
    const bool has_room = loader->space->spare - bm_claim_bytes(floats) >= loader->left_free;
    pthread_mutex_unlock(&loader->space->lock);
    if (has_room && bm_claim(loader->space, floats)) {
        loader->kept[operand->id] = values;
        loader->kept_bytes += bm_claim_bytes(floats);
    }
}

bool bm_load(bm_loader *loader, const bm_operand *operand, float **values, bm_error *err) {
    *values = operand && loader->kept ? loader->kept[operand->id] : NULL;
    if (!operand || *values)
        return true;
    int64_t floats = bm_operand_floats(operand);
    if (!(*values = bm_take(loader->space, floats, err)) || !bm_load_into(loader, operand, *values, err))
        return false;
    bm_loader_keep(loader, operand, *values, floats);
    return true;
}

void bm_unload(bm_loader *loader, const bm_operand *operand, float *values) {
    if (operand && !(loader->kept && loader->kept[operand->id] == values))
        bm_give(loader->space, values);
}
