#include "output/copies.h"

#include "base/sizes.h"
#include "output/folder.h"
#include "plan/parts.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

/* A hash is made of blocks of this size, so it belongs to the journal's format. */
enum { BLOCK_BYTES = 256 * 1024 };

bool bm_copy_identify(const bm_store *store, bm_copy *copy, bm_error *err) {
    *copy = (bm_copy){.place = 1, .state = 1, .stamp = 1};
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
        const int64_t modified[] = {status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
        const int64_t stamp[] = {(int64_t)status.st_ino, status.st_ctim.tv_sec, status.st_ctim.tv_nsec, modified[0],
                                 modified[1]};
        copy->state = XXH3_64bits_withSeed(modified, sizeof modified, copy->state);
        copy->stamp = XXH3_64bits_withSeed(stamp, sizeof stamp, copy->stamp);
    }
    return ok;
}

typedef struct hashing {
    const bm_store *store;
    bm_observer *observer;
    const bool *chosen; /* by position in the store's tensors; NULL for all */
    char *blocks;       /* [workers, BLOCK_BYTES] */
    atomic_uint_fast64_t sum;
} hashing;

static bool hash_tensor(void *context, int64_t index, int worker, bm_error *err) {
    hashing *work = context;
    const bm_tensor *tensor = &work->store->tensors.items[index];
    if (work->chosen && !work->chosen[index])
        return true;
    char *block = work->blocks + (int64_t)worker * BLOCK_BYTES;
    uint64_t hash = XXH3_64bits(tensor->name, strlen(tensor->name));
    for (int64_t done = 0; done < tensor->bytes; done += BLOCK_BYTES) {
        int64_t bytes = bm_min(BLOCK_BYTES, tensor->bytes - done);
        if (!bm_store_read(work->store, tensor, done, block, bytes, err) ||
            !bm_progress_add(work->observer, bytes, err))
            return false;
        hash = XXH3_64bits_withSeed(block, (size_t)bytes, hash);
    }
    atomic_fetch_add(&work->sum, hash);
    return true;
}

static bool hash_tensors(const bm_store *store, const bool *chosen, const bm_machine *machine, uint64_t *content,
                         bm_error *err) {
    *content = 1;
    if (store->place.commit)
        return true;
    int workers = (int)bm_max(1, bm_min(bm_pool_size(machine->pool), bm_machine_room(machine) / BLOCK_BYTES));
    hashing work = {store, machine->observer, chosen, .blocks = bm_allocate(workers, BLOCK_BYTES, err)};
    int64_t bytes = 0;
    for (size_t i = 0; i < store->tensors.count; i++)
        bytes += !chosen || chosen[i] ? store->tensors.items[i].bytes : 0;
    bm_progress_start(machine->observer, "hashing the source", "bytes", bytes);
    bool ok =
        work.blocks && bm_pool_run_on(machine->pool, workers, (int64_t)store->tensors.count, hash_tensor, &work, err);
    *content = ok ? atomic_load(&work.sum) | 1 : 0;
    free(work.blocks);
    return ok;
}

bool bm_copy_hash_all(const bm_store *store, const bm_machine *machine, uint64_t *content, bm_error *err) {
    return hash_tensors(store, NULL, machine, content, err);
}

static void choose_under(const bm_store *store, const bm_matrix *matrix, bool *chosen) {
    for (int part = 0; matrix->stored && part < matrix->stored->encoding.part_count; part++)
        chosen[matrix->stored->parts[part] - store->tensors.items] = true;
    for (int32_t i = 0; !matrix->stored && i < matrix->piece_count; i++)
        choose_under(store, &matrix->pieces[i], chosen);
}

bool bm_copy_hash_part(const bm_plan *plan, int part, int parts, const bm_machine *machine, uint64_t *content,
                       bm_error *err) {
    const bm_store *store = plan->source->store;
    const bm_item *first = plan->items.items, *end = first + plan->items.count;
    bool *chosen = bm_allocate_zeroed((int64_t)(store->tensors.count + plan->items.count), sizeof *chosen, err);
    if (!chosen)
        return false;
    bool *leads = chosen + store->tensors.count; /* by item: the part has rows of one that it leads */
    bm_interval rows = bm_rows_of_part(plan, part, parts);
    int64_t row = 0;
    for (const bm_item *item = first; item < end; row += bm_item_rows(item++))
        leads[item->leader] |= row < rows.end && row + bm_item_rows(item) > rows.first;
    for (const bm_item *item = first; item < end; item++)
        for (int64_t slab = 0; leads[item->leader] && slab < item->slab_count; slab++)
            choose_under(store, &item->slabs[slab], chosen);
    bool ok = hash_tensors(store, chosen, machine, content, err);
    free(chosen);
    return ok;
}
