/* Sorting. An empty list has no items, and qsort may not be given NULL even then. */
#pragma once

#include "base/cap.h"

#include <stdlib.h>

static inline void bm_sort(void *items, size_t count, size_t item_size, int (*compare)(const void *, const void *)) {
    if (count)
        qsort(items, count, item_size, compare);
}

/* For lists as long as a model's tensors: glibc's qsort takes scratch memory of up to 32 bytes an item. */
static inline bool bm_sort_under_cap(void *items, size_t count, size_t item_size,
                                     int (*compare)(const void *, const void *), bm_error *err) {
    if (!bm_cap_take(count * (item_size > 32 ? 2 * sizeof(void *) : item_size)))
        return bm_fail_memory(err);
    bm_sort(items, count, item_size, compare);
    return true;
}
