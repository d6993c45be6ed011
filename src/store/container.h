/* A container says how tensors lie in files: how to tell it, open it, lay a new one out and finish that. It knows
 * nothing of schemes or models. Each is one row of CONTAINERS in store.c. */
#pragma once

#include "store/metadata.h"
#include "store/tensor.h"

struct bm_opening;
struct bm_store;

/* A tensor on its way to its place. A module's parts follow one another. */
typedef struct bm_placing {
    bm_tensor tensor; /* the container sets its file and offset */
    const char *module;
    int part, part_count;
    const char *aside; /* the name of a file apart from the model's, if it goes there; the same for all */
    size_t sequence;   /* its place in the order of the model's definition */
    void *owner;       /* the caller's */
} bm_placing;

typedef struct bm_planned_file {
    const char *name;
    bm_text header; /* all that precedes the first tensor */
    int64_t bytes;  /* all of it */
} bm_planned_file;

typedef BM_LIST(bm_planned_file) bm_planned_files;

typedef struct bm_placement {
    BM_LIST(bm_placing) placings; /* the container sorts them into the order of the files */
    const char *framework;        /* for a header that names one */
    int64_t shard_size;           /* 0 for the container's default */
    int64_t alignment;            /* the same; the container leaves what it used, or 0 if it has no such choice */
    const bm_metadata *metadata;  /* the rest is for a self-describing container: what its header says of the model, */
    const char *stem;             /* its files' name without an ending, */
    int32_t file_type;            /* and its number for the mix of types */
    bm_planned_files *files;      /* appended to */
    bm_arena *arena;              /* for their names */
} bm_placement;

typedef struct bm_container {
    const char *name;     /* for messages */
    const char *manifest; /* the file that lists its tensors and their schemes, if its weight files do not */
    bool gapless;         /* tensors fill each file from its header to its end */
    bool own_model_code;  /* its consumers have model code and a config of their own, and config.json binds nobody */
    bool self_describing; /* its header holds the settings, the tokenizer and every type; no other file counts */
    const char *ending;   /* of a self-describing container's files */
    bool mendable;        /* `check --fix` can write it */
    int entry_bytes;      /* what a tensor costs in a header besides its name, about; 0 if there is no header */

    /* Reading. `detect` goes by the names of files; `open` fills the store's files and tensors. */
    bool (*detect)(const struct bm_store *store);
    bool (*open)(const struct bm_opening *opening, bm_error *err);

    bool (*lay_out)(bm_placement *layout, bm_error *err);

    /* Finishing: the file that is written once the weights have their names, and its text. NULL if it has none. */
    const char *index;
    void (*write_index)(const bm_tensor *tensors, size_t count, const char *const *file_names, int64_t parameters,
                        bm_text *out);
} bm_container;

extern const bm_container BM_CONTAINER_SAFETENSORS, BM_CONTAINER_ALIGNED, BM_CONTAINER_GGUF;
