/* What a store does beyond the usual when its model is on a hub. */
#include "store/opening.h"

#include "base/sizes.h"
#include "store/download.h"
#include "store/file_kinds.h"
#include "store/hub/repository.h"
#include "store/overlay.h"
#include "store/pruning.h"
#include "store/snapshot.h"

#include <stdlib.h>

static const int64_t DOWNLOAD_MEMORY = 128 * BM_MIB;

bool bm_store_is_remote(const bm_store *store) {
    for (size_t i = 0; i < store->files.count; i++)
        if (store->files.items[i].remote)
            return true;
    return false;
}

static bool add_stretch(const bm_store *store, const bm_tensor *tensor, int64_t offset, int64_t bytes,
                        bm_stretches *stretches, bm_error *err) {
    const bm_input *file = &store->files.items[tensor->file];
    bm_stretch *last = stretches->count ? &stretches->items[stretches->count - 1] : NULL;
    if (tensor->row_order && bytes) { /* any rows lie all over their period */
        int64_t period = tensor->row_order->period;
        int64_t head = period ? tensor->bytes / tensor->shape[0] * period : tensor->bytes;
        bytes = bm_round_up(offset + bytes, head) - bm_round_down(offset, head);
        offset = bm_round_down(offset, head);
    }
    int64_t start = tensor->offset + offset;
    const bm_change *change = bm_overlay_change(store, tensor);
    if ((!file->remote && bm_store_is_remote(store)) || !bytes || (change && change->replacement))
        return true;
    /* What goes on from the last stretch joins it, so that small tensors share a request. */
    if (last && last->input == file && start >= last->offset && start <= last->offset + last->bytes) {
        last->bytes = bm_max(last->bytes, start + bytes - last->offset);
        return true;
    }
    last = BM_PUSH(stretches, err);
    if (last)
        *last = (bm_stretch){file, start, bytes};
    return last != NULL;
}

bool bm_store_add_stretch(const bm_store *store, const bm_tensor *tensor, int64_t offset, int64_t bytes,
                          bm_stretches *stretches, bm_error *err) {
    for (int64_t done = 0, run = bytes; done < bytes; done += run, run = bytes - done) {
        int64_t at = offset + done;
        const bm_tensor *whole = bm_pruning_locate(store, tensor, &at, &run);
        if (!add_stretch(store, whole, at, run, stretches, err))
            return false;
    }
    return true;
}

bool bm_store_expect(bm_store *store, const bm_stretches *stretches, bm_read_ahead_shape shape, bm_error *err) {
    bm_read_ahead_free(store->ahead);
    store->ahead = NULL;
    if (!stretches->count || !bm_store_is_remote(store))
        return true;
    bm_client_limit(store->place.repository->client, shape.fetchers);
    store->ahead = bm_read_ahead_new(stretches->items, stretches->count, shape, err);
    return store->ahead != NULL;
}

void bm_stop_streaming(bm_store *store) {
    if (store->ahead)
        bm_client_stop(store->place.repository->client);
    bm_read_ahead_free(store->ahead);
    store->ahead = NULL;
}

/* The weights, and all else that makes the snapshot serve offline. */
static bool list_downloads(const bm_store *store, bm_arena *arena, bm_names *names, bm_error *err) {
    const bm_names *top = &store->place.names;
    bool alone = store->container->self_describing, ok = alone || bm_store_side_files(store, arena, names, err);
    for (size_t i = 0; ok && i < top->count + store->files.count; i++) {
        const char *name = i < top->count ? top->items[i] : store->files.items[i - top->count].name;
        if (i >= top->count || (alone ? bm_file_kind_of(name) == BM_FILE_ABOUT
                                      : !bm_names_has(names, name) && bm_ends_with(name, ".json")))
            ok = bm_names_add(names, name, err);
    }
    return ok;
}

static bool download(bm_store *store, int64_t cap, bm_error *err) {
    bm_arena arena = {0};
    bm_names names = {0};
    bool ok = list_downloads(store, &arena, &names, err) &&
              bm_download(&store->place, &names, cap ? bm_min(cap / 4, DOWNLOAD_MEMORY) : DOWNLOAD_MEMORY, err);
    if (ok)
        bm_snapshot_record(&store->place, &names);
    for (size_t i = 0; ok && i < store->files.count; i++) {
        bm_input cached, *file = &store->files.items[i];
        ok = bm_input_open(&cached, &store->place, file->name, err);
        if (ok) {
            bm_input_close(file);
            *file = cached;
        }
    }
    free(names.items);
    bm_arena_free(&arena);
    return ok;
}

bool bm_store_download(bm_store *store, int64_t memory, bm_error *err) {
    return !bm_store_is_remote(store) || download(store, memory, err);
}

bool bm_settle_hub_store(bm_store *store, const bm_store_options *options, bm_error *err) {
    bm_client *client = store->place.repository->client;
    if (!client) {
        bm_snapshot_warn(store);
        return true;
    }
    if (options->download && !download(store, options->memory, err))
        return false;
    bm_client_limit(client, 2); /* until bm_store_expect says what memory there is for more */
    return true;
}
