#include "engine/packed.h"

#include "base/sizes.h"
#include "matrix/int8.h"

typedef struct {
    int64_t tokens;
    int64_t most;  /* floats beside one matrix */
    int64_t saved; /* floats, by packing all */
} survey;

static void add_matrix(survey *s, const bm_operand *matrix) {
    const int64_t packed = bm_int8_matrix_floats(matrix->rows, matrix->cols);
    s->most = bm_max(s->most, packed + bm_int8_scratch_floats(s->tokens, matrix->cols));
    s->saved += bm_operand_floats(matrix) - packed;
}

static survey survey_of(const bm_network *network, int64_t tokens) {
    survey s = {.tokens = tokens};
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            for (int64_t i = 0; i < bm_step_projections(step) * bm_max(step->experts, 1); i++)
                add_matrix(&s, step->linears[i].matrix);
    for (int64_t i = 0; i < network->head_slices; i++)
        add_matrix(&s, network->head[i]);
    return s;
}

int64_t bm_packing_bytes(const bm_network *network, int64_t tokens) {
    return survey_of(network, tokens).most * (int64_t)sizeof(float);
}

int64_t bm_packed_network_bytes(const bm_network *network) {
    return (network->floats - survey_of(network, 0).saved) * (int64_t)sizeof(float);
}

bool bm_load_factor(bm_loader *loader, const bm_operand *matrix, float **values, bm_error *err) {
    bm_workspace *space = loader->space;
    if (space->products != BM_I8 || (loader->kept && loader->kept[matrix->id]))
        return bm_load(loader, matrix, values, err);
    const int64_t floats = bm_int8_matrix_floats(matrix->rows, matrix->cols);
    float *exact = NULL;
    bool ok = (*values = bm_take(space, floats, err)) && (exact = bm_take(space, bm_operand_floats(matrix), err)) &&
              bm_load_into(loader, matrix, exact, err);
    if (ok) {
        bm_int8_pack(space->machine->pool, bm_view_of(exact, matrix->rows, matrix->cols), *values);
        bm_loader_keep(loader, matrix, *values, floats);
    }
    bm_give(space, exact);
    return ok;
}

static bool preload(bm_loader *loader, const bm_operand *matrix, bm_error *err) {
    float *values = NULL;
    bool ok = bm_load_factor(loader, matrix, &values, err) && bm_progress_add(loader->space->machine->observer, 0, err);
    bm_unload(loader, matrix, values);
    return ok;
}

bool bm_preload_factors(bm_loader *loader, bm_error *err) {
    const bm_network *network = loader->network;
    bool ok = true;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            for (int64_t i = 0; ok && i < bm_step_projections(step) * bm_max(step->experts, 1); i++)
                ok = preload(loader, step->linears[i].matrix, err);
    for (int64_t i = 0; ok && i < network->head_slices; i++)
        ok = preload(loader, network->head[i], err);
    loader->preloaded = ok;
    return ok;
}

bool bm_multiply_factor(bm_workspace *space, float gain, bm_view x, bm_view factor, bool adding, bm_view out,
                        bm_error *err) {
    if (space->products != BM_I8)
        return bm_device_multiply(&space->device, space->products, gain, x, factor, adding ? 1 : 0, out, err);
    float *scratch = bm_take(space, bm_int8_scratch_floats(x.rows, x.cols), err);
    if (scratch)
        bm_int8_multiply(bm_int8_best(), space->machine->pool, gain, x, factor.data, adding, out, scratch);
    bm_give(space, scratch);
    return scratch != NULL;
}
