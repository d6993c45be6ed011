/* Quantized modules that an adapter changes. Each becomes one tensor of floats that lies in no file, and is decoded
 * from the module's parts as it is read; the adapter is then merged into it as into any other. */
#include "base/sizes.h"
#include "source/adapter/adapter.h"
#include "source/adapter/binding.h"
#include "source/reader.h"
#include "store/opening.h"

#include <stdlib.h>

enum { WEIGHTS_AT_ONCE = 16 * 1024, WINDOW_BYTES = 64 * 1024 };

const bm_stored *bm_stored_in_files(const bm_source *source, const bm_stored *stored) {
    const bm_tensor *tensor = stored->parts[0];
    return bm_tensor_is_decoded(tensor) ? (const bm_stored *)source->store->overlay->modules + ~tensor->offset : stored;
}

static bool decode(const bm_overlay *overlay, const bm_tensor *tensor, int64_t first, int64_t count, void *data,
                   bm_error *err) {
    const bm_matrix matrix = bm_matrix_of((const bm_stored *)overlay->modules + ~tensor->offset);
    const int64_t cols = matrix.cols, most = bm_max(1, WEIGHTS_AT_ONCE / cols), end = first + count;
    bm_reader *reader = bm_reader_new(&overlay->files, &overlay->kernels, WINDOW_BYTES, err);
    float *values = reader ? bm_allocate(most * cols, sizeof *values, err) : NULL;
    bool ok = values != NULL;
    for (int64_t at = first; ok && at < end;) {
        int64_t row = at / cols, rows = bm_min(most, bm_ceil_div(end, cols) - row);
        int64_t wanted = bm_min(end, (row + rows) * cols) - at;
        if ((ok = bm_read_values(reader, &matrix, row, rows, values, NULL, err)))
            overlay->kernels.narrow[tensor->dtype](
                values + at % cols, (char *)data + (at - first) * bm_dtype_bytes(tensor->dtype), (size_t)wanted);
        at += wanted;
    }
    free(values);
    bm_reader_free(reader);
    return ok;
}

static bool add_decoded(bm_source *source, const bm_stored *stored, int64_t index, bm_error *err) {
    bm_store *store = source->store;
    bm_tensor *tensor = BM_PUSH(&store->tensors, err);
    if (!tensor)
        return false;
    const int64_t shape[] = {stored->stack, stored->rows, stored->cols};
    *tensor = (bm_tensor){.name = bm_arena_format(&store->arena, err, "%s.weight", stored->name),
                          .dtype = source->dtype,
                          .file = stored->parts[0]->file,
                          .offset = ~index,
                          .bytes = bm_stored_rows(stored) * stored->cols * bm_dtype_bytes(source->dtype),
                          .rank = stored->stack ? 3 : 2};
    memcpy(tensor->shape, shape + 3 - tensor->rank, (size_t)tensor->rank * sizeof *shape);
    bm_stored *kept = (bm_stored *)store->overlay->modules + index;
    *kept = *stored;
    return tensor->name && (kept->name = bm_arena_copy(&store->arena, stored->name, err));
}

static bool add_parts(bm_store *store, const bm_stored *stored, bm_error *err) {
    for (int part = 0; part < bm_max(stored->encoding.part_count, 1); part++) {
        bm_tensor *tensor = BM_PUSH(&store->tensors, err);
        if (!tensor)
            return false;
        *tensor = *stored->parts[part];
    }
    return true;
}

bool bm_binding_decode(const bm_binding *binding, const bool *chosen, const bm_names *family_files, int64_t memory,
                       bm_error *err) {
    bm_source *source = binding->source;
    bm_store *store = source->store;
    bm_overlay *overlay = binding->overlay;
    for (size_t i = 0; i < source->stored.count; i++)
        overlay->module_count += chosen[i];
    if (!overlay->module_count)
        return true;
    if (!bm_store_download(store, memory, err) ||
        !(overlay->modules = bm_arena_allocate(&overlay->arena, (size_t)overlay->module_count, sizeof(bm_stored), err)))
        return false;
    overlay->decode = decode;
    overlay->files = (bm_store){.path = store->path, .container = store->container, .tensors = store->tensors};
    overlay->files.files = store->files;
    store->tensors = (bm_tensors){0};
    bm_map_free(&store->by_name);
    store->by_name = (bm_map){0};
    bool ok = true;
    int64_t index = 0;
    for (size_t i = 0; ok && i < source->stored.count; i++)
        ok = chosen[i] ? add_decoded(source, &source->stored.items[i], index++, err)
                       : add_parts(store, &source->stored.items[i], err);
    return ok && bm_opening_sort(&(bm_opening){.store = store}, err) && bm_source_reload(source, family_files, err);
}
