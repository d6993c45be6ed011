#include "check/repair.h"

#include "base/sizes.h"
#include "base/sort.h"
#include "check/mending.h"
#include "source/reader.h"
#include "store/file_kinds.h"
#include "store/safetensors.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { PIECE = BM_WHOLE_FIELDS_BYTES, SCRATCH = 5 * PIECE, WINDOW = 2 << 20 };

void bm_note_repair(bm_mending *mending, bm_fault_id fault, int64_t count, bool exact, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    bm_json *row = bm_json_append(mending->repairs, bm_json_new_object());
    bm_json_put_string(row, "kind", bm_fault_kind(fault));
    bm_json_put_integer(row, "count", count);
    bm_json_put_string(row, "message", message);
    bm_json_put_boolean(row, "exact", exact);
}

static bool start(bm_mending *mending, bm_error *err) {
    const bm_audit *audit = mending->audit;
    const bm_store *store = audit->model->store;
    for (size_t i = 0; i < store->tensors.count; i++) {
        bm_patch *patch = BM_PUSH(&mending->patches, err);
        if (!patch)
            return false;
        *patch = (bm_patch){.tensor = store->tensors.items[i], .store = store, .from = &store->tensors.items[i]};
    }
    for (size_t i = 0; i < audit->entries.count; i++) {
        bm_entry *entry = BM_PUSH(&mending->entries, err);
        if (!entry)
            return false;
        *entry = audit->entries.items[i];
        bm_scheme declared = audit->model->declaration
                                 ? bm_declaration_resolve(audit->model->declaration, entry->module).scheme
                                 : entry->scheme;
        entry->scheme = declared.decoded && !bm_scheme_is_packed(entry->scheme) ? declared : entry->scheme;
    }
    return true;
}

/* Each tensor stays in its shard. Wider elements go first, so that none is misaligned. */
static int compare_places(const void *left, const void *right) {
    const bm_tensor *a = &((const bm_patch *)left)->tensor, *b = &((const bm_patch *)right)->tensor;
    if (a->file != b->file)
        return a->file - b->file;
    int wider = bm_dtype_bits(b->dtype) - bm_dtype_bits(a->dtype);
    return wider ? wider : bm_compare_naturally(a->name, b->name);
}

static bool add_file(bm_plan *plan, size_t first, const char *name, const bm_json *metadata, bm_error *err) {
    bm_planned_file *file = BM_PUSH(&plan->files, err);
    if (!file)
        return false;
    file->name = name;
    bm_safetensors_header(plan->tensors.items + first, plan->tensors.count - first, metadata, &file->header);
    file->bytes = (int64_t)file->header.length;
    for (size_t i = first; i < plan->tensors.count; i++) {
        plan->tensors.items[i].file = (int32_t)plan->files.count - 1;
        plan->tensors.items[i].offset = file->bytes;
        file->bytes += plan->tensors.items[i].bytes;
    }
    plan->file_bytes += file->bytes;
    return file->name && bm_text_check(&file->header, err);
}

/* The name of the model's file `file` if it must keep it, since it holds a tower apart from the shards; or NULL. */
static const char *name_apart(const bm_mending *mending, int32_t file) {
    const bm_source *model = mending->audit->model;
    const char *name = model->store->files.items[file].name;
    bool apart = !bm_starts_with(name, "model");
    for (size_t i = 0; apart && i < model->weights.count; i++)
        apart =
            model->weights.items[i].stored->parts[0]->file != file || bm_is_set_aside(model, &model->weights.items[i]);
    return apart ? name : NULL;
}

/* A weight file in a subfolder travels whole, as a side file. */
static void leave_out_subfolders(bm_mending *mending) {
    size_t kept = 0;
    for (size_t i = 0; i < mending->patches.count; i++)
        if (!bm_is_in_subfolder(mending->audit, mending->patches.items[i].tensor.file))
            mending->patches.items[kept++] = mending->patches.items[i];
    mending->left_out = mending->patches.count - kept;
    mending->patches.count = kept;
}

static bool lay_out(bm_mending *mending, bm_error *err) {
    bm_plan *plan = &mending->plan;
    leave_out_subfolders(mending);
    const bm_patch *patches = mending->patches.items;
    size_t count = mending->patches.count;
    bm_sort(mending->patches.items, count, sizeof *patches, compare_places);
    int shards = 0, number = 0;
    for (size_t i = 0; i < count; i++)
        shards += (!i || patches[i].tensor.file != patches[i - 1].tensor.file) &&
                  !name_apart(mending, patches[i].tensor.file);
    bm_json *metadata = bm_json_new_object();
    bm_json_put_string(metadata, "format", plan->source->naming ? plan->source->naming->convention->framework : "pt");
    bool ok = bm_json_check(metadata, err);
    for (size_t i = 0, first = 0; ok && i < count; i++) {
        bm_tensor *tensor = BM_PUSH(&plan->tensors, err);
        if ((ok = tensor))
            *tensor = patches[i].tensor;
        if (ok && (i + 1 == count || patches[i + 1].tensor.file != patches[i].tensor.file)) {
            const char *name = name_apart(mending, patches[i].tensor.file);
            if (!name)
                name = shards == 1
                           ? "model.safetensors"
                           : bm_arena_format(&plan->arena, err, "model-%05d-of-%05d.safetensors", ++number, shards);
            ok = add_file(plan, first, name, metadata, err);
            first = i + 1;
        }
    }
    bm_json_free(metadata);
    return ok;
}

