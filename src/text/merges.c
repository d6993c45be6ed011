#include "text/merges.h"

#include "base/quantity.h"

#include <stdlib.h>

enum { NONE = -1, LONGEST_WORD = 1 << 21 }; /* in tokens before merging; its scratch takes 56 MiB */

/* A token that still stands, by position in the word. */
struct bm_link {
    int32_t previous, next;
    int32_t rank; /* of the rule that joins it to the next one */
};

bool bm_merges_add(bm_merges *merges, int32_t left, int32_t right, int32_t merged, bm_error *err) {
    struct bm_merge *rule = BM_PUSH(&merges->rules, err);
    if (rule)
        *rule = (struct bm_merge){left, right, merged};
    return rule != NULL;
}

static int32_t *find(const bm_merges *merges, int32_t left, int32_t right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    for (size_t at = (size_t)(pair * 0x9E3779B97F4A7C15U >> 32);; at++) {
        int32_t *slot = &merges->slots[at & (merges->slot_count - 1)];
        if (!*slot || (merges->rules.items[*slot - 1].left == left && merges->rules.items[*slot - 1].right == right))
            return slot;
    }
}

bool bm_merges_index(bm_merges *merges, bm_error *err) {
    for (merges->slot_count = 2; merges->slot_count < 2 * merges->rules.count;)
        merges->slot_count *= 2;
    merges->slots = bm_allocate_zeroed((int64_t)merges->slot_count, sizeof *merges->slots, err);
    if (!merges->slots)
        return false;
    for (size_t rank = 0; rank < merges->rules.count; rank++) /* a pair listed twice keeps its later rank */
        *find(merges, merges->rules.items[rank].left, merges->rules.items[rank].right) = (int32_t)rank + 1;
    return true;
}

static void enqueue(bm_merges *merges, uint64_t entry) {
    size_t at = merges->queued++;
    for (; at && merges->queue[(at - 1) / 2] > entry; at = (at - 1) / 2)
        merges->queue[at] = merges->queue[(at - 1) / 2];
    merges->queue[at] = entry;
}

static uint64_t dequeue(bm_merges *merges) {
    uint64_t *queue = merges->queue, least = queue[0], last = queue[--merges->queued];
    size_t at = 0;
    for (size_t child = 1; child < merges->queued; at = child, child = 2 * child + 1) {
        child += child + 1 < merges->queued && queue[child + 1] < queue[child];
        if (last <= queue[child])
            break;
        queue[at] = queue[child];
    }
    queue[at] = last;
    return least;
}

static int32_t turn_of(const bm_merges *merges, int32_t rank) {
    return merges->by_token && rank != NONE ? merges->rules.items[rank].merged : rank;
}

/* Looks up the pair that starts at `position`. Entries queued for it earlier no longer match its turn. */
static void rank_pair(bm_merges *merges, const int32_t *ids, int32_t position) {
    struct bm_link *link = &merges->links[position];
    link->rank = link->next == NONE ? NONE : *find(merges, ids[position], ids[link->next]) - 1;
    if (link->rank != NONE)
        enqueue(merges, (uint64_t)turn_of(merges, link->rank) << 32 | (uint32_t)position);
}

static void join_pair(bm_merges *merges, int32_t *ids, int32_t position) {
    struct bm_link *left = &merges->links[position], *right = &merges->links[left->next];
    ids[position] = merges->rules.items[left->rank].merged;
    right->rank = NONE;
    left->next = right->next;
    if (left->next != NONE)
        merges->links[left->next].previous = position;
    if (left->previous != NONE)
        rank_pair(merges, ids, left->previous);
    rank_pair(merges, ids, position);
}

static bool reserve(bm_merges *merges, size_t count, bm_error *err) {
    if (count <= merges->capacity)
        return true;
    if (count > LONGEST_WORD)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "one word is %s characters long, over the limit of %s; remove it from the text",
                       bm_show_count((int64_t)count).text, bm_show_count(LONGEST_WORD).text);
    free(merges->links);
    free(merges->queue);
    merges->links = bm_allocate((int64_t)count, sizeof *merges->links, err);
    merges->queue = bm_allocate(2 * (int64_t)count, sizeof *merges->queue, err); /* a join takes one and adds two */
    merges->capacity = merges->links && merges->queue ? count : 0;
    return merges->capacity != 0;
}

bool bm_merges_apply(bm_merges *merges, bm_tokens *tokens, size_t start, bm_error *err) {
    if (tokens->count - start < 2)
        return true;
    if (!reserve(merges, tokens->count - start, err))
        return false;
    int32_t *ids = tokens->items + start, count = (int32_t)(tokens->count - start);
    for (int32_t i = 0; i < count; i++) {
        merges->links[i] = (struct bm_link){.previous = i - 1, .next = i + 1 < count ? i + 1 : NONE};
        rank_pair(merges, ids, i);
    }
    while (merges->queued) {
        uint64_t entry = dequeue(merges);
        int32_t position = (int32_t)(entry & UINT32_MAX);
        if (turn_of(merges, merges->links[position].rank) == (int32_t)(entry >> 32))
            join_pair(merges, ids, position);
    }
    tokens->count = start;
    for (int32_t i = 0; i != NONE; i = merges->links[i].next)
        tokens->items[tokens->count++] = ids[i];
    return true;
}

void bm_merges_free(bm_merges *merges) {
    free(merges->rules.items);
    free(merges->slots);
    free(merges->links);
    free(merges->queue);
    *merges = (bm_merges){0};
}
