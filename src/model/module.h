/* What a tensor is within its model, whatever the way it is stored. */
#pragma once

#include "base/error.h"
#include "model/conventions.h"

typedef enum bm_role {
    BM_ROLE_EMBEDDING,
    BM_ROLE_ATTENTION,
    BM_ROLE_LINEAR_ATTENTION,
    BM_ROLE_INDEXER,
    BM_ROLE_GATE, /* tiny gates and decays */
    BM_ROLE_MLP,
    BM_ROLE_ROUTER,
    BM_ROLE_EXPERT,
    BM_ROLE_SHARED_EXPERT,
    BM_ROLE_HEAD,
    BM_ROLE_NORM,
    BM_ROLE_MTP,
    BM_ROLE_VISION,
    BM_ROLE_AUDIO,
    BM_ROLE_OTHER,
    BM_ROLE_COUNT
} bm_role;

extern const char *const BM_ROLE_NAMES[BM_ROLE_COUNT];

typedef enum bm_projection { BM_NO_PROJECTION = -1, BM_GATE, BM_UP, BM_DOWN, BM_PROJECTION_COUNT } bm_projection;

/* As mlx-lm and most models name them. */
extern const char *const BM_PROJECTION_NAMES[BM_PROJECTION_COUNT];

/* The matrices that hold most of a model, and that get the main scheme. */
static inline bool bm_role_is_body(bm_role role) {
    return role == BM_ROLE_ATTENTION || role == BM_ROLE_LINEAR_ATTENTION || role == BM_ROLE_MLP ||
           role == BM_ROLE_EXPERT || role == BM_ROLE_SHARED_EXPERT;
}

/* The towers through which a model sees and hears. */
static inline bool bm_role_is_sense(bm_role role) {
    return role == BM_ROLE_VISION || role == BM_ROLE_AUDIO;
}

/* The parts of a checkpoint that stand apart from its language model. */
static inline bool bm_role_is_tower(bm_role role) {
    return role == BM_ROLE_MTP || bm_role_is_sense(role);
}

/* One matrix, or one projection of a stack of experts (so a fused gate and up are two modules), or any other tensor.
 * Names are those of the published model: where the source has a runtime's names, they are undone. */
typedef struct bm_module {
    const char *name; /* without ".weight": "model.layers.3.self_attn.q_proj", "….input_linear", "….q_proj.bias" */
    const char *suffix; /* ".weight" or "": what makes `name` a tensor's name */
    bm_role role;
    int32_t layer;  /* -1 outside the decoder's layers */
    bool is_matrix; /* the weight of a linear layer or an embedding: something that can be quantized */
    bool is_linear; /* a matrix that runtimes build as a linear layer; not embeddings, nor routers held as parameters */
    bool splits_inputs;   /* tensor parallelism cuts its columns (o_proj, down_proj), not its rows */
    bool writes_residual; /* its outputs are added to the residual stream, with no activation or softmax between */
    bool is_replicated;   /* tensor parallelism does not cut it */
    bool is_followed;     /* in its fused unit, another member's rows come after its own */
    int64_t rows, cols;   /* outputs and inputs of one matrix; any other tensor is a column of its elements */

    /* Routed experts, and their biases; those of an MTP layer too. */
    const char *block;        /* "model.layers.3.mlp.experts"; NULL for every other module */
    const char *leaf;         /* so that one expert's module is "<block>.<expert>.<leaf>": "gate_proj", "w1" */
    bm_projection projection; /* also set for dense and shared MLPs */
    int32_t expert;           /* if stored one by one; otherwise -1 */
    int32_t stack;            /* if stored stacked, how many; otherwise 0 */

    /* Other names, each NULL where there is none. */
    const char *fused;                   /* the unit that vLLM joins it into: "….self_attn.qkv_proj", or `block` */
    const char *fused_alias;             /* another fused name that manifests use for it */
    const char *renamed;                 /* what vLLM calls that unit, or else the matrix, where it changes the name */
    const char *renamed_by_transformers; /* what it calls the matrix, or an expert's block, where it changes the name */
    const char *stacked;                 /* of an expert: "<block>.<leaf>" */
    const char *joined;                  /* the path of the module that a convention's runtime concatenates it into */
    const char *paths[BM_CONVENTION_COUNT][2]; /* of a matrix: see bm_naming_path */
} bm_module;

/* A module's or tensor's name, built on the stack. It has room for any that a store takes, and a short addition. */
typedef struct bm_name {
    char text[1024];
} bm_name;

bm_name bm_name_of(const char *format, ...) BM_PRINTF(1);

/* The name of its tensor in the published model. */
static inline bm_name bm_module_tensor(const bm_module *module) {
    return bm_name_of("%s%s", module->name, module->suffix);
}

/* The length of `name` without its last segment and that one's dot; 0 if it has only one. */
int bm_parent_length(const char *name);

/* Calls `visit` with each name that the matrix has as a 2-D module, until that returns true: its own name, or one for
 * each expert of a stack. Gives whether any call did. */
bool bm_module_any_name(const bm_module *module, bool (*visit)(const char *name, void *context), void *context);

static inline int64_t bm_module_parameters(const bm_module *module) {
    return (module->stack ? module->stack : 1) * module->rows * module->cols;
}