/* ---- Writing ---- */

typedef struct writing {
    const bm_mending *mending;
    bm_output *output;
    uint8_t *memory; /* SCRATCH bytes for each worker */
} writing;

static void rescale(const bm_kernels *kernels, bm_patch *patch, uint8_t *bytes, size_t count, float *values) {
    kernels->widen[BM_F8_E4M3](bytes, values, count);
    for (size_t i = 0; i < count; i++) {
        float wanted = values[i] * patch->ratio, stored = wanted > 0 ? fmaxf(wanted, 0x1p-9F) : wanted;
        kernels->round_to[BM_F8_E4M3](&stored, 1);
        patch->added_error =
            wanted > 0 ? fmaxf(patch->added_error, fabsf(stored - wanted) / wanted) : patch->added_error;
        values[i] = stored;
    }
    kernels->narrow[BM_F8_E4M3](values, bytes, count);
}

static bool write_decoded(const writing *state, int32_t index, bm_error *err) {
    const bm_machine *machine = state->mending->audit->machine;
    const bm_patch *patch = &state->mending->patches.items[index];
    const bm_matrix *matrix = &patch->weight->matrix;
    int64_t step = bm_ceil_div(PIECE, matrix->cols), row_bytes = matrix->cols * bm_dtype_bytes(patch->tensor.dtype);
    bm_reader *reader = bm_reader_new(patch->store, machine->kernels, WINDOW, err);
    float *values = reader ? bm_allocate(2 * step * matrix->cols, sizeof *values, err) : NULL;
    bool ok = values;
    for (int64_t row = 0; ok && row < matrix->rows; row += step) {
        int64_t rows = bm_min(step, matrix->rows - row);
        float *narrowed = values + step * matrix->cols;
        if ((ok = bm_read_values(reader, matrix, row, rows, values, NULL, err)))
            machine->kernels->narrow[patch->tensor.dtype](values, narrowed, (size_t)(rows * matrix->cols));
        ok = ok && bm_output_write(state->output, index, row * row_bytes, narrowed, rows * row_bytes, err) &&
             bm_progress_add(machine->observer, rows * row_bytes, err);
    }
    free(values);
    bm_reader_free(reader);
    return ok;
}

static bool write_tensor(void *context, int64_t index, int worker, bm_error *err) {
    const writing *state = context;
    const bm_machine *machine = state->mending->audit->machine;
    bm_patch *patch = &state->mending->patches.items[index];
    uint8_t *bytes = state->memory + (size_t)worker * SCRATCH;
    if (patch->treatment == BM_DECODE)
        return write_decoded(state, (int32_t)index, err);
    for (int64_t at = 0; at < patch->tensor.bytes; at += PIECE) {
        size_t count = (size_t)bm_min(PIECE, patch->tensor.bytes - at);
        if (patch->treatment == BM_MIDDLE_ZEROS) {
            size_t fields = count * 8 / (size_t)patch->bits;
            machine->kernels->pack(memset(bytes + PIECE, patch->field, fields), fields, patch->bits, bytes);
        } else if (!bm_store_read(patch->store, patch->from, at, bytes, (int64_t)count, err)) {
            return false;
        }
        if (patch->treatment == BM_RESCALE)
            rescale(machine->kernels, patch, bytes, count, (float *)(void *)(bytes + PIECE));
        if (!bm_output_write(state->output, (int32_t)index, at, bytes, (int64_t)count, err) ||
            !bm_progress_add(machine->observer, (int64_t)count, err))
            return false;
    }
    return true;
}

/* A model on a hub is fetched ahead, if there is room for that. */
static bool read_ahead(const bm_mending *mending, int workers, bm_error *err) {
    bm_store *store = mending->audit->model->store;
    bm_stretches stretches = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < mending->patches.count; i++) {
        const bm_patch *patch = &mending->patches.items[i];
        ok = patch->store != store || patch->treatment == BM_MIDDLE_ZEROS ||
             bm_store_add_stretch(store, patch->from, 0, patch->from->bytes, &stretches, err);
    }
    int64_t memory = bm_min(bm_machine_room(mending->audit->machine) / 2, BM_MOST_READ_AHEAD);
    ok = ok && (memory < BM_LEAST_READ_AHEAD ||
                bm_store_expect(store, &stretches, bm_read_ahead_shape_for(memory, 0, workers), err));
    free(stretches.items);
    return ok;
}

