/* How each runtime spends memory beside the weights, as read in its source. docs/fitting.md names the places. */
#pragma once

#include "runtime/runtime.h"

typedef struct bm_appetite {
    /* The cache. */
    int64_t token_step;   /* it grows by so many tokens */
    int key_bytes;        /* of a cached float; 0 for as many as the model's own type has */
    int input_bytes;      /* the same for the inputs that a convolution keeps */
    int state_bytes;      /* and for a recurrent state */
    bool windows;         /* a layer with a window keeps no more than that */
    bool latents;         /* latent attention keeps its latents, and not the keys and values made from them */
    bool doubled_entries; /* an indexer's key is also kept as a value */
    bool paged;           /* all layers draw pages of one size from one pool */
    int64_t spare_tokens; /* a window is allocated with room for so many more */
    bool rounds_windows;  /* and then up to `token_step` */

    /* Reading a prompt. */
    int64_t batch;        /* tokens at once */
    int batches;          /* in flight, by which a window grows for a while */
    bool pools_in_flight; /* the inputs of pools are kept like a window, in F32 */
    int work_bytes;       /* of an activation */
    int64_t logit_rows;   /* of the vocabulary's width, in F32 */
    int mask_bytes;       /* for each pair of a token in the batch and one in the context */
    bool unfused_latents; /* latent attention goes without a fused kernel */

    /* What neither the weights nor the cache may have. */
    double share; /* of the memory */
    int64_t fixed_bytes;
    const char *reserve; /* both, in words; NULL if the runtime's need cannot be told from the files' size */
} bm_appetite;

/* With the "cache" of the family's target applied. `runtime` may be NULL; `memory` is that of one GPU or machine. */
bm_appetite bm_appetite_of(const bm_runtime *runtime, const bm_family *family, int64_t memory);
