/* The inside of a declaration. A dialect is one kind of manifest: how to tell it, read it and resolve its names. */
#pragma once

#include "format/list.h"
#include "format/manifest/clauses.h"
#include "format/manifest/declaration.h"

/* A verdict with the clause behind it, which is NULL for the general setting. */
typedef struct bm_ruling {
    bm_verdict verdict;
    bm_clause *clause;
    bool doubtful; /* the manifest is silent, and its loaders differ */
} bm_ruling;

/* How a dialect's manifests and loaders differ from the plainest kind. */
enum {
    BM_BY_OVERRIDES = 1 << 0,          /* a module that differs is named by its path; there are no exclusions */
    BM_FLOATS_NEED_NO_WORD = 1 << 1,   /* a matrix can be put back as floats without a change to the manifest */
    BM_SCALES_MEAN_QUANTIZED = 1 << 2, /* the general setting holds for whatever has scales, and for nothing else */
    BM_APART_FROM_CONFIG = 1 << 3,     /* it is a file of its own that names modules, and config.json says nothing */
    BM_LISTS_EVERY_TENSOR = 1 << 4,    /* quantized or not */
    BM_MAY_BE_ALL_FLOATS = 1 << 5,     /* it may describe a checkpoint that has no codes */
    BM_RELEASE = 1 << 6,             /* of a maker's release, whose code knows exceptions that the config leaves out */
    BM_OVER_RELEASE = 1 << 7,        /* a release's config may stay beside it */
    BM_FILE_BEFORE_CONFIG = 1 << 8,  /* in config.json it gives way to a manifest in a file */
    BM_FOUND_BESIDE_CONFIG = 1 << 9, /* servers find its file even where config.json says nothing */
    BM_LOADERS_DEFINE_IT = 1 << 10,  /* its tool loads nothing; runtimes do, and ignore an input scale too many */
    BM_DRAFTS_BY_UNIT = 1 << 11      /* a draft model may look its exclusions up by fused names only */
};

typedef struct bm_dialect {
    const char *kind;
    const bm_format *format;
    unsigned traits;
    const char *also_reads; /* the other formats whose layouts its loaders read, as words; or NULL */
    bool tensors_decide;    /* its loaders leave a module in float if it is stored so, whatever the manifest says */
    bool (*detect)(const bm_json *manifest);
    bool (*read)(bm_declaration *declaration, bm_error *err); /* from facts.manifest */
    bm_ruling (*resolve)(bm_declaration *declaration, const bm_module *module);
    bm_scheme (*as_declared)(bm_scheme scheme); /* if not NULL: the one name that it has for several schemes */

    /* If not NULL: the key of config.json that its loaders read before any other, whatever "quant_method" says there,
     * and whether a checkpoint's tensors can only be its own. */
    const char *own_key;
    bool (*owns)(const bm_store *store);

    /* If not NULL, it has several layouts. `label` makes a manifest name this one, and `misfit` says how a manifest
     * contradicts it, or nothing. */
    void (*label)(const bm_encoding *encoding, bool zeros_less_one, bool reordered, bm_json *manifest);
    bm_name (*misfit)(const bm_encoding *encoding, const bm_json *manifest);
} bm_dialect;

struct bm_declaration {
    bm_declared facts;
    const bm_dialect *dialect;
    bm_json *json; /* owns the manifest, and with it the clauses' keys */
    bm_clauses exclusions, settings;
    bm_clauses blocks; /* if any, the general setting holds only below these */
    bm_clauses leaves; /* if any, only for modules that these match */
    bm_clauses floats; /* modules that the checkpoint stores unquantized, where the dialect's tensors decide */
    /* Owned, or NULL: the release that this was laid over, which decides whatever this leaves alone. */
    bm_declaration *beneath;
    bool general;        /* facts.base holds for modules that no clause names */
    bool head;           /* the general setting covers the head */
    bool zeros_less_one; /* of GPTQ's layout */
    bool reordered;      /* columns are out of group order */
    bm_arena arena;
};

/* The dialect of a manifest, or NULL. */
const bm_dialect *bm_dialect_of(const bm_json *manifest);

static inline bool bm_declaration_is(const bm_declaration *declaration, unsigned trait) {
    return declaration->dialect->traits & trait;
}

static inline bool bm_dialect_reads(const bm_dialect *dialect, const char *layout) {
    return bm_equal(dialect->kind, layout) || (dialect->also_reads && bm_has_word(dialect->also_reads, layout));
}

/* Reads a manifest of a known kind, and takes it even on failure. */
bm_declaration *bm_declaration_new(const bm_dialect *dialect, bm_json *manifest, bm_error *err);

/* What the manifest says of a matrix of the checkpoint that it stands in, and whether that is so. */
bm_ruling bm_resolve_entry(bm_declaration *declaration, const bm_entry *entry);
bool bm_ruling_holds(const bm_declaration *declaration, const bm_ruling *ruling, const bm_entry *entry);

/* Whether a loader builds the same layer for both. */
static inline bool bm_loads_alike(bm_scheme a, bm_scheme b) {
    return bm_scheme_is_packed(a) ? bm_scheme_is_packed(b) && bm_scheme_declared_alike(a, b) : !bm_scheme_is_packed(b);
}

/* ---- For dialects ---- */

static inline bm_scheme bm_unquantized(void) {
    return bm_scheme_plain(BM_BF16);
}

static inline bm_ruling bm_ruling_by(bm_clause *clause) {
    return (bm_ruling){.verdict = {.scheme = clause->scheme, .entry = clause->key}, .clause = clause};
}

static inline bm_ruling bm_ruling_of(bm_scheme scheme) {
    return (bm_ruling){.verdict = {.scheme = scheme}};
}

static inline bool bm_is_linear(const bm_module *module) {
    return module->is_matrix && (module->is_linear || module->block);
}

/* The general setting as AutoRound, GPTQ and AWQ apply it: to the linear layers of the listed blocks, or else of the
 * decoder's. */
bm_ruling bm_ruling_in_blocks(bm_declaration *declaration, const bm_module *module);

/* Whether "quant_method" is this, in any case and with - for _. */
bool bm_method_is(const bm_json *manifest, const char *method);

/* Each refuses a value of the wrong type or range, naming `key`. An absent or null one leaves `value` as it is. */
bool bm_read_number(const bm_json *object, const char *key, int32_t least, int32_t most, int32_t *value, bm_error *err);
bool bm_read_flag(const bm_json *object, const char *key, bool *value, bm_error *err);
bool bm_expect(const bm_json *object, const char *key, bm_json_type type, bm_error *err);

/* A group size, where -1 means a whole row. */
bool bm_read_group(const bm_json *object, const char *key, int32_t *group, bm_error *err);

/* Adds each string of the list under `key`, and of lists within it. "re:" marks an expression where `matching` has
 * BM_MATCH_START. */
bool bm_read_list(const bm_json *object, const char *key, unsigned matching, bm_scheme scheme, bm_clauses *clauses,
                  bm_error *err);

/* Reads the prefixes under `key`: a list, or one string with commas. */
bool bm_read_blocks(bm_declaration *declaration, const char *key, bm_error *err);

/* The quantized scheme that most clauses give; `keep` if there is none. */
bm_scheme bm_commonest_scheme(const bm_clauses *clauses);

#define bm_refuse_feature(err, ...) \
    (bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, __VA_ARGS__), bm_fail_within(err, "unsupported feature"))
