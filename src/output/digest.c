#include "output/digest.h"

#include "base/sizes.h"
#include "output/documents.h"
#include "store/overlay.h"
#include "store/pruning.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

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

static bool add_contents(XXH3_state_t *state, const bm_input *input, bm_error *err) {
    char block[BLOCK_BYTES];
    for (int64_t done = 0; done < input->size; done += BLOCK_BYTES) {
        int64_t bytes = bm_min(BLOCK_BYTES, input->size - done);
        if (!bm_input_read(input, done, block, bytes, err))
            return false;
        XXH3_128bits_update(state, block, (size_t)bytes);
    }
    return true;
}

static bool add_file(XXH3_state_t *state, const char *path, bm_error *err) {
    bm_file file = {0};
    bool ok = bm_file_open(&file, path, err) && add_contents(state, &(bm_input){.size = file.size, .local = file}, err);
    bm_file_close(&file);
    return ok;
}

/* An adapter is small, so all of it counts. */
static bool add_adapter(XXH3_state_t *state, const bm_overlay *overlay, bm_error *err) {
    bm_text config = {0};
    bool ok = bm_json_write(overlay->config, (bm_json_style){0}, &config, err);
    add_text(state, bm_text_string(&config));
    bm_text_free(&config);
    for (size_t i = 0; ok && i < overlay->adapter->files.count; i++)
        ok = add_contents(state, &overlay->adapter->files.items[i], err);
    return ok;
}

/* A hub's commit names every byte. Of local files, a few samples tell two models of one shape apart. */
static bool add_source(XXH3_state_t *state, const bm_store *store, bm_error *err) {
    char sample[SAMPLE_BYTES];
    add_text(state, store->place.commit ? store->place.commit : "");
    if (store->place.commit && store->container->self_describing) /* a commit may hold many such models */
        add_text(state, store->files.items->name);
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
    if (store->pruning)
        XXH3_128bits_update(state, store->pruning->kept,
                            (size_t)store->pruning->layers * (size_t)store->pruning->count * sizeof(int32_t));
    return !store->overlay || add_adapter(state, store->overlay, err);
}

/* ---- The journal's numbers. Unfinished folders depend on them: a new case takes a new one, and none ever changes. */

static int64_t number_of_action(bm_action action) {
    switch (action) {
    case BM_COPY:
        return 0;
    case BM_CAST:
        return 1;
    case BM_ROUND:
        return 2;
    case BM_REPACK:
        return 3;
    case BM_KEY_SCALE:
        return 4;
    case BM_VALUE_SCALE:
        return 5;
    }
    return -1;
}

static int64_t number_of_rule(bm_plain_rule rule) {
    switch (rule) {
    case BM_RULE_MLX:
        return 0;
    case BM_RULE_AUTOROUND:
        return 1;
    case BM_RULE_COMPRESSED_TENSORS:
        return 2;
    case BM_RULE_MODELOPT:
        return 3;
    case BM_RULE_GGML:
        return 4;
    case BM_RULE_COUNT:
        break;
    }
    return -1;
}

typedef struct method_key {
    int number;
    const char *name;
} method_key;

static method_key key_of_method(bm_method method) {
    switch (method) {
    case BM_NEAREST:
        return (method_key){0, "nearest"};
    case BM_OPTIQ_SEARCH:
        return (method_key){1, "search"};
    case BM_SEARCH:
        return (method_key){2, "search"};
    case BM_WEIGHTED:
        return (method_key){3, "weighted"};
    case BM_TUNED:
        return (method_key){4, "tuned"};
    case BM_METHOD_COUNT:
        break;
    }
    return (method_key){-1, ""};
}

/* Any later type is told apart by its name, which the digest holds for every tensor. */
static int64_t number_of_type(bm_dtype type) {
    static const bm_dtype ORDER[] = {BM_BF16, BM_F16,     BM_F32,     BM_F8_E4M3, BM_F8_E8M0, BM_F8_E5M2, BM_F64,
                                     BM_F4,   BM_F6_E2M3, BM_F6_E3M2, BM_C64,     BM_BOOL,    BM_U8,      BM_I8,
                                     BM_U16,  BM_I16,     BM_U32,     BM_I32,     BM_U64,     BM_I64};
    size_t number = 0;
    while (number < BM_COUNT(ORDER) && ORDER[number] != type)
        number++;
    return (int64_t)number;
}

