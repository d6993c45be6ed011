#include "base/memory.h"

#include "base/cap.h"
#include "base/pool.h"
#include "base/sizes.h"
#include "base/system.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Builds for testing set it to 1, so that each item has its own bounds and can fail by itself. */
#ifndef BM_ARENA_BLOCK_BYTES
#define BM_ARENA_BLOCK_BYTES (64 * 1024)
#endif

enum { CACHE_LINE = 64, SMALLEST_PAGE = 4096, TOUCHED_BYTES = 4 << 20, BLOCK_BYTES = BM_ARENA_BLOCK_BYTES };

struct bm_arena_block {
    struct bm_arena_block *next;
    size_t used, size;
    alignas(max_align_t) unsigned char data[];
};

static void *out_of_memory(bm_error *err) {
    bm_fail_memory(err);
    return NULL;
}

/* Makes fresh pages resident, so that the cap's next look sees them. */
static void *touch(void *memory, size_t bytes) {
    for (size_t at = 0; at < bytes; at += SMALLEST_PAGE)
        ((volatile char *)memory)[at] = 0;
    return memory;
}

static void touch_part(void *memory, int64_t first, int64_t end) {
    touch((char *)memory + first, (size_t)(end - first));
}

void *bm_allocate_with(bm_pool *pool, int64_t bytes, bm_error *err) {
    void *memory = NULL;
    if (bytes < 0 || !bm_checked_add(bytes, CACHE_LINE, &bytes) || !bm_cap_take((size_t)bytes) ||
        posix_memalign(&memory, CACHE_LINE, (size_t)bytes) != 0)
        return out_of_memory(err);
    bm_advise_huge_pages(memory, bytes);
    bm_pool_share(pool, bytes, TOUCHED_BYTES, touch_part, memory);
    return memory;
}

void *bm_allocate(int64_t count, size_t item_size, bm_error *err) {
    int64_t bytes = 0;
    return count >= 0 && bm_checked_multiply(count, (int64_t)item_size, &bytes) ? bm_allocate_with(NULL, bytes, err)
                                                                                : out_of_memory(err);
}

void *bm_allocate_zeroed(int64_t count, size_t item_size, bm_error *err) {
    void *memory = bm_allocate(count, item_size, err);
    return memory ? memset(memory, 0, (size_t)count * item_size) : NULL;
}

static struct bm_arena_block *block_with_room(bm_arena *arena, size_t bytes) {
    struct bm_arena_block *current = arena->blocks;
    if (current && current->size - current->used >= bytes)
        return current;
    size_t size = bytes > BLOCK_BYTES ? bytes : BLOCK_BYTES;
    struct bm_arena_block *block = bm_cap_take(sizeof *block + size) ? calloc(1, sizeof *block + size) : NULL;
    if (!block)
        return NULL;
    touch(block->data, size);
    block->size = size;
    /* A block made for one large item goes behind the current one, which still has room for small ones. */
    struct bm_arena_block **link = current && bytes >= BLOCK_BYTES ? &current->next : &arena->blocks;
    block->next = *link;
    *link = block;
    return block;
}

void *bm_buffer_reserve(bm_buffer *buffer, int64_t bytes, bm_error *err) {
    if (!buffer->data || bytes > buffer->bytes) {
        free(buffer->data);
        buffer->data = bm_allocate(bytes, 1, err);
        buffer->bytes = bytes;
    }
    return buffer->data;
}

void *bm_arena_allocate(bm_arena *arena, size_t count, size_t item_size, bm_error *err) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, item_size, &bytes) || bytes > SIZE_MAX / 4)
        return out_of_memory(err);
    bytes = (size_t)bm_round_up((int64_t)bytes, alignof(max_align_t));
    struct bm_arena_block *block = block_with_room(arena, bytes);
    if (!block)
        return out_of_memory(err);
    block->used += bytes;
    return block->data + block->used - bytes;
}

char *bm_arena_copy_prefix(bm_arena *arena, const char *text, size_t length, bm_error *err) {
    char *copy = bm_arena_allocate(arena, length + 1, 1, err);
    return copy ? memcpy(copy, text, length) : NULL;
}

char *bm_arena_copy(bm_arena *arena, const char *text, bm_error *err) {
    return bm_arena_copy_prefix(arena, text, strlen(text), err);
}

char *bm_arena_format(bm_arena *arena, bm_error *err, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? out_of_memory(err) : bm_arena_allocate(arena, (size_t)length + 1, 1, err);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
    return text;
}

void bm_arena_free(bm_arena *arena) {
    while (arena->blocks) {
        struct bm_arena_block *next = arena->blocks->next;
        free(arena->blocks);
        arena->blocks = next;
    }
}

void *bm_reallocate(void *memory, size_t used, size_t bytes) {
    enum { LARGEST_COPIED = 32 << 20 }; /* the system moves larger blocks by their pages */
    return bm_cap_take(used < LARGEST_COPIED ? used : LARGEST_COPIED) ? realloc(memory, bytes) : NULL;
}

bool bm_list_grow(void *items_address, size_t count, size_t *capacity, size_t item_size, bm_error *err) {
    char *items = NULL;
    memcpy(&items, items_address, sizeof items);
    if (count == *capacity) {
        size_t larger = count + count / 2 + 16;
        items = larger <= SIZE_MAX / item_size ? bm_reallocate(items, count * item_size, larger * item_size) : NULL;
        if (!items)
            return bm_fail_memory(err);
        memcpy(items_address, &items, sizeof items);
        *capacity = larger;
    }
    if (!bm_cap_take(item_size))
        return bm_fail_memory(err);
    memset(items + count * item_size, 0, item_size);
    return true;
}