static bool write_all(bm_mending *mending, const char *folder, bool force, bm_error *err) {
    const bm_machine *machine = mending->audit->machine;
    int64_t bytes = 0;
    for (size_t i = 0; i < mending->patches.count; i++)
        bytes += mending->patches.items[i].tensor.bytes;
    int workers =
        (int)bm_max(1, bm_min(bm_pool_size(machine->pool), bm_machine_room(machine) / (SCRATCH + 4 * WINDOW)));
    writing state = {mending, NULL, bm_allocate(workers, SCRATCH, err)};
    /* Everything is written every time, so any unfinished repair with files of this size can be taken up. */
    bm_destination to = {.folder = folder, .force = force, .parts = 1, .machine = mending->audit->machine};
    snprintf(to.job.text, sizeof to.job.text, "%032llx", (long long)mending->plan.file_bytes);
    bm_output *output = state.memory ? bm_output_begin(&mending->plan, &to, err) : NULL;
    bool complete = false;
    state.output = output;
    bm_progress_start(machine->observer, "writing the mended copy", "bytes", bytes);
    bool ok = output && read_ahead(mending, workers, err) &&
              bm_pool_run_on(machine->pool, workers, (int64_t)mending->patches.count, write_tensor, &state, err) &&
              bm_output_finish(output, &(bm_text){0}, &complete, err);
    bm_output_close(output, !ok);
    free(state.memory);
    return ok;
}

/* A fresh index stops naming tensors that are gone, which mends the index and not the loss. */
static void note_index(bm_mending *mending) {
    const bm_audit *audit = mending->audit;
    const bm_store *store = audit->model->store;
    const bm_flaw *absent = &store->flaws[BM_FLAW_MISSING_TENSOR];
    int64_t restored = (int64_t)(mending->patches.count + mending->left_out - store->tensors.count);
    if (absent->count > restored || (absent->count && bm_found(&audit->findings, BM_UNDECODABLE)))
        bm_note_repair(mending, BM_INDEX_WRONG, absent->count, false,
                       "the index was written anew from the shards, which lack tensors that it named, such as %.300s; "
                       "any that --source does not restore stay lost",
                       absent->subject);
    else if (bm_found(&audit->findings, BM_INDEX_WRONG) || bm_found(&audit->findings, BM_FILE_MISSING))
        bm_note_repair(mending, BM_INDEX_WRONG, 1, true, "the index was written anew from the shards");
}

static void note_rescaled(bm_mending *mending) {
    int64_t rescaled = 0;
    float error = 0;
    for (size_t i = 0; i < mending->patches.count; i++) {
        rescaled += mending->patches.items[i].treatment == BM_RESCALE;
        error = fmaxf(error, mending->patches.items[i].added_error);
    }
    if (rescaled)
        bm_note_repair(mending, BM_UNIT_TENSOR_SCALES, rescaled, error == 0,
                       "fused sets now share a tensor scale; the codes stay, and block scales were rounded again, by "
                       "at most %.2g%%",
                       100.0 * error);
}

static bool list_written(const bm_plan *plan, bm_written *written, bm_error *err) {
    bm_arena *arena = &written->arena;
    bool ok = bm_names_add(&written->model, BM_SAFETENSORS_INDEX, err);
    for (int i = 0; ok && i < plan->documents.count; i++)
        ok = bm_names_add(&written->model, bm_arena_copy(arena, plan->documents.items[i].path, err), err);
    for (size_t i = 0; ok && i < plan->files.count; i++)
        ok = bm_names_add(&written->model, bm_arena_copy(arena, plan->files.items[i].name, err), err);
    for (size_t i = 0; ok && i < plan->side_files.count; i++) {
        const char *name = plan->side_files.items[i].name;
        ok = bm_names_add(bm_is_manifest_file(name) ? &written->model : &written->side_files,
                          bm_arena_copy(arena, name, err), err);
    }
    return ok;
}

bool bm_repair(const bm_audit *audit, const char *folder, bool force, bm_json *repairs, bm_written *written,
               bm_error *err) {
    bm_mending mending = {
        .audit = audit, .repairs = repairs, .plan = {.source = audit->model, .format = bm_format_of_floats()}};
    bm_plan *plan = &mending.plan;
    bool ok = start(&mending, err) && bm_mend_tensors(&mending, err) && bm_mend_files(&mending, err) &&
              lay_out(&mending, err) && list_written(plan, written, err) &&
              bm_store_note_left_behind(audit->model->store, &written->side_files, audit->machine->observer, err) &&
              write_all(&mending, folder, force, err);
    if (ok) {
        note_rescaled(&mending);
        note_index(&mending);
    }
    bm_plan_clear(plan);
    free(mending.patches.items);
    free(mending.entries.items);
    return ok;
}
