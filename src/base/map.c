#include "base/map.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct bm_map_slot {
    const char *key; /* NULL in a free slot */
    int64_t value;
};

/* The key's slot, or the free one where it belongs. The capacity is a power of two and never reached. */
static struct bm_map_slot *find(const bm_map *map, const char *key, size_t length) {
    for (size_t at = (size_t)XXH3_64bits(key, length);; at++) {
        struct bm_map_slot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->key || (strncmp(slot->key, key, length) == 0 && slot->key[length] == '\0'))
            return slot;
    }
}

static bool grow(bm_map *map, bm_error *err) {
    bm_map larger = {.count = map->count, .capacity = map->capacity ? map->capacity * 2 : 64};
    larger.slots = bm_allocate_zeroed((int64_t)larger.capacity, sizeof *larger.slots, err);
    if (!larger.slots)
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].key)
            *find(&larger, map->slots[i].key, strlen(map->slots[i].key)) = map->slots[i];
    free(map->slots);
    *map = larger;
    return true;
}

bool bm_map_put(bm_map *map, const char *key, int64_t value, bm_error *err) {
    if (map->count * 2 >= map->capacity && !grow(map, err))
        return false;
    struct bm_map_slot *slot = find(map, key, strlen(key));
    map->count += !slot->key;
    *slot = (struct bm_map_slot){key, value};
    return true;
}

int64_t bm_map_get_prefix(const bm_map *map, const char *key, size_t length) {
    const struct bm_map_slot *slot = map->count ? find(map, key, length) : NULL;
    return slot && slot->key ? slot->value : -1;
}

int64_t bm_map_get(const bm_map *map, const char *key) {
    return bm_map_get_prefix(map, key, strlen(key));
}

void bm_map_free(bm_map *map) {
    free(map->slots);
    *map = (bm_map){0};
}
