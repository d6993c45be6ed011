/* Allocation. Bulk buffers come from bm_allocate; the many small things that share a lifetime, from an arena.
 * All of it counts against the job's cap: see cap.h. */
#pragma once

#include "base/error.h"

#include <stdint.h>

/* `count` items, not initialised, aligned to 64 bytes, with 64 readable bytes after them. Release with free(). */
void *bm_allocate(int64_t count, size_t item_size, bm_error *err);
void *bm_allocate_zeroed(int64_t count, size_t item_size, bm_error *err);

/* realloc, for a block of which `used` bytes are filled. The caller takes the rest from the cap as it fills them. */
void *bm_reallocate(void *memory, size_t used, size_t bytes);

/* Scratch memory that only grows. Zero-initialise, release with free(buffer.data). */
typedef struct bm_buffer {
    void *data;
    int64_t bytes;
} bm_buffer;

/* At least `bytes`, as from bm_allocate. Growing loses the contents. */
void *bm_buffer_reserve(bm_buffer *buffer, int64_t bytes, bm_error *err);

/* Zero-initialise to start. Not thread-safe. */
typedef struct bm_arena {
    struct bm_arena_block *blocks;
} bm_arena;

/* Zeroed, and valid until the arena is freed. */
void *bm_arena_allocate(bm_arena *arena, size_t count, size_t item_size, bm_error *err);
char *bm_arena_copy(bm_arena *arena, const char *text, bm_error *err);
char *bm_arena_copy_prefix(bm_arena *arena, const char *text, size_t length, bm_error *err);
char *bm_arena_format(bm_arena *arena, bm_error *err, const char *format, ...) BM_PRINTF(3);
void bm_arena_free(bm_arena *arena);

/* A growing array: zero-initialise, release with free(list.items). A push may move the items. */
#define BM_LIST(type)    \
    struct {             \
        type *items;     \
        size_t count;    \
        size_t capacity; \
    }

/* Appends a zeroed item and gives its address, or NULL. */
#define BM_PUSH(list, err)                                                                      \
    (bm_list_grow(&(list)->items, (list)->count, &(list)->capacity, sizeof *(list)->items, err) \
         ? &(list)->items[(list)->count++]                                                      \
         : NULL)

bool bm_list_grow(void *items_address, size_t count, size_t *capacity, size_t item_size, bm_error *err);
