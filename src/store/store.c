#include "store/store.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"
#include "store/opening.h"
#include "store/overlay.h"
#include "store/pruning.h"

#include <stdlib.h>

/* In the order in which they are tried. */
static const bm_container *const CONTAINERS[] = {&BM_CONTAINER_SAFETENSORS, &BM_CONTAINER_ALIGNED, &BM_CONTAINER_GGUF};

static const char PICKLE[] = "are PyTorch pickles, which bitmill does not read because loading one can run code; "
                             "take the model's safetensors release, or save it again with transformers";

static const struct {
    const char *suffix, *advice;
} FOREIGN[] = {
    {".bin", PICKLE},
    {".pt", PICKLE},
    {".pth", PICKLE},
    {".ckpt", PICKLE},
};

static bool refuse_foreign(const bm_store *store, const char *name, bm_error *err) {
    for (size_t i = 0; i < BM_COUNT(FOREIGN); i++)
        if (bm_ends_with(name, FOREIGN[i].suffix) && !bm_equal(name, "training_args.bin"))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s: its weights (%s) %s", store->path, name,
                           FOREIGN[i].advice);
    return true;
}

static bool refuse_folder(const bm_store *store, bm_error *err) {
    const bm_place *place = &store->place;
    if (bm_place_has(place, "weights.bin"))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: weights.bin cannot be read without its manifest.json",
                       store->path);
    for (size_t i = 0; i < place->names.count; i++)
        if (!refuse_foreign(store, place->names.items[i], err))
            return false;
    if (bm_place_has(place, "refs/main"))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: this is a hub cache's entry; give one of its snapshots/ folders",
                       store->path);
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s: holds no .safetensors file; give the folder that has the weights",
                   store->path);
}

/* Asked before anything is read, since any file of such a folder may be cut short. */
static bool is_finished(const bm_place *place, bm_error *err) {
    return !bm_place_has(place, BM_UNFINISHED_FILE) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: an unfinished output of bitmill (it holds " BM_UNFINISHED_FILE
                   "); run the command that made it again",
                   place->label);
}

static bool read_tensors(const bm_opening *opening, bm_error *err) {
    bm_store *store = opening->store;
    const bm_place *place = &store->place;
    if (!store->container && (place->wanted || place->only) && BM_CONTAINER_GGUF.detect(store))
        store->container = &BM_CONTAINER_GGUF;
    for (size_t i = 0; !store->container && i < BM_COUNT(CONTAINERS); i++)
        store->container = CONTAINERS[i]->detect(store) ? CONTAINERS[i] : NULL;
    if (!store->container)
        return refuse_folder(store, err);
    bool ok = store->container->open(opening, err);
    /* A lone file's name only explains a failure: statistics may be saved under any. */
    return (ok || !place->only || store->container->manifest || refuse_foreign(store, place->only, err)) && ok;
}

static void warn_of_flaws(const bm_store *store, bm_observer *observer) {
    for (int kind = 0; kind < BM_FLAW_KINDS; kind++) {
        const bm_flaw *flaw = &store->flaws[kind];
        if (kind == BM_FLAW_TOTAL_SIZE || !flaw->count) /* nothing that bitmill does depends on total_size */
            continue;
        if (flaw->count == 1)
            bm_warn(observer, "%s", flaw->message);
        else
            bm_warn(observer, "%s (and %s more like it)", flaw->message, bm_show_count(flaw->count - 1).text);
    }
}

static bool load_json(const bm_store *store, const char *name, bm_json **json, bm_observer *observer, bm_error *err) {
    *json = NULL;
    if (!bm_store_has_file(store, name))
        return true;
    bm_input input = {0};
    bm_text text = {0}, repeated = {0};
    if (bm_input_open(&input, bm_store_place_of(store, name), name, err) &&
        bm_input_read_text(&input, BM_JSON_MAX_BYTES, &text, err))
        *json = bm_json_parse_keeping_last(bm_text_string(&text), text.length, input.path, &repeated, err);
    if (*json && repeated.length)
        bm_warn(observer, "%s: the key %.200s appears twice; its last value counts, as in every runtime", input.path,
                repeated.data);
    if (*json && bm_json_type_of(*json) != BM_JSON_OBJECT) {
        bm_error_set(err, BITMILL_ERROR_INPUT, "%s: expected a JSON object in { }, found a list", input.path);
        bm_json_free(*json);
        *json = NULL;
    }
    bm_text_free(&text);
    bm_text_free(&repeated);
    bm_input_close(&input);
    return *json != NULL;
}

