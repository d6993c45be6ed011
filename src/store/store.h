/* A checkpoint as it lies on disk: its weight files, their tensors and the files beside them. Every header is checked
 * on opening, so each tensor lies within its file. Once open, a store may be read from any number of threads. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/map.h"
#include "base/observer.h"
#include "store/tensor.h"

typedef enum bm_container { BM_SAFETENSORS, BM_ALIGNED } bm_container;

typedef struct bm_store {
    const char *path;   /* as the user gave it, for messages */
    const char *folder; /* that holds the weight files and the files beside them */
    bm_container container;
    BM_LIST(bm_file) files;
    bm_tensors tensors; /* in natural order of their names, whatever the sharding */
    bm_map by_name;
    bm_json *config; /* config.json; NULL if there is none */
    bm_arena arena;
} bm_store;

/* `path` is a folder or one .safetensors file. */
bm_store *bm_store_open(const char *path, bm_observer *observer, bm_error *err);
void bm_store_close(bm_store *store);

/* NULL when absent. */
const bm_tensor *bm_store_find(const bm_store *store, const char *name);

/* The file that holds the tensor, for messages. */
const char *bm_store_file_of(const bm_store *store, const bm_tensor *tensor);

/* `offset` counts from the tensor's start. */
bool bm_store_read(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                   bm_error *err);

/* A JSON file beside the weights, such as "tokenizer.json". If there is none, succeeds and gives NULL. */
bool bm_store_load_json(const bm_store *store, const char *name, bm_json **json, bm_error *err);

/* Appends the side files' names: the top-level files that are neither weights in any format, their index, config.json
 * nor a quantization manifest, and the code that `auto_map` names. */
bool bm_store_side_files(const bm_store *store, bm_arena *arena, bm_names *names, bm_error *err);
