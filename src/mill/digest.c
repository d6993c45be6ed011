#include "mill/digest.h"

#include "base/sizes.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { BLOCK_BYTES = 16384, SAMPLES = 16, SAMPLE_BYTES = 1024 };

static void add_text(XXH3_state_t *state, const char *text) {
    XXH3_128bits_update(state, text, strlen(text) + 1);
}

#define ADD_NUMBERS(state, ...) XXH3_128bits_update(state, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

static bm_digest conclude(const XXH3_state_t *state) {
    XXH128_hash_t hash = XXH3_128bits_digest(state);
    bm_digest digest;
    snprintf(digest.text, sizeof digest.text, "%016" PRIx64 "%016" PRIx64, (uint64_t)hash.high64, (uint64_t)hash.low64);
    return digest;
}

static bool add_file(XXH3_state_t *state, const char *path, bm_error *err) {
    char block[BLOCK_BYTES];
    bm_file file = {0};
    bool ok = bm_file_open(&file, path, err);
    for (int64_t done = 0; ok && done < file.size; done += BLOCK_BYTES) {
        int64_t bytes = bm_min(BLOCK_BYTES, file.size - done);
        ok = bm_file_read(&file, done, block, bytes, err);
        XXH3_128bits_update(state, block, ok ? (size_t)bytes : 0);
    }
    bm_file_close(&file);
    return ok;
}

/* A hub's commit names every byte. Of local files, a few samples tell two models of one shape apart. */
static bool add_source(XXH3_state_t *state, const bm_store *store, bm_error *err) {
    char sample[SAMPLE_BYTES];
    add_text(state, store->place.commit ? store->place.commit : "");
    for (size_t i = 0; !store->place.commit && i < store->files.count; i++) {
        const bm_input *file = &store->files.items[i];
        int64_t stride = file->size / SAMPLES, bytes = bm_min(SAMPLE_BYTES, stride);
        ADD_NUMBERS(state, file->size);
        for (int64_t k = 1; k <= SAMPLES; k++) {
            if (!bm_input_read(file, k * stride - bytes, sample, bytes, err))
                return false;
            XXH3_128bits_update(state, sample, (size_t)bytes);
        }
    }
    return true;
}

static void add_items(XXH3_state_t *state, const bm_plan *plan) {
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        const bm_matrix *slab = item->slabs;
        const bm_grid *grid = &item->encoding.grid;
        add_text(state, bm_matrix_origin(slab)->name);
        add_text(state, bm_scheme_show(grid->scheme).text);
        ADD_NUMBERS(state, item->action, grid->rule, grid->input_type, grid->least_zero_point, item->leader,
                    item->slab_count, slab->rows, slab->cols, slab->first_row, slab->row_step, slab->first_col,
                    slab->col_step, slab->transposed, (int64_t)slab->addend);
    }
    for (const bm_tensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++) {
        add_text(state, tensor->name);
        ADD_NUMBERS(state, tensor->file, tensor->offset, tensor->bytes, bm_dtype_bits(tensor->dtype));
        add_text(state, bm_dtype_name(tensor->dtype));
    }
}

bool bm_digest_job(const bm_plan *plan, const char *statistics, const char *settings, bm_digest *digest,
                   bm_error *err) {
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    add_text(&state, plan->format->name);
    /* Journals know OptiQ's rounding as a search, and tell it from the other by `settings`. */
    add_text(&state, plan->wishes->method == BM_OPTIQ_SEARCH ? "search" : plan->wishes->rounding);
    add_text(&state, settings);
    ADD_NUMBERS(&state, plan->wishes->converts); /* only a conversion records what it loses */
    add_items(&state, plan);
    bool ok = add_source(&state, plan->source->store, err) && (!statistics || add_file(&state, statistics, err));
    *digest = conclude(&state);
    return ok;
}

bool bm_digest_pass(const bm_store *store, const void *input, size_t bytes, int64_t window, bm_digest *digest,
                    bm_error *err) {
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    XXH3_128bits_update(&state, input, bytes);
    ADD_NUMBERS(&state, window);
    bm_text config = {0};
    bool ok = bm_json_write(store->config, (bm_json_style){0}, &config, err) && add_source(&state, store, err);
    XXH3_128bits_update(&state, config.data, ok ? config.length : 0);
    bm_text_free(&config);
    *digest = conclude(&state);
    return ok;
}

bool bm_digest_copy(const bm_store *store, bm_copy *copy, bm_error *err) {
    *copy = (bm_copy){1, 1};
    if (store->place.commit)
        return true;
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    bm_arena arena = {0};
    const char *folder = bm_path_resolve(&arena, store->folder, err);
    bool ok = folder != NULL;
    if (ok)
        copy->place = XXH3_64bits_withSeed(folder, strlen(folder), XXH3_64bits(host, strlen(host)));
    bm_arena_free(&arena);
    for (size_t i = 0; ok && i < store->files.count; i++) {
        struct stat status = {0};
        const char *path = store->files.items[i].path;
        ok = stat(path, &status) == 0 || bm_fail_system(err, errno, "%s: cannot open", path);
        const int64_t changed[] = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
        copy->state = XXH3_64bits_withSeed(changed, sizeof changed, copy->state);
    }
    return ok;
}
