/* A family of models as data: how its tensors are named, fused and stacked, and what runtimes make of them. The files
 * in families/ are built in, and docs/families.md describes them. Matching serves one thread at a time. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "base/pattern.h"
#include "model/naming.h"
#include "model/targets.h"

/* The family that all others build on. */
#define BM_ROOT_FAMILY "common"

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
    BM_SET_COUNT
} bm_family_set;

typedef struct bm_family {
    const char *name;
    bool known;                  /* false if the model's type is in no family's list, so that roles are guessed */
    BM_LIST(bm_role_rule) roles; /* first match wins */
    BM_LIST(bm_unit_rule) units;
    BM_LIST(bm_stack_rule) stacks;
    const bm_json *respellings; /* as in docs/families.md, or NULL */
    bm_naming namings[BM_CONVENTION_COUNT];
    bm_family_targets targets;
    bm_regex *sets[BM_SET_COUNT];
    const char *expert_leaves[BM_PROJECTION_COUNT]; /* as its runtimes name a separate expert's projections */
    bool cuts_stacks;                               /* it is known, or a partial file describes its stacks */
    bool wrapped;                                   /* only the type of its language model is in a list */
    const char *unused_file;                        /* borrowed: a --family file that is for other models, or NULL */
    bm_names user_files;                            /* borrowed: the paths of the --family files */
    bm_json *data; /* every family's file, the user's first and the last given before all: owns the strings */
} bm_family;

/* The family of the model with this config.json (which may be NULL). Files take precedence over what is built in. */
bm_family *bm_family_for(const bm_json *config, const bm_names *files, bm_error *err);
void bm_family_free(bm_family *family);

bool bm_family_has(const bm_family *family, bm_family_set set, const char *tensor);

/* NULL for no convention, which means the published names. */
static inline const bm_naming *bm_family_naming(const bm_family *family, const bm_convention *convention) {
    return convention ? &family->namings[convention - BM_CONVENTIONS] : NULL;
}

/* Whether some runtime does without the tensor, so that it is no weight of the model's. */
bool bm_family_spares(const bm_family *family, const char *tensor);

/* Whether loaders may give its modules names that no file lists. */
bool bm_family_may_be_renamed(const bm_family *family);

/* Whether its float checkpoints hold a layer's experts in stacks. */
bool bm_family_publishes_stacks(const bm_family *family);

/* Which projection of an MLP a module with this last segment is, if any. */
bm_projection bm_family_projection(const bm_family *family, const char *leaf);

/* Whether `leaf`, the last segment of a module's name, is one of the unit's members. */
bool bm_unit_has(const bm_unit_rule *unit, const char *leaf);

/* The section of a config.json that describes the language model, and the keys that it may have, ended by NULL. */
extern const char *const BM_TEXT_SECTIONS[];
const bm_json *bm_text_config(const bm_json *config);
