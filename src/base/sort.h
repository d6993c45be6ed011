/* Sorting. An empty list has no items, and qsort may not be given NULL even then. */
#pragma once

#include <stdlib.h>

static inline void bm_sort(void *items, size_t count, size_t item_size, int (*compare)(const void *, const void *)) {
    if (count)
        qsort(items, count, item_size, compare);
}
