/* A family of models as data: how its tensors are named, fused and stacked, and what runtimes make of them. The files
 * in families/ are built in, and docs/families.md describes them. Matching serves one thread at a time. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/pattern.h"
#include "model/targets.h"

typedef struct bm_role_rule {
    bm_regex *pattern;
    bm_role role;
    const char *beside; /* if not NULL, holds only where a tensor of this name shares the module's parent */
} bm_role_rule;

typedef struct bm_unit_rule {
    const char *name;       /* "qkv_proj" */
    const bm_json *members; /* an array of last name segments */
    bool alias;             /* only a name that manifests use */
} bm_unit_rule;

/* How one tensor holds a stack of experts. */
typedef struct bm_stack_rule {
    const char *tensor;       /* a template with one star: "*.input_linear.weight" */
    const char *block;        /* the same star: "*.experts"; NULL for the tensor's parent */
    bm_projection projection; /* BM_GATE stands for gate and up when `fused` */
    bool fused, interleaved;
    bool transposed; /* [experts, inputs, outputs], unless it is quantized */
    bool bias;
    bool published; /* the family's float checkpoints hold experts so, and its loaders expect that */
} bm_stack_rule;

typedef struct bm_rename {
    const char *from, *to; /* templates for bm_rewrite */
} bm_rename;

/* Sets of tensors, each a regular expression over the published names; NULL for none. */
typedef enum bm_family_set {
    BM_SET_NOT_MATRIX,    /* two-dimensional weights that are no linear layer's */
    BM_SET_BARE,          /* matrices that runtimes hold as parameters, not as linear layers */
    BM_SET_TRANSPOSED,    /* matrices stored [inputs, outputs] */
    BM_SET_PRECISE,       /* never cast by --dtype */
    BM_SET_BIASED,        /* biases that the model has whatever its config says */
    BM_SET_SPLITS_INPUTS, /* see bm_module */
    BM_SET_WRITES_RESIDUAL,
    BM_SET_REPLICATED,
    BM_SET_MLX_DROP,    /* mlx-lm has no place for them */
    BM_SET_MLX_FLOAT,   /* matrices that mlx-lm cannot load quantized */
    BM_SET_MLX_ROUTER,  /* other matrices that it treats as routers */
    BM_SET_MLX_ADD_ONE, /* norms that are published as offsets from 1 */
    BM_SET_MLX_CONV,    /* [channels, 1, taps], which mlx-lm holds as [channels, taps, 1] */
    BM_SET_MLX_LATENT,  /* kv_b_proj, which mlx-lm splits by head into embed_q and unembed_out */
    BM_SET_MLX_GROUPED, /* matrices that mlx-lm holds as a stack of `o_groups` */
    BM_SET_MLX_INT32,   /* integer tables that it holds as I32 */
    BM_SET_COUNT
} bm_family_set;

typedef struct bm_family {
    const char *name;
    bool known;                  /* false if the model's type is in no family's list, so that roles are guessed */
    BM_LIST(bm_role_rule) roles; /* first match wins */
    BM_LIST(bm_unit_rule) units;
    BM_LIST(bm_stack_rule) stacks;
    BM_LIST(bm_rename) mlx_renames;
    bm_family_targets targets;
    bm_regex *sets[BM_SET_COUNT];
    const char *expert_leaves[BM_PROJECTION_COUNT]; /* as its runtimes name a separate expert's projections */
    const char *mlx_experts;                        /* what replaces "experts" in a stack's MLX name */
    const char *mlx_router;                         /* the scheme that mlx-lm gives routers, or NULL */
    const char *mlx_loader;                         /* "mlx-lm", another package, or NULL if none is known */
    bool mlx_needs_head;                            /* mlx-lm wants a head even where it is tied */
    bool wrapped;                                   /* only the type of its language model is in a list */
    const char *unused_file;                        /* borrowed: a --family file that is for other models, or NULL */
    bm_names user_files;                            /* borrowed: the paths of the --family files */
    bm_json *data; /* every family's file, the user's first and the last given before all: owns the strings */
} bm_family;

/* The family of the model with this config.json (which may be NULL). Files take precedence over what is built in. */
bm_family *bm_family_for(const bm_json *config, const bm_names *files, bm_error *err);
void bm_family_free(bm_family *family);

bool bm_family_has(const bm_family *family, bm_family_set set, const char *tensor);

/* Append a tensor's name in mlx-lm, and the reverse. Stacking is not theirs to do. */
void bm_family_to_mlx(const bm_family *family, const char *name, bm_text *out);
void bm_family_from_mlx(const bm_family *family, const char *name, bm_text *out);

/* An expert's stack in mlx-lm, before renames: "model.layers.3.mlp.switch_mlp.gate_proj.weight", or its ".bias". */
bm_name bm_family_mlx_stack(const bm_family *family, const bm_module *expert);

/* The two modules that mlx-lm makes of a BM_SET_MLX_LATENT matrix: for keys, then for values. */
extern const char *const BM_MLX_LATENT_LEAVES[2];

/* Which projection of an MLP a module with this last segment is, if any. */
bm_projection bm_family_projection(const bm_family *family, const char *leaf);

/* Whether `leaf`, the last segment of a module's name, is one of the unit's members. */
bool bm_unit_has(const bm_unit_rule *unit, const char *leaf);

/* The section of a config.json that describes the language model, and the keys that it may have, ended by NULL. */
extern const char *const BM_TEXT_SECTIONS[];
const bm_json *bm_text_config(const bm_json *config);
