#include "measure/fingerprint.h"

#include "base/memory.h"
#include "source/reader.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum { READ_AHEAD_BYTES = 4096 };

#define F16_LEAST_NORMAL 0x1p-14F /* below it, a copy in F16 keeps fewer digits than BF16 has */

static bool is_sampled(const bm_source *source, const bm_module *module) {
    return module->role == BM_ROLE_NORM && (module->layer == 0 || module->layer == source->layer_count - 1);
}

/* Adds, so that the order of the tensors does not matter. */
static bool add_norm(bm_reader *reader, const bm_kernels *kernels, const bm_matrix *norm, uint64_t *sum,
                     bm_error *err) {
    int64_t count = norm->rows * norm->cols;
    float *values = bm_allocate(count, sizeof(float) + sizeof(uint16_t), err);
    bool ok = values && bm_read_values(reader, norm, 0, norm->rows, values, NULL, err);
    if (ok) {
        for (int64_t i = 0; i < count; i++)
            values[i] = fabsf(values[i]) <= F16_LEAST_NORMAL ? 0 : values[i];
        kernels->narrow[BM_BF16](values, values + count, (size_t)count);
        *sum += XXH3_64bits(values + count, (size_t)count * sizeof(uint16_t));
    }
    free(values);
    return ok;
}

bool bm_fingerprint_of(const bm_source *source, bm_fingerprint *fingerprint, bm_error *err) {
    *fingerprint = (bm_fingerprint){0};
    bm_kernels kernels;
    bm_kernels_select(NULL, &kernels);
    bm_reader *reader = bm_reader_new(source->store, &kernels, READ_AHEAD_BYTES, err);
    uint64_t sum = 0;
    bool ok = reader != NULL, exact = true;
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        if (!is_sampled(source, &weight->module))
            continue;
        exact &= weight->matrix.addend == 0; /* mlx-lm stores some with 1 added, which cost them digits */
        ok = add_norm(reader, &kernels, &weight->matrix, &sum, err);
    }
    bm_reader_free(reader);
    if (ok && exact && sum)
        snprintf(fingerprint->text, sizeof fingerprint->text, "%016" PRIx64, sum);
    return ok;
}
