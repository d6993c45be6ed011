/* Small checkpoints for the store's tests. JSON is given with single quotes. */
#pragma once

#include "sandbox.h"
#include "store/safetensors.h"
#include "store/store.h"

static bm_error err;

static inline void append_json(bm_text *text, const char *json) {
    for (; *json; json++)
        bm_text_append_bytes(text, *json == '\'' ? "\"" : json, 1);
}

static inline void put_text(const char *path, bm_text *text) {
    put_bytes(path, text->data, text->length);
    bm_text_free(text);
}

static inline void put_json(const char *path, const char *json) {
    bm_text text = {0};
    append_json(&text, json);
    put_text(path, &text);
}

/* The data's bytes count up from 0. */
static inline void put_safetensors(const char *path, const char *header, size_t data_bytes) {
    bm_text text = {0};
    uint64_t length = strlen(header);
    bm_text_append_bytes(&text, &length, sizeof length);
    append_json(&text, header);
    for (size_t i = 0; i < data_bytes; i++)
        bm_text_repeat(&text, (char)i, 1);
    put_text(path, &text);
}

/* A tensor of four bytes for each of up to four space-separated names. */
static inline void put_shard(const char *path, const char *names) {
    char copy[1024], *rest = copy;
    snprintf(copy, sizeof copy, "%s", names);
    bm_tensor tensors[4];
    size_t count = 0;
    while (rest && count < 4)
        tensors[count++] = (bm_tensor){.name = strsep(&rest, " "), .dtype = BM_F32, .bytes = 4};
    bm_text text = {0};
    bm_safetensors_header(tensors, count, NULL, &text);
    bm_text_repeat(&text, 'x', 4 * count);
    put_text(path, &text);
}

static inline bm_store *opened(const char *path) {
    bm_store *store = bm_store_open(path, NULL, &err);
    if (!store) {
        fail_msg("%s", err.message);
        abort();
    }
    return store;
}

static inline void assert_refused(const char *path, const char *message) {
    if (bm_store_open(path, NULL, &err))
        fail_msg("opened, though expected to fail with '%s'", message);
    assert_contains(err.message, message);
}

/* Each expected name is followed by a space. */
static inline void assert_side_files(const bm_store *store, const char *expected) {
    bm_arena arena = {0};
    bm_names names = {0};
    bm_text joined = {0};
    assert_true(bm_store_side_files(store, &arena, &names, &err));
    for (size_t i = 0; i < names.count; i++)
        bm_text_format(&joined, "%s ", names.items[i]);
    assert_string_equal(bm_text_string(&joined), expected);
    bm_text_free(&joined);
    free(names.items);
    bm_arena_free(&arena);
}
