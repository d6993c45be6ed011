/* Some runtimes do not take a model under its published names and layouts. A *convention* is what holds of one such
 * runtime for every model, and a *naming* is one family under one convention, from "targets" in the family's file.
 *
 *   published name --bm_naming_rename--> the runtime's name      plan/items.c applies the transforms below,
 *                  <--bm_naming_undo---                          and source/arrange.c undoes them
 *
 * Wherever a naming is asked for, NULL stands for the published names. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "base/pattern.h"
#include "model/module.h"

/* Sets of tensors, each a regular expression over the published names. */
typedef enum bm_naming_set {
    BM_NAMING_DROP,   /* the runtime has no place for them */
    BM_NAMING_FLOAT,  /* matrices that it cannot load quantized */
    BM_NAMING_ROUTER, /* other matrices that it treats as routers */

    /* The transforms. */
    BM_NAMING_ADD_ONE,   /* norms that are published as offsets from 1 */
    BM_NAMING_CONV,      /* [channels, 1, taps], which it holds as [channels, taps, 1] */
    BM_NAMING_LATENT,    /* kv_b_proj, which it splits by head into the convention's halves */
    BM_NAMING_GROUPED,   /* matrices that it holds as a stack of `o_groups` */
    BM_NAMING_INT32,     /* integer tables that it holds as I32 */
    BM_NAMING_DECAY,     /* logarithms of rates, which it holds as -exp(x) */
    BM_NAMING_RATE,      /* the same, as exp(x) */
    BM_NAMING_PILED,     /* stacks that it makes of numbered matrices, under their name without the number */
    BM_NAMING_PADDED,    /* tables of `vocab_size_per_layer_input` rows, in which it wants a row for every token */
    BM_NAMING_REORDERED, /* matrices whose columns a container's rearrangement moves */
    BM_NAMING_SETS
} bm_naming_set;

typedef struct bm_rename {
    const char *from, *to; /* templates for bm_rewrite */
} bm_rename;

typedef BM_LIST(bm_rename) bm_renames;
typedef BM_LIST(const bm_json *) bm_naming_rules;

/* The family's data owns the strings. Zero-initialise, and set `convention`. */
typedef struct bm_naming {
    const bm_convention *convention;
    bm_renames aliases; /* other spellings of published names: applied before the renames, and never undone */
    bm_renames renames;
    bm_naming_rules units;             /* {"name", "members"}: matrices that it concatenates as it loads */
    bm_naming_rules halves;            /* [whole, first, second]: matrices that it holds as two, cut between rows */
    BM_LIST(const bm_json *) sections; /* all that were added */
    const char *layers; /* what precedes a layer's number in the published names, once they are unwrapped */
    BM_LIST(bm_regex *) sets[BM_NAMING_SETS];
    const bm_json *folds; /* see source/folding.h; or NULL */
    const char *experts;  /* what replaces "experts" in a stack's name */
    const char *router;   /* the scheme that its own converter gives routers, or NULL */
    const char *loader;   /* the package that loads the family, or NULL if none is known */
    bool needs_head;      /* it wants a head even where that is tied */
} bm_naming;

