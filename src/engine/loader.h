/* Brings a network's operands into memory as F32, whatever their encoding, using all threads. */
#pragma once

#include "engine/network.h"
#include "engine/prefetch.h"
#include "engine/workspace.h"
#include "source/reader.h"

/* Zero-initialised means closed. */
typedef struct bm_loader {
    const bm_network *network;
    bm_workspace *space;
    bm_reader **readers; /* one for each thread */
    float *head_bias;    /* [vocabulary], or NULL if the head has none */
    float **kept;        /* by operand; NULL unless it keeps what it has loaded */
    _Atomic int64_t kept_bytes;
    bool preloaded;    /* it keeps all the matrices that it ever will, so the rest of the memory is free for threads */
    int64_t left_free; /* spare bytes that it does not fill; the caller may set them */
    bm_prefetch *prefetch; /* NULL for a small model, and for one that is kept */
    bool backward;         /* the stages are being taken from the last to the first */

    /* Unless NULL, it is asked first, and says in `given` whether it has filled `values` in place of the source. */
    bool (*substitute)(void *context, const bm_operand *operand, float *values, bool *given, bm_error *err);
    void *context;
} bm_loader;

/* What its readers come to hold, and the head's bias. This is part of the workspace's reserve. */
int64_t bm_loader_bytes(const bm_network *network, const bm_machine *machine);

/* With `keep`, operands stay in memory as long as there is room, for jobs that pass through the network often. */
bool bm_loader_open(bm_loader *loader, const bm_network *network, bm_workspace *space, bool keep, bm_error *err);
void bm_loader_close(bm_loader *loader);

/* Gives NULL in `values` for no operand. Each load is followed by bm_unload, even if it fails. */
bool bm_load(bm_loader *loader, const bm_operand *operand, float **values, bm_error *err);
void bm_unload(bm_loader *loader, const bm_operand *operand, float *values);

/* For `values` of so many floats that stand for the operand: keeps them, if it keeps any and there is room. */
void bm_loader_keep(bm_loader *loader, const bm_operand *operand, float *values, int64_t floats);

/* Reads an operand into memory of the caller's. */
bool bm_load_into(const bm_loader *loader, const bm_operand *operand, float *values, bm_error *err);
