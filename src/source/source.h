/* A checkpoint of any format, seen as the model that it holds: modules with roles, under the published model's names,
 * each readable as logical matrices. Once open it does not change, and threads may share it. */
#pragma once

#include "model/family.h"
#include "source/matrix.h"

typedef struct bm_weight {
    bm_module module;
    const bm_stored *stored;         /* where it comes from; the first, if joined from several */
    bm_matrix matrix;                /* the matrix, or a stack's first */
    int64_t stack_stride;            /* rows underneath from one expert of a stack to the next */
    const bm_stack_rule *stack_rule; /* by which a stack was cut from `stored`; NULL if it is all of it, as it is */
    bm_dtype dtype; /* of its plain form: as published, or the model's own where it is stored quantized */
    int32_t rank;   /* the published tensor's shape, where the module is all of one */
    int64_t shape[BM_MAX_RANK];
} bm_weight;

typedef struct bm_source {
    bm_store *store;
    bm_declaration *declaration; /* NULL if it declares no quantization */
    bm_family *family;
    const bm_json *config;      /* config.json, or NULL */
    const bm_json *text_config; /* its section for the language model, or the same */
    const char *format;         /* "dense", or as bm_declared.kind */
    const char *layer_prefix;   /* "model.layers."; NULL if no layers were found */
    int32_t layer_count;        /* without MTP layers */
    int32_t expert_count;       /* routed experts in a layer that has them */
    bm_dtype dtype;             /* of most of its plain floats */
    const bm_naming *naming;    /* under which it is stored; NULL for the published names and layouts */
    bool as_stored; /* a self-describing model under its own names and layouts, which only its own format can take */
    bool tied;      /* the embedding serves as the head */
    const bm_weight *embedding, *head; /* NULL if not stored */
    bool turned;                       /* its family is new, and a bias shows matrices stored [inputs, outputs] */
    bm_tally doubtful;                 /* weights that may be matrices, but of no known role or layout */
    bm_stored_list stored;
    BM_LIST(bm_weight) weights; /* in the order of the model's definition: embedding, layers, final norm, head, rest */
    bm_map by_name;             /* a tensor's published name, to its (first) weight */
    bm_map by_alias;  /* where tensors are published under several names, by the one that a naming makes of all */
    int32_t *experts; /* [layer][bias?][projection][expert]: an index into `weights`, or -1 */
    bm_arena arena;
} bm_source;

/* `family_files` add to the built-in families, and may be NULL. */
bm_source *bm_source_open(const char *path, const bm_names *family_files, bm_observer *observer, bm_error *err);

/* A `tolerant` source also passes over modules that cannot be decoded: they are in `stored`, with their fault, but not
 * in `weights`. */
bm_source *bm_source_open_with(const char *path, const bm_names *family_files, bm_store_options options,
                               bm_observer *observer, bm_error *err);

/* Takes the store, whatever the outcome. */
bm_source *bm_source_of_store(bm_store *store, const bm_names *family_files, bm_observer *observer, bm_error *err);
void bm_source_close(bm_source *source);

/* Finds the weights anew, after the store's tensors or config have changed. */
bool bm_source_reload(bm_source *source, const bm_names *family_files, bm_error *err);

/* For an output in a self-describing source's own format: takes it as it is stored if it holds what the family's
 * naming would not write again, such as an MTP layer, or a matrix in parts that may each have a type of their own. */
bool bm_source_keep_all(bm_source *source, bm_error *err);

/* The same, whatever it holds. */
bool bm_source_take_as_stored(bm_source *source, bm_error *err);

/* The matrix of a weight, or of one expert of a stack. */
bm_matrix bm_weight_matrix(const bm_weight *weight, int32_t index_in_stack);

/* How it is stored: BM_PLAIN or a quantized scheme. */
static inline bm_scheme bm_weight_scheme(const bm_weight *weight) {
    return weight->stored->encoding.grid.scheme;
}

/* The source's bytes that hold `parameters` of the weight's, scales included; and those that hold all of them. */
int64_t bm_weight_share(const bm_weight *weight, int64_t parameters);

static inline int64_t bm_weight_bytes(const bm_weight *weight) {
    return bm_weight_share(weight, bm_module_parameters(&weight->module));
}

/* A whole number from the language model's config, under the first of the space-separated `keys` that it has. */
int64_t bm_source_setting(const bm_source *source, const char *keys, int64_t otherwise);

#define BM_HIDDEN_KEYS "hidden_size n_embd d_model dim"
#define BM_LAYER_KEYS "num_hidden_layers n_layer n_layers"
#define BM_EXPERT_KEYS "n_routed_experts num_local_experts num_experts moe_num_experts"

/* The keys by which a config promises a tower: each is a count of layers, or a section. */
typedef struct bm_promise {
    bm_role role;
    const char *key;
} bm_promise;

enum { BM_PROMISE_COUNT = 4 };
extern const bm_promise BM_PROMISES[BM_PROMISE_COUNT];

/* Each gives NULL when the model has no such tensor. Names include ".weight" where the tensor's does. */
const bm_weight *bm_source_find(const bm_source *source, const char *name);

/* The same, for a name that may be another spelling of the source's own. */
const bm_weight *bm_source_find_alias(const bm_source *source, const char *name);

/* Whether the module lies in the file where bitmill sets aside, as its source had it, what a runtime never opens. */
bool bm_stored_is_aside(const bm_source *source, const bm_stored *stored);

/* `name` follows "<layer_prefix><layer>.": "self_attn.q_proj.weight". */
const bm_weight *bm_source_in_layer(const bm_source *source, int32_t layer, const char *name);

/* What precedes the layers and the tensors beside them: "model." for "model.layers.", or nothing. */
bm_name bm_source_trunk(const bm_source *source);

/* The token embedding, and the head: the embedding itself where the two are tied. */
const bm_weight *bm_source_embedding(const bm_source *source);
const bm_weight *bm_source_head(const bm_source *source);

/* One routed expert's projection, or its bias, however experts are stored. Fills `matrix` and gives the weight that
 * holds it. */
const bm_weight *bm_source_expert(const bm_source *source, int32_t layer, int32_t expert, bm_projection projection,
                                  bool bias, bm_matrix *matrix);
