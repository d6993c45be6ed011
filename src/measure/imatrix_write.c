#include "measure/imatrix_write.h"

#include "base/sizes.h"
#include "measure/imatrix.h"
#include "measure/statistics.h"

#include <stdlib.h>

typedef struct {
    const bm_source *source;
    bm_statistics *statistics;
    bm_imatrix_text text;
    bm_metadata metadata;
    bm_placement placement; /* each entry's sums and then its counts, owned by its module */
    bm_planned_files files;
    bm_map named;
    bm_arena arena;
    bm_file file;
} writer;

bool bm_imatrix_suits(const bm_source *source, bm_error *err) {
    const bm_naming *naming = &source->family->namings[BM_CONVENTION_GGUF];
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        bm_name name;
        if (!module->is_matrix || !bm_role_is_body(module->role) ||
            bm_naming_transforms(naming, bm_module_tensor(module).text))
            continue;
        if (!bm_imatrix_name(source, module, &name, err))
            return false;
        if (!*name.text)
            return bm_fail(
                err, BITMILL_ERROR_UNSUPPORTED,
                "%s: bitmill knows no name in GGUF for %s, so it cannot write an imatrix; give -o a name such "
                "as statistics.safetensors",
                source->store->path, module->name);
    }
    return true;
}

static bool declare(writer *w, const bm_module *module, const char *name, const char *ending, int64_t cols,
                    bm_error *err) {
    const int64_t rows = module->block ? w->source->expert_count : 1;
    const char *whole = bm_arena_format(&w->arena, err, "%s%s", name, ending);
    bm_placing *placing = whole ? BM_PUSH(&w->placement.placings, err) : NULL;
    if (placing)
        *placing = (bm_placing){
            {whole, BM_F32, .bytes = rows * cols * (int64_t)sizeof(float), .rank = 2, .shape = {rows, cols}},
            .owner = (void *)module};
    return placing != NULL;
}

/* Experts that are stored one by one share an entry. */
static bool declare_all(writer *w, bm_error *err) {
    for (size_t i = 0; i < w->source->weights.count; i++) {
        const bm_module *module = &w->source->weights.items[i].module;
        bm_name name;
        if (!module->is_matrix || !bm_statistics_cover(w->statistics, module))
            continue;
        if (!bm_imatrix_name(w->source, module, &name, err))
            return false;
        if (!*name.text || bm_map_get(&w->named, name.text) >= 0)
            continue;
        const char *kept = bm_arena_copy(&w->arena, name.text, err);
        if (!kept || !bm_map_put(&w->named, kept, 0, err) ||
            !declare(w, module, kept, BM_IMATRIX_SUMS, module->cols, err) ||
            !declare(w, module, kept, BM_IMATRIX_COUNTS, 1, err))
            return false;
    }
    return w->placement.placings.count ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s has no matrix for an imatrix", w->source->store->path);
}

static bool describe(writer *w, bm_error *err) {
    bm_json *values = w->metadata.values = bm_json_new_object();
    bm_json_put_string(values, "general.type", "imatrix");
    bm_json_put_integer(values, "imatrix.chunk_count", w->text.windows);
    bm_json_put_integer(values, "imatrix.chunk_size", w->text.window);
    bm_metadata_list *datasets = bm_metadata_add_list(&w->metadata, "imatrix.datasets", BM_META_STRING, err);
    if (!datasets)
        return false;
    datasets->count = 1;
    bm_metadata_append_string(&datasets->bytes, (bm_span){w->text.name, strlen(w->text.name)});
    return bm_json_check(values, err) && bm_text_check(&datasets->bytes, err);
}

static bool write_entry(const writer *w, const bm_module *module, const bm_tensor *sums, const bm_tensor *counts,
                        bm_error *err) {
    const int64_t *routed = module->block ? bm_statistics_expert_tokens(w->statistics, module->layer) : NULL;
    const int64_t bytes = module->cols * (int64_t)sizeof(float);
    float *row = bm_allocate(module->cols, sizeof *row, err);
    bool ok = row != NULL;
    for (int32_t matrix = 0; ok && matrix < sums->shape[0]; matrix++) {
        const float tokens = (float)(routed ? routed[matrix] : w->text.windows * w->text.window);
        ok = bm_statistics_mean_squares(w->statistics, module, matrix, row, err);
        for (int64_t col = 0; ok && col < module->cols; col++)
            row[col] *= tokens;
        ok = ok && bm_file_write(&w->file, sums->offset + matrix * bytes, row, bytes, err) &&
             bm_file_write(&w->file, counts->offset + matrix * (int64_t)sizeof tokens, &tokens, sizeof tokens, err);
    }
    free(row);
    return ok;
}

static bool write_file(writer *w, const char *path, bm_error *err) {
    const bm_planned_file *planned = w->files.items;
    const bm_placing *placings = w->placement.placings.items;
    bool ok = bm_file_create(&w->file, path, planned->bytes, err) &&
              bm_file_write(&w->file, 0, planned->header.data, (int64_t)planned->header.length, err);
    for (size_t i = 0; ok && i < w->placement.placings.count; i += 2)
        ok = write_entry(w, placings[i].owner, &placings[i].tensor, &placings[i + 1].tensor, err);
    return ok && bm_file_sync(&w->file, err);
}

bool bm_imatrix_write(const bm_source *source, const char *from, bm_imatrix_text text, const char *path,
                      bm_error *err) {
    writer w = {source, bm_statistics_open(from, source, NULL, err), .text = text};
    w.placement = (bm_placement){.metadata = &w.metadata, .stem = "imatrix", .files = &w.files, .arena = &w.arena};
    bool ok = w.statistics && describe(&w, err) && declare_all(&w, err) &&
              BM_CONTAINER_GGUF.lay_out(&w.placement, err) && write_file(&w, path, err);
    bm_file_close(&w.file);
    for (size_t i = 0; i < w.files.count; i++)
        bm_text_free(&w.files.items[i].header);
    free(w.files.items);
    free(w.placement.placings.items);
    bm_map_free(&w.named);
    bm_metadata_free(&w.metadata);
    bm_arena_free(&w.arena);
    bm_statistics_close(w.statistics);
    return ok;
}

bool bm_names_an_imatrix(const char *path) {
    return bm_ends_with(path, BM_CONTAINER_GGUF.ending);
}
