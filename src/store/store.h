/* A checkpoint as it is stored: its weight files, their tensors and the files beside them. Every header is checked
 * on opening, so each tensor lies within its file. Once open, a store may be read from any number of threads.
 *
 * Limits: a header, index or manifest of 100,000,000 bytes, nested 64 deep; a tensor name of 512 bytes; 8 dimensions.
 */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/map.h"
#include "base/observer.h"
#include "store/container.h"
#include "store/place.h"
#include "store/read_ahead.h"
#include "store/tensor.h"

/* A folder that holds this file is an output still being written, or abandoned. */
#define BM_UNFINISHED_FILE "bitmill.unfinished"

/* What stands beside a self-describing output, and its first line. */
#define BM_MODELFILE "Modelfile"
#define BM_MODELFILE_MARK "# Written by bitmill"

/* How an index and its shards can disagree. The first four are refused unless the store is opened as `tolerant`. */
typedef enum bm_flaw_kind {
    BM_FLAW_MISSING_FILE,     /* the index, or the shards' numbering, names a file that is not there */
    BM_FLAW_SHORT_FILE,       /* shorter than its header says; the tensors that it cuts are left out */
    BM_FLAW_MISSING_TENSOR,   /* indexed, but in no file */
    BM_FLAW_DUPLICATE_TENSOR, /* in two files; the first is used */
    BM_FLAW_MISPLACED_TENSOR, /* indexed under another file than its own */
    BM_FLAW_UNINDEXED_TENSOR, /* in an indexed file, but not in the index; it is used */
    BM_FLAW_STALE_INDEX,      /* it names none of the files that are there; they are used without it */
    BM_FLAW_UNUSED_FILE,      /* a .safetensors file that is no part of the model; it is not read */
    BM_FLAW_TOTAL_SIZE,       /* the index's total_size is neither the tensors' bytes nor the files' */
    BM_FLAW_KINDS
} bm_flaw_kind;

typedef struct bm_flaw {
    int64_t count;       /* 0 if the checkpoint is free of this kind */
    const char *subject; /* the first tensor or file that has it */
    const char *message; /* about that one: file, cause and what to do */
} bm_flaw;

typedef struct bm_store {
    const char *path;   /* as the user gave it, for messages */
    const char *folder; /* NULL for a model on a hub: read its files through the functions below, never by path */
    const bm_container *container;
    int64_t alignment; /* of an aligned container */
    BM_LIST(bm_input) files;
    bm_tensors tensors; /* in natural order of their names, whatever the sharding */
    bm_map by_name;
    bm_metadata metadata;  /* of a self-describing container, from which its format makes `config` */
    bm_json *config;       /* config.json; NULL if there is none */
    const char *framework; /* the first "format" in a header's "__metadata__", such as "pt" or "mlx"; or NULL */
    bool tolerant;         /* as it was opened */
    bm_flaw flaws[BM_FLAW_KINDS];
    bm_place place;
    bm_read_ahead *ahead;
    struct bm_overlay *overlay; /* an adapter that is merged into what is read; or NULL */
    struct bm_pruning *pruning; /* experts that are taken out of `tensors` and `config`; or NULL */
    bm_arena arena;
} bm_store;

typedef struct bm_store_options {
    bool tolerant;  /* for a checker: every flaw is only recorded, and none is refused or warned of */
    bool download;  /* for a job that reads weights more than once: a hub's files are first fetched into its cache */
    int64_t memory; /* the job's cap, of which a download takes a share for a while; 0 if there is none */
    const bm_container *container; /* of a lone file, whatever its name; NULL to go by the name */
} bm_store_options;

/* `path` is a folder, one .safetensors file or a hub name. The observer outlives the store. */
bm_store *bm_store_open(const char *path, bm_observer *observer, bm_error *err);
bm_store *bm_store_open_with(const char *path, bm_store_options options, bm_observer *observer, bm_error *err);
void bm_store_close(bm_store *store);

/* NULL when absent. */
const bm_tensor *bm_store_find(const bm_store *store, const char *name);

/* Sorts the tensors and indexes them again, after the list has changed and before anything points into it. */
bool bm_store_reindex(bm_store *store, bm_error *err);

/* Takes a tensor out of the list, before anything points into that. */
bool bm_store_forget(bm_store *store, const bm_tensor *tensor, bm_error *err);

/* The file that holds the tensor, for messages. */
const char *bm_store_file_of(const bm_store *store, const bm_tensor *tensor);

/* `offset` counts from the tensor's start. */
bool bm_store_read(const bm_store *store, const bm_tensor *tensor, int64_t offset, void *data, int64_t bytes,
                   bm_error *err);

/* ---- Streaming. Each read from a hub is a request, unless the job has said what it will read. ---- */

/* Of its weight files, headers included. */
int64_t bm_store_bytes(const bm_store *store);

/* Whether any weights would be read over the network. */
bool bm_store_is_remote(const bm_store *store);

/* Does for an open store, while no thread reads, what the option `download` does on opening. */
bool bm_store_download(bm_store *store, int64_t memory, bm_error *err);

/* Appends the place of some of a tensor's bytes. Of a remote store, it leaves out those that are on this machine. */
bool bm_store_add_stretch(const bm_store *store, const bm_tensor *tensor, int64_t offset, int64_t bytes,
                          bm_stretches *stretches, bm_error *err);

/* Says, while no thread reads, what will be read next, in about that order. Holds the shape's memory until it is
 * called again, unless the list is empty. */
bool bm_store_expect(bm_store *store, const bm_stretches *stretches, bm_read_ahead_shape shape, bm_error *err);

/* ---- The files beside the weights. To copy one, use bm_input_open(&input, &store->place, name, err). ---- */

bool bm_store_has_file(const bm_store *store, const char *name);

/* A text file such as "merges.txt", appended as UTF-8. It must exist. */
bool bm_store_load_text(const bm_store *store, const char *name, int64_t limit, bm_text *text, bm_error *err);

/* A JSON object such as "tokenizer.json". If there is none, succeeds and gives NULL. */
bool bm_store_load_json(const bm_store *store, const char *name, bm_json **json, bm_error *err);

/* Appends the side files' names: the top-level files that are named as a tokenizer, a template, a processor, code, a
 * licence or a card is, and the files and folders that the config or these name in turn. Nothing private is among them:
 * see file_kinds.h and links.h. A lone .safetensors file has none unless a config.json lies beside it. */
bool bm_store_side_files(const bm_store *store, bm_arena *arena, bm_names *names, bm_error *err);

/* For a job that copies them: notes what is not among them. It is unsound if that includes a file that loaders need.
 * `supplied`, which may be NULL, names files that the job gives its output in any case. */
bool bm_store_note_left_behind(const bm_store *store, const bm_names *supplied, bm_observer *observer, bm_error *err);

/* Whether a top-level file is among them by its name and size alone. */
bool bm_is_side_file(const char *name, int64_t size);

/* Whether a top-level file is, by its name, weights in any format, an index, config.json or a quantization manifest. */
bool bm_is_checkpoint_file(const char *name);
