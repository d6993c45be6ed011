#include "source/tie.h"

#include "base/sizes.h"
#include "source/reader.h"

#include <math.h>
#include <stdlib.h>

enum { BAND_WEIGHTS = 64 * 1024, WINDOW_BYTES = 1024 * 1024, STREAMED_BANDS = 16 };

/* A copy in another type differs by BF16's rounding, or by F16's smallest step. */
static bool differ(const float *a, const float *b, int64_t count, bool cast) {
    if (!memcmp(a, b, (size_t)count * sizeof *a))
        return false;
    for (int64_t i = 0; i < count; i++)
        if (fabsf(a[i] - b[i]) > (cast ? fabsf(a[i]) / 128 + 0x1p-24F : 0))
            return true;
    return false;
}

/* From the last band up, since new tokens are added at the end. */
static bool compare(const bm_source *source, const bm_machine *machine, bool *different, bm_error *err) {
    const bm_matrix *head = &source->head->matrix, *embedding = &source->embedding->matrix;
    int64_t band = bm_ceil_div(BAND_WEIGHTS, head->cols), bands = bm_ceil_div(head->rows, band);
    int64_t step = bm_store_is_remote(source->store) ? bm_ceil_div(bands, STREAMED_BANDS) : 1;
    bm_reader *reader = bm_reader_new(source->store, machine->kernels, WINDOW_BYTES, err);
    float *values = reader ? bm_allocate(2 * band * head->cols, sizeof *values, err) : NULL;
    bool ok = values != NULL;
    for (int64_t index = bands - 1; ok && !*different && index >= 0; index -= step) {
        int64_t rows = bm_min(band, head->rows - index * band), count = rows * head->cols;
        ok = bm_read_values(reader, head, index * band, rows, values, NULL, err) &&
             bm_read_values(reader, embedding, index * band, rows, values + count, NULL, err) &&
             bm_progress_add(machine->observer, 0, err);
        *different = ok && differ(values, values + count, count, source->head->dtype != source->embedding->dtype);
    }
    bm_reader_free(reader);
    free(values);
    return ok;
}

/* A family whose head a runtime passes over is one that is tied unless its config says otherwise. */
static bool ties_by_nature(const bm_source *source) {
    return bm_family_spares(source->family, bm_module_tensor(&source->head->module).text);
}

bool bm_source_loaders_tie(const bm_source *source) {
    bool outer = bm_json_get_boolean(source->config, "tie_word_embeddings", ties_by_nature(source));
    return bm_json_get_boolean(source->text_config, "tie_word_embeddings", outer);
}

bool bm_source_untie(bm_source *source, const bm_machine *machine, bm_error *err) {
    if (!source->head || !source->embedding || !bm_source_loaders_tie(source))
        return true;
    /* Under a naming, a checkpoint may hold the one matrix twice, in two schemes. */
    if (source->naming && !bm_scheme_equal(bm_weight_scheme(source->head), bm_weight_scheme(source->embedding)))
        return true;
    const bm_module *head = &source->head->module, *embedding = &source->embedding->module;
    bool different = head->rows != embedding->rows || head->cols != embedding->cols;
    if (!different && !compare(source, machine, &different, err))
        return false;
    if (different)
        bm_note(machine->observer,
                "loaders would tie the head to the embedding, but %s differs from it, so it is untied", head->name);
    source->tied = !different;
    return true;
}