/* The keys that a convention's section of a family file may have, for a list of bm_field. */
/* clang-format off */
#define BM_NAMING_FIELDS                                                                                        \
    {"loader", BM_JSON_STRING, false}, {"renames", BM_JSON_ARRAY, false}, {"experts", BM_JSON_STRING, false},   \
    {"router", BM_JSON_STRING, false}, {"drop", BM_JSON_STRING, false}, {"router_also", BM_JSON_STRING, false}, \
    {"needs_head", BM_JSON_BOOLEAN, false}, {"float", BM_JSON_STRING, false},                                   \
    {"add_one", BM_JSON_STRING, false}, {"conv", BM_JSON_STRING, false}, {"latent", BM_JSON_STRING, false},     \
    {"aliases", BM_JSON_ARRAY, false}, {"wraps", BM_JSON_ARRAY, false}, {"whole_latent", BM_JSON_BOOLEAN, false}, \
    {"copies_head", BM_JSON_BOOLEAN, false}, {"renames_overrides", BM_JSON_BOOLEAN, false},                     \
    {"needs_tower", BM_JSON_BOOLEAN, false}, {"folds", BM_JSON_ARRAY, false},                                   \
    {"halves", BM_JSON_ARRAY, false}, {"variants", BM_JSON_ARRAY, false}, {"config_keys", BM_JSON_OBJECT, false}, \
    {"grouped", BM_JSON_STRING, false}, {"int32", BM_JSON_STRING, false}, {"decay", BM_JSON_STRING, false},     \
    {"rate", BM_JSON_STRING, false}, {"layers", BM_JSON_STRING, false}, {"names", BM_JSON_OBJECT, false},       \
    {"unwraps", BM_JSON_ARRAY, false}, {"architecture", BM_JSON_STRING, false},                                 \
    {"model_types", BM_JSON_ARRAY, false}, {"extends", BM_JSON_STRING, false}, {"when", BM_JSON_STRING, false}, \
    {"terms", BM_JSON_OBJECT, false}, {"keys", BM_JSON_OBJECT, false}, {"config", BM_JSON_OBJECT, false},       \
    {"needs", BM_JSON_OBJECT, false}, {"ignores", BM_JSON_ARRAY, false}, {"layouts", BM_JSON_OBJECT, false},    \
    {"types", BM_JSON_OBJECT, false}, {"pre_tokenizer", BM_JSON_STRING, false},                              \
    {"merges_pieces", BM_JSON_BOOLEAN, false}, {"shown_tokens", BM_JSON_ARRAY, false}, {"reordered", BM_JSON_STRING, false}, \
    {"piled", BM_JSON_STRING, false}, {"padded", BM_JSON_STRING, false}, {"scalars", BM_JSON_ARRAY, false}, \
    {"rope_defaults", BM_JSON_ARRAY, false}
/* clang-format on */

/* Checks the values of a section, which may be NULL. */
bool bm_naming_check(const bm_json *section, bm_error *err);

/* Adds a checked section behind what `naming` has already. */
bool bm_naming_add(bm_naming *naming, const bm_json *section, bm_error *err);

/* Adds the sections' "variants" that are for this config of the language model. */
bool bm_naming_add_variants(bm_naming *naming, const bm_json *config, bm_error *err);
void bm_naming_free(bm_naming *naming);

bool bm_naming_has(const bm_naming *naming, bm_naming_set set, const char *tensor);

/* Whether the runtime holds the tensor in another layout or with other values. */
bool bm_naming_transforms(const bm_naming *naming, const char *tensor);

/* Append a tensor's name in the runtime, and the reverse. Stacking is not theirs to do. */
void bm_naming_rename(const bm_naming *naming, const char *name, bm_text *out);
void bm_naming_undo(const bm_naming *naming, const char *name, bm_text *out);

/* If a rule of "halves" has the module in the place `from` (0 for the whole, 1 or 2 for a half), gives all three. */
bool bm_naming_halves(const bm_naming *naming, const char *module, int from, bm_name modules[3]);

/* An expert's stack, before renames: "model.layers.3.mlp.switch_mlp.gate_proj.weight", or its ".bias". */
bm_name bm_naming_stack(const bm_naming *naming, const bm_module *expert);

/* Half 0 is the matrix's module in the runtime. Half 1 is NULL unless the runtime splits it. */
static inline const char *bm_naming_path(const bm_naming *naming, const bm_module *module, int half) {
    return naming ? module->paths[naming->convention - BM_CONVENTIONS][half] : NULL;
}

/* Gives the module this one name under every convention. */
static inline void bm_module_name_everywhere(bm_module *module, const char *name) {
    module->name = name;
    for (int i = 0; i < BM_CONVENTION_COUNT; i++) {
        module->paths[i][0] = name;
        module->paths[i][1] = NULL;
    }
}
