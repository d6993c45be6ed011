#include "engine/prefetch.h"

#include "base/sizes.h"
#include "source/stretches.h"

#include <stdlib.h>

enum { BLOCK_BYTES = 256 * 1024, STACK_BYTES = 256 * 1024, LEAST_FLOATS = 1 << 24, MOST_AHEAD_BYTES = 1 << 30 };

/* An operand, in the order of a forward pass. */
typedef struct {
    const bm_operand *operand;
    int32_t stage;   /* the head's is one past the last */
    int64_t read_at; /* the `clock` when either side last began to read it; negative if neither has */
} entry;

struct bm_prefetch {
    const bm_store *store;
    entry *entries;
    int64_t count;
    int64_t *places; /* by operand: 1 + that in `entries`, or 0 */
    int64_t *starts; /* by stage, and two more: its first entry */
    int64_t ahead;   /* bytes that it reads ahead. Four times as many are taken to stay in the page cache */
    char *block;

    pthread_t thread;
    pthread_mutex_t lock; /* guards `read_at`, and what follows */
    pthread_cond_t moved;
    int64_t clock;  /* bytes read so far that were not in the cache */
    int64_t latest; /* the entry that the pass has come to, or -1 */
    bool backward;
    atomic_bool stopping;
};

/* Nearly: it serves only to pace the reading. */
static int64_t bytes_of(const entry *e) {
    return 2 * bm_operand_floats(e->operand);
}

/* Gives whether the entry needed reading. */
static bool mark(bm_prefetch *p, entry *e) {
    if (e->read_at >= 0 && p->clock - e->read_at <= 4 * p->ahead)
        return false;
    e->read_at = p->clock;
    p->clock += bytes_of(e);
    return true;
}

/* Going backward, each stage first runs forward again. */
static int64_t after(const bm_prefetch *p, int64_t at) {
    const int32_t stage = p->entries[at].stage;
    if (!p->backward || at + 1 < p->starts[stage + 1])
        return at + 1;
    return p->starts[stage] ? p->starts[p->entries[p->starts[stage] - 1].stage] : p->count;
}

static const bm_operand *next_to_read(bm_prefetch *p) {
    int64_t bytes = 0;
    for (int64_t at = p->latest < 0 ? p->count : after(p, p->latest); at < p->count && bytes < p->ahead;
         at = after(p, at)) {
        if (mark(p, &p->entries[at]))
            return p->entries[at].operand;
        bytes += bytes_of(&p->entries[at]);
    }
    return NULL;
}

static void read_through(bm_prefetch *p, const bm_operand *operand, bm_stretches *stretches) {
    bm_error ignored;
    stretches->count = 0;
    bool ok = bm_matrix_add_stretches(p->store, &operand->matrix, stretches, &ignored);
    for (const bm_stretch *s = stretches->items; ok && s && s < stretches->items + stretches->count; s++)
        for (int64_t at = 0; ok && at < s->bytes && !atomic_load(&p->stopping); at += BLOCK_BYTES)
            ok = bm_input_read(s->input, s->offset + at, p->block, bm_min(BLOCK_BYTES, s->bytes - at), &ignored);
}

static void *serve(void *context) {
    bm_prefetch *p = context;
    bm_stretches stretches = {0};
    pthread_mutex_lock(&p->lock);
    while (!atomic_load(&p->stopping)) {
        const bm_operand *operand = next_to_read(p);
        if (!operand) {
            pthread_cond_wait(&p->moved, &p->lock);
            continue;
        }
        pthread_mutex_unlock(&p->lock);
        read_through(p, operand, &stretches);
        pthread_mutex_lock(&p->lock);
    }
    pthread_mutex_unlock(&p->lock);
    free(stretches.items);
    return NULL;
}

void bm_prefetch_follow(bm_prefetch *p, const bm_operand *operand, bool backward) {
    const int64_t at = p ? p->places[operand->id] - 1 : -1;
    if (at < 0)
        return;
    pthread_mutex_lock(&p->lock);
    mark(p, &p->entries[at]);
    p->latest = at;
    p->backward = backward;
    pthread_cond_signal(&p->moved);
    pthread_mutex_unlock(&p->lock);
}

/* ---- Starting and stopping ---- */

static void add(bm_prefetch *p, const bm_operand *operand, int32_t stage) {
    if (!operand || p->places[operand->id])
        return;
    p->entries[p->count++] = (entry){operand, stage, -1};
    p->places[operand->id] = p->count;
}

static void list_operands(bm_prefetch *p, const bm_network *network) {
    for (int32_t s = 0; s < network->stage_count; s++) {
        const bm_stage *stage = &network->stages[s];
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++) {
            for (int i = 0; i < BM_STEP_CONSTANTS; i++)
                add(p, step->constants[i], s);
            for (int64_t i = 0; i < bm_step_projections(step) * bm_max(step->experts, 1); i++) {
                add(p, step->linears[i].matrix, s);
                add(p, step->linears[i].bias, s);
            }
        }
        p->starts[s + 1] = p->count;
    }
    for (int64_t i = 0; i < network->head_slices; i++)
        add(p, network->head[i], network->stage_count);
    p->starts[network->stage_count + 1] = p->count;
}

int64_t bm_prefetch_bytes(const bm_network *network) {
    if (network->floats < LEAST_FLOATS || bm_store_is_remote(network->source->store))
        return 0;
    return BLOCK_BYTES + STACK_BYTES + network->operand_count * (int64_t)(sizeof(entry) + sizeof(int64_t));
}

static void release(bm_prefetch *p) {
    pthread_cond_destroy(&p->moved);
    pthread_mutex_destroy(&p->lock);
    free(p->entries);
    free(p->places);
    free(p->starts);
    free(p->block);
    free(p);
}

/* A container's limit counts the page cache too, so it keeps to a share of the cap. */
bool bm_prefetch_start(bm_prefetch **prefetch, const bm_network *network, const bm_machine *machine, bm_error *err) {
    *prefetch = NULL;
    if (!bm_prefetch_bytes(network))
        return true;
    bm_prefetch *p = bm_allocate(1, sizeof *p, err);
    if (!p)
        return false;
    *p = (bm_prefetch){network->source->store, .ahead = bm_min(machine->memory / 4, MOST_AHEAD_BYTES), .latest = -1};
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->moved, NULL);
    bool ok = (p->entries = bm_allocate(network->operand_count, sizeof *p->entries, err)) &&
              (p->places = bm_allocate_zeroed(network->operand_count, sizeof *p->places, err)) &&
              (p->starts = bm_allocate_zeroed(network->stage_count + 2, sizeof *p->starts, err)) &&
              (p->block = bm_allocate(BLOCK_BYTES, 1, err));
    if (ok)
        list_operands(p, network);
    const int cause = ok ? pthread_create(&p->thread, NULL, serve, p) : 0;
    ok = ok && (!cause || bm_fail_system(err, cause, "cannot start a thread to read ahead with"));
    if (ok)
        *prefetch = p;
    else
        release(p);
    return ok;
}

void bm_prefetch_stop(bm_prefetch *p) {
    if (!p)
        return;
    pthread_mutex_lock(&p->lock);
    atomic_store(&p->stopping, true);
    pthread_cond_signal(&p->moved);
    pthread_mutex_unlock(&p->lock);
    pthread_join(p->thread, NULL);
    release(p);
}
