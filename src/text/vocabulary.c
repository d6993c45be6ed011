#include "text/vocabulary.h"

#include <stdlib.h>
#include <xxhash.h>

struct bm_vocabulary_entry {
    uint32_t start, length; /* within `spellings`, which is smaller than the JSON that it came from */
    bool present;
};

bool bm_tokens_append(bm_tokens *tokens, int32_t id, bm_error *err) {
    int32_t *item = tokens->count < tokens->capacity ? &tokens->items[tokens->count++] : BM_PUSH(tokens, err);
    if (item)
        *item = id;
    return item != NULL;
}

bm_span bm_vocabulary_token(const bm_vocabulary *vocabulary, int32_t id) {
    if (id < 0 || (size_t)id >= vocabulary->entries.count || !vocabulary->entries.items[id].present)
        return (bm_span){0};
    const struct bm_vocabulary_entry *entry = &vocabulary->entries.items[id];
    return (bm_span){bm_text_string(&vocabulary->spellings) + entry->start, entry->length};
}

/* The token's slot, or the free one where it belongs. */
static int32_t *find(const bm_vocabulary *vocabulary, bm_span token) {
    for (size_t at = (size_t)XXH3_64bits(token.data, token.length);; at++) {
        int32_t *slot = &vocabulary->slots[at & (vocabulary->slot_count - 1)];
        if (!*slot)
            return slot;
        const struct bm_vocabulary_entry *entry = &vocabulary->entries.items[*slot - 1];
        if (bm_span_equal((bm_span){vocabulary->spellings.data + entry->start, entry->length}, token))
            return slot;
    }
}

int32_t bm_vocabulary_id(const bm_vocabulary *vocabulary, bm_span token) {
    return vocabulary->slots ? *find(vocabulary, token) - 1 : -1;
}

static bool grow(bm_vocabulary *vocabulary, bm_error *err) {
    size_t count = vocabulary->slot_count ? vocabulary->slot_count * 2 : 1024;
    int32_t *slots = bm_allocate_zeroed((int64_t)count, sizeof *slots, err);
    if (!slots)
        return false;
    free(vocabulary->slots);
    vocabulary->slots = slots;
    vocabulary->slot_count = count;
    for (int32_t id = 0; (size_t)id < vocabulary->entries.count; id++) {
        bm_span token = bm_vocabulary_token(vocabulary, id);
        if (token.data)
            *find(vocabulary, token) = id + 1;
    }
    return true;
}

bool bm_vocabulary_add(bm_vocabulary *vocabulary, bm_span token, int32_t id, bm_error *err) {
    if (vocabulary->token_count * 2 >= vocabulary->slot_count && !grow(vocabulary, err))
        return false;
    int32_t *slot = find(vocabulary, token);
    if (*slot)
        return bm_fail(err, BITMILL_ERROR_INPUT, "the token '%.*s' appears twice", (int)token.length, token.data);
    if (bm_vocabulary_token(vocabulary, id).data)
        return bm_fail(err, BITMILL_ERROR_INPUT, "two tokens have the id %d", id);
    while (vocabulary->entries.count <= (size_t)id) {
        const struct bm_vocabulary_entry *absent = BM_PUSH(&vocabulary->entries, err);
        if (!absent)
            return false;
    }
    uint32_t start = (uint32_t)vocabulary->spellings.length;
    bm_text_append_bytes(&vocabulary->spellings, token.data, token.length);
    if (!bm_text_check(&vocabulary->spellings, err))
        return false;
    vocabulary->entries.items[id] = (struct bm_vocabulary_entry){start, (uint32_t)token.length, true};
    vocabulary->token_count++;
    *slot = id + 1;
    return true;
}

void bm_vocabulary_free(bm_vocabulary *vocabulary) {
    bm_text_free(&vocabulary->spellings);
    free(vocabulary->entries.items);
    free(vocabulary->slots);
    *vocabulary = (bm_vocabulary){0};
}
