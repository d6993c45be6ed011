/* The "targets" section of family files: what each runtime makes of the family. docs/families.md describes it. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "base/pattern.h"
#include "model/module.h"
#include "scheme/scheme.h"

/* Packed matrices that one runtime cannot load. A part that is NULL does not narrow it. The family's data owns the
 * strings and arrays. */
typedef struct bm_limit {
    const char *runtime, *why;
    const bm_json *formats;          /* an array of names */
    const bm_json *schemes, *except; /* arrays of globs over schemes' names */
    bm_regex *tensors;
    const bm_json *config; /* keys and the values that they must have; NULL for any model */
    bool keeps_floats;     /* a plan leaves such matrices in floats by default; otherwise the plan is refused */
    bool alone;            /* it is only for a matrix that lacks the other members of its unit */
    bool cut;              /* it is only for a model that is cut over several GPUs */
    bool silent;           /* the runtime computes wrongly with them, and reports nothing */
} bm_limit;

/* What one file says of one runtime. */
typedef struct bm_target_section {
    const char *runtime;
    const bm_json *json;
} bm_target_section;

/* Of a family and those that it builds on, in order of precedence. Zero-initialise. */
typedef struct bm_family_targets {
    BM_LIST(bm_limit) limits;
    BM_LIST(bm_target_section) sections;
} bm_family_targets;

/* Checks a file's section, which may be NULL. Its units and renames, and the names of runtimes and formats, are left to
 * those that know them. */
bool bm_targets_check(const bm_json *section, bm_error *err);

/* Adds a checked section behind what `targets` has already. */
bool bm_targets_add(bm_family_targets *targets, const bm_json *section, bm_error *err);

/* Whether the config has each key of the object `values`, which may be NULL, with the same value. An inner
 * object, too, may have more members than those. */
bool bm_config_gives(const bm_json *config, const bm_json *values);

/* Forgets the limits that are for another config of the language model. */
void bm_targets_narrow(bm_family_targets *targets, const bm_json *config);
void bm_targets_free(bm_family_targets *targets);

/* A key of the runtime's section, from the file of highest precedence that has it; or NULL. */
const bm_json *bm_targets_setting(const bm_family_targets *targets, const char *runtime, const char *key);
bool bm_targets_flag(const bm_family_targets *targets, const char *runtime, const char *key);

/* The format that the runtime alone implies for this family, or NULL for the runtime's usual one. */
const char *bm_targets_format(const bm_family_targets *targets, const char *runtime);

/* Whether the runtime's class for this family lets the head, the embedding, a router or a tower be packed. */
bool bm_targets_packs(const bm_family_targets *targets, const char *runtime, bm_role role);

/* Whether vLLM builds the head without a name, so that only a manifest's general setting reaches it. */
bool bm_targets_unnamed_head(const bm_family_targets *targets);

/* Why the runtime does not load the scales of an FP8 KV cache for this family, or NULL if it does. */
const char *bm_targets_no_kv_scales(const bm_family_targets *targets, const char *runtime);

/* Appends the name that the runtime gives a module, by the first of its renames that fits. False if none does. */
bool bm_targets_rename(const bm_family_targets *targets, const char *runtime, const char *name, bm_text *out);

/* Whether a test has loaded models of this type in the runtime. */
bool bm_targets_tested(const bm_family_targets *targets, const char *runtime, const char *model_type);

/* The first limit that rules out this matrix in this packed scheme, or NULL. With no module, the first that rules out
 * every quantized model of the family in this format. */
const bm_limit *bm_targets_limit(const bm_family_targets *targets, const char *runtime, const char *format, int ranks,
                                 const bm_module *module, bm_scheme scheme);
