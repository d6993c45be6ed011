/* Some families publish norms as offsets from 1, and MLX stores them with the 1 added. mlx-lm adds it on loading if a
 * convolution is still [channels, 1, taps], so the two changes must be made together. */
#include "check/steps.h"

#include "source/reader.h"

#include <stdlib.h>

static bool has_offset_norms(const bm_source *model) {
    return model->naming && model->naming->convention->shifts_on_loading &&
           model->naming->sets[BM_NAMING_ADD_ONE].count;
}

static const bm_weight *find_convolution(const bm_source *model, bool converted) {
    for (size_t i = 0; i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        const bm_tensor *tensor = weight->stored->parts[0];
        if (tensor->rank == 3 && (tensor->shape[2] == 1) == converted && !bm_role_is_tower(weight->module.role) &&
            bm_naming_has(model->naming, BM_NAMING_CONV, bm_module_tensor(&weight->module).text))
            return weight;
    }
    return NULL;
}

bool bm_runtime_will_shift(const bm_source *model) {
    return has_offset_norms(model) && find_convolution(model, false);
}

void bm_check_transforms(bm_audit *audit) {
    const bm_source *model = audit->model;
    const bm_weight *converted = has_offset_norms(model) ? find_convolution(model, true) : NULL;
    const bm_weight *published = converted ? find_convolution(model, false) : NULL;
    if (published)
        bm_report(&audit->findings, BM_NORMS_SHIFTED, BM_ERROR, published->stored->parts[0]->name,
                  "it is in PyTorch's layout and %s is in %s's; for this one, %s adds 1 to every norm",
                  converted->stored->name, model->naming->convention->library, model->naming->convention->runtime);
    for (size_t i = 0; converted && i < model->weights.count; i++)
        if (model->weights.items[i].module.role == BM_ROLE_MTP && !bm_is_set_aside(model, &model->weights.items[i]))
            bm_report(&audit->findings, BM_MTP_SHIFTS_NORMS, BM_WARNING, model->weights.items[i].stored->parts[0]->name,
                      "this MTP tensor is among the model's own, whose norms already have the 1 added");
}

static bool add_up(bm_reader *reader, const bm_weight *weight, double *sum, bm_error *err) {
    float *values = bm_allocate(weight->matrix.rows, sizeof *values, err);
    bool ok = values && bm_read_values(reader, &weight->matrix, 0, weight->matrix.rows, values, NULL, err);
    for (int64_t i = 0; ok && i < weight->matrix.rows; i++)
        *sum += values[i];
    free(values);
    return ok;
}

/* Trained offsets lie near 0 on average, so their mean is a hint, and no more. */
bool bm_check_norms(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    if (!has_offset_norms(model))
        return true;
    bm_reader *reader = bm_reader_new(model->store, audit->machine->kernels, 1 << 20, err);
    const bm_weight *first = NULL;
    double sum = 0, count = 0;
    bool ok = reader;
    for (size_t i = 0; ok && i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        if (weight->matrix.addend == 0 || weight->module.layer < 0 || bm_measured_of(audit, weight->stored)->damaged)
            continue;
        first = first ? first : weight;
        count += (double)weight->matrix.rows;
        ok = add_up(reader, weight, &sum, err);
    }
    bm_reader_free(reader);
    double loaded = first ? sum / count + 1 + bm_runtime_will_shift(model) : 1;
    if (ok && first && (loaded < 0.4 || loaded > 1.8))
        bm_report(&audit->findings, BM_NORMS_SHIFTED, BM_WARNING, first->stored->parts[0]->name,
                  "as %s loads them, the layers' norms have a mean of %.2f, where about 1 is usual; --source would "
                  "settle it",
                  model->naming->convention->runtime, loaded);
    return ok;
}
