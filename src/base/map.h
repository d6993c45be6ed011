/* A hash table from names to numbers, usually positions in a list. Zero-initialise. It borrows its keys. */
#pragma once

#include "base/error.h"

typedef struct bm_map {
    struct bm_map_slot *slots;
    size_t count, capacity;
} bm_map;

/* Adds or replaces. `value` is not negative. */
bool bm_map_put(bm_map *map, const char *key, int64_t value, bm_error *err);

/* -1 when absent. */
int64_t bm_map_get(const bm_map *map, const char *key);

/* Looks up the first `length` bytes of `key`. */
int64_t bm_map_get_prefix(const bm_map *map, const char *key, size_t length);

void bm_map_free(bm_map *map);
