/* Reads every tensor of a model through the store, on several threads, and writes them one after another.
 *
 *     store_tool MODEL OUTPUT direct|download|expected|reversed|twice|late
 *
 * `expected` says first what it will read. The last three then read backwards, each tensor twice, or only the second
 * half of the tensors. */
#include "base/pool.h"
#include "base/sizes.h"
#include "store/store.h"

#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 3, TILE_BYTES = 100000 };

typedef struct {
    const bm_tensor *tensor;
    int64_t offset, target;
} tile;

typedef struct {
    bm_store *store;
    const char *mode;
    BM_LIST(tile) tiles;
    bm_stretches stretches;
    bm_file output;
} copy;

static bool copy_tile(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const copy *c = context;
    const tile *t = &c->tiles.items[bm_equal(c->mode, "reversed") ? (int64_t)c->tiles.count - 1 - index : index];
    char data[TILE_BYTES];
    int64_t bytes = bm_min(TILE_BYTES, t->tensor->bytes - t->offset);
    return bm_store_read(c->store, t->tensor, t->offset, data, bytes, err) &&
           bm_file_write(&c->output, t->target, data, bytes, err);
}

static bool plan(copy *c, bm_error *err) {
    const bm_tensors *tensors = &c->store->tensors;
    int64_t target = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const bm_tensor *tensor = &tensors->items[i];
        if (!bm_store_add_stretch(c->store, tensor, 0, tensor->bytes, &c->stretches, err))
            return false;
        int readings = bm_equal(c->mode, "late") ? i >= tensors->count / 2 : 1 + bm_equal(c->mode, "twice");
        for (int reading = 0; reading < readings; reading++) {
            for (int64_t offset = 0; offset < tensor->bytes; offset += TILE_BYTES) {
                tile *t = BM_PUSH(&c->tiles, err);
                if (!t)
                    return false;
                *t = (tile){tensor, offset, target + offset};
            }
        }
        target += readings ? tensor->bytes : 0;
    }
    return bm_equal(c->mode, "direct") ||
           bm_store_expect(c->store, &c->stretches, bm_read_ahead_shape_for(BM_LEAST_READ_AHEAD, 0, THREADS), err);
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    bm_error err;
    copy c = {.mode = argv[3]};
    bm_pool *pool = bm_pool_new(THREADS, &err);
    bm_store_options options = {.download = bm_equal(c.mode, "download"), .memory = 32 * BM_MIB};
    bool ok = pool && (c.store = bm_store_open_with(argv[1], options, NULL, &err)) && plan(&c, &err) &&
              bm_file_create(&c.output, argv[2], 0, &err) &&
              bm_pool_run(pool, (int64_t)c.tiles.count, copy_tile, &c, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    bm_file_close(&c.output);
    bm_store_close(c.store);
    bm_pool_free(pool);
    free(c.tiles.items);
    free(c.stretches.items);
    return !ok;
}