/* The fields, their order and the meaning of each belong to the journal's format, whatever the structs come to hold. */
static void add_item(XXH3_state_t *state, const bm_item *item) {
    const bm_matrix *slab = item->slabs;
    const bm_grid *grid = &item->encoding.grid;
    add_text(state, bm_matrix_origin(slab)->name);
    add_text(state, bm_scheme_show(grid->scheme).text);
    ADD_NUMBERS(state, number_of_action(item->action), grid->scheme.kind == BM_PLAIN ? 0 : number_of_rule(grid->rule),
                number_of_type(grid->input_type), grid->least_zero_point, item->leader, item->slab_count, slab->rows,
                slab->cols, slab->first_row, slab->row_step, slab->first_col, slab->col_step, slab->transposed,
                (int64_t)slab->addend);
}

static void add_items(XXH3_state_t *state, const bm_plan *plan) {
    for (size_t i = 0; i < plan->items.count; i++)
        add_item(state, &plan->items.items[i]);
    for (const bm_tensor *tensor = plan->tensors.items; tensor < plan->tensors.items + plan->tensors.count; tensor++) {
        add_text(state, tensor->name);
        ADD_NUMBERS(state, tensor->file, tensor->offset, tensor->bytes, bm_dtype_bits(tensor->dtype));
        add_text(state, bm_dtype_name(tensor->dtype));
    }
}

bool bm_digest_job(const bm_plan *plan, const char *statistics, const bm_digest *pass, const char *options,
                   bm_digest *digest, bm_error *err) {
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    add_text(&state, plan->format->name);
    method_key method = key_of_method(plan->options->method);
    add_text(&state, method.name);
    const bm_name start = bm_name_of("%d %s ", method.number, pass->text); /* one text with the options */
    XXH3_128bits_update(&state, start.text, strlen(start.text));
    add_text(&state, options);
    ADD_NUMBERS(&state, plan->options->converts); /* only a conversion records what it loses */
    add_items(&state, plan);
    if (plan->format->container
            ->self_describing) { /* its settings decide where rows go, and parts must agree on them */
        add_text(&state, plan->files.items->name);
        XXH3_128bits_update(&state, plan->files.items->header.data, plan->files.items->header.length);
    }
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
    bool ok = (!store->config || bm_json_write(store->config, (bm_json_style){0}, &config, err)) &&
              add_source(&state, store, err);
    XXH3_128bits_update(&state, config.data, ok ? config.length : 0);
    bm_text_free(&config);
    *digest = conclude(&state);
    return ok;
}

/* A hub's commit names every byte. */
static bool add_side_file(XXH3_state_t *state, const bm_side_file *file, bm_error *err) {
    bm_input input = {0};
    add_text(state, file->name);
    add_text(state, file->place->commit ? file->place->commit : "");
    bool ok = file->place->commit ||
              (bm_input_open(&input, file->place, file->name, err) && add_contents(state, &input, err));
    bm_input_close(&input);
    return ok;
}

bool bm_digest_documents(const bm_plan *plan, bm_digest *digest, bm_error *err) {
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    add_text(&state, digest->text);
    add_text(&state, bm_text_string(&plan->index_tail));
    bm_arena arena = {0};
    bm_side_files side_files = {0};
    bm_text text = {0};
    bool ok = bm_documents_side_files(plan, plan->source->store, &arena, &side_files, err);
    for (size_t i = 0; ok && i < side_files.count; i++)
        ok = bm_equal(side_files.items[i].name, BM_CARD_FILE) || add_side_file(&state, &side_files.items[i], err);
    for (int i = 0; ok && i < plan->documents.count; i++)
        ok = bm_json_write(plan->documents.items[i].json, (bm_json_style){0}, &text, err);
    add_text(&state, bm_text_string(&text));
    bm_text_free(&text);
    free(side_files.items);
    bm_arena_free(&arena);
    *digest = conclude(&state);
    return ok;
}

bm_digest bm_digest_more(bm_digest digest, const void *data, size_t bytes) {
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_128bits_reset(&state);
    add_text(&state, digest.text);
    XXH3_128bits_update(&state, data, bytes);
    return conclude(&state);
}