bm_store *bm_store_open_with(const char *path, bm_store_options options, bm_observer *observer, bm_error *err) {
    bm_store *store = bm_allocate_zeroed(1, sizeof *store, err);
    if (!store)
        return NULL;
    bm_opening opening = {store, options.tolerant, observer};
    store->tolerant = options.tolerant;
    store->container = options.container;
    store->path = bm_arena_copy(&store->arena, path, err);
    bool ok =
        store->path && bm_place_open(&store->place, path, observer, err) && is_finished(&store->place, err) &&
        (options.container || store->place.wanted || (store->place.only && BM_CONTAINER_GGUF.detect(store)) ||
         load_json(store, "config.json", &store->config, observer, err)) &&
        read_tensors(&opening, err) &&
        (store->tensors.count || options.tolerant || bm_fail(err, BITMILL_ERROR_INPUT, "%s: holds no tensors", path)) &&
        (!store->place.repository || bm_settle_hub_store(store, &options, err));
    if (!ok) {
        bm_store_close(store);
        return NULL;
    }
    store->folder = store->place.folder;
    if (!options.tolerant)
        warn_of_flaws(store, observer);
    bm_trim_memory();
    return store;
}

bm_store *bm_store_open(const char *path, bm_observer *observer, bm_error *err) {
    return bm_store_open_with(path, (bm_store_options){0}, observer, err);
}

void bm_store_close(bm_store *store) {
    if (!store)
        return;
    bm_stop_streaming(store);
    bm_overlay_free(store->overlay);
    bm_pruning_free(store->pruning);
    for (size_t i = 0; i < store->files.count; i++)
        bm_input_close(&store->files.items[i]);
    free(store->files.items);
    free(store->tensors.items);
    bm_map_free(&store->by_name);
    bm_json_free(store->config);
    bm_metadata_free(&store->metadata);
    bm_place_close(&store->place);
    bm_arena_free(&store->arena);
    free(store);
}

const bm_tensor *bm_store_find(const bm_store *store, const char *name) {
    int64_t position = bm_map_get(&store->by_name, name);
    return position < 0 ? NULL : &store->tensors.items[position];
}

bool bm_store_forget(bm_store *store, const bm_tensor *tensor, bm_error *err) {
    store->tensors.items[tensor - store->tensors.items] = store->tensors.items[store->tensors.count - 1];
    store->tensors.count--;
    return bm_store_reindex(store, err);
}

bool bm_store_reindex(bm_store *store, bm_error *err) {
    bm_map_free(&store->by_name);
    store->by_name = (bm_map){0};
    return bm_opening_sort(&(bm_opening){.store = store}, err);
}

const char *bm_store_file_of(const bm_store *store, const bm_tensor *tensor) {
    return store->files.items[tensor->file].path;
}

static bool read_stored(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                        bm_error *err) {
    const bm_input *file = &store->files.items[tensor->file];
    if (bm_tensor_is_decoded(tensor)) {
        int64_t size = bm_dtype_bytes(tensor->dtype);
        return store->overlay->decode(store->overlay, tensor, offset / size, bytes / size, data, err);
    }
    bool ok = true;
    for (int64_t done = 0, run = bytes; ok && done < bytes; done += run, run = bytes - done) {
        int64_t at = bm_tensor_locate(tensor, offset + done, &run);
        ok = file->remote && store->ahead ? bm_read_ahead_read(store->ahead, file, at, (char *)data + done, run, err)
                                          : bm_input_read(file, at, (char *)data + done, run, err);
    }
    return ok;
}

static bool read_merged(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                        bm_error *err) {
    const bm_change *change = bm_overlay_change(store, tensor);
    return (change && change->replacement ? bm_overlay_replace : read_stored)(store, tensor, offset, data, bytes,
                                                                              err) &&
           (!change || bm_overlay_update(store, tensor, offset, data, bytes, err));
}

bool bm_store_read(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                   bm_error *err) {
    if (offset < 0 || bytes < 0 || offset > tensor->bytes - bytes)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: tensor %s has %s bytes, too few for %s at offset %s",
                       bm_store_file_of(store, tensor), tensor->name, bm_show_count(tensor->bytes).text,
                       bm_show_count(bytes).text, bm_show_count(offset).text);
    return store->pruning ? bm_pruning_read(store, tensor, offset, data, bytes, read_merged, err)
                          : read_merged(store, tensor, offset, data, bytes, err);
}

bool bm_store_has_file(const bm_store *store, const char *name) {
    return bm_place_has(bm_store_place_of(store, name), name) && !bm_store_hides(store, name);
}

bool bm_store_load_text(const bm_store *store, const char *name, int64_t limit, bm_text *text, bm_error *err) {
    bm_input input = {0};
    bool ok = bm_input_open(&input, bm_store_place_of(store, name), name, err) &&
              bm_input_read_text(&input, limit, text, err);
    bm_input_close(&input);
    return ok;
}

bool bm_store_load_json(const bm_store *store, const char *name, bm_json **json, bm_error *err) {
    return load_json(store, name, json, NULL, err);
}

int64_t bm_store_bytes(const bm_store *store) {
    int64_t bytes = 0;
    for (size_t i = 0; i < store->files.count; i++)
        bytes += store->files.items[i].size;
    return bytes;
}
