/* What a manifest or a quantization config declares, read as its own loader reads it. It describes a source, or serves
 * as a recipe. It remembers which of its entries matched, so it serves one thread at a time. */
#pragma once

#include "format/format.h"

/* Detects the kind of `json`: any format's manifest, or a config.json that holds one. Gives NULL in `declaration` if
 * nothing is declared. A feature that bitmill cannot read is refused by name. `json` is shared, so it may be freed
 * but not changed; `name` is for errors. */
bool bm_declaration_read(const bm_json *json, const char *name, bm_declaration **declaration, bm_error *err);

/* Reads another copy of `own`'s manifest. Where its loaders never look at "quant_method", any label is passed over. */
bool bm_declaration_read_copy(const bm_declaration *own, const bm_json *json, const char *name, bm_declaration **copy,
                              bm_error *err);

/* Reads the most telling of the files in a checkpoint's folder. */
bool bm_declaration_of_store(const bm_store *store, bm_declaration **declaration, bm_error *err);
void bm_declaration_free(bm_declaration *declaration);

/* Fields of a manifest that its format's parser does not know, and refuses: the first of each sort, or NULL. */
typedef struct bm_stray_fields {
    const char *stops_all;     /* in every runtime */
    const char *stops_library; /* only where the vendor's library reads the whole manifest, as in transformers */
} bm_stray_fields;

typedef struct bm_declared {
    const char *kind;        /* a format's name, or "fp8" or "mxfp4" for the releases that are only ever sources */
    const bm_format *format; /* that writes such a checkpoint, or for those releases the closest that does */
    const bm_json *manifest; /* the part of the JSON that declares */
    bm_scheme base;          /* the scheme of most modules, as far as the manifest alone tells */
    int64_t entries;         /* how many modules, patterns and exclusions it lists */
    bool fp8_kv_cache;
    bool other_kv_cache;    /* quantized, but not to FP8 */
    bool other_activations; /* some are quantized in a way that no scheme describes */
    int64_t alignment;      /* of an aligned container; otherwise 0 */
    double nominal_bpw;     /* above 0 for the record of a vendor's allocator: its target, by its own count */
    const char *method;     /* how the original was rounded, if the manifest shows that it was not plainly; or NULL */
    const char *unwritable; /* a declared feature that bitmill can read in a source but does not write; or NULL */
    bm_stray_fields stray;
} bm_declared;

const bm_declared *bm_declaration_facts(const bm_declaration *declaration);

typedef struct bm_verdict {
    bm_scheme scheme;  /* `keep` if the manifest leaves it as the source has it; BM_PLAIN if it excludes or casts it */
    bool casts;        /* the manifest states this plain type; any other BM_PLAIN only means "not quantized" */
    const char *entry; /* the key or pattern that decided, which the declaration owns; NULL for its general setting */
    bool inherited; /* the manifest lies over a release, such as FP8 under NVFP4 experts, and this is the release's */
    bool dropped;   /* the manifest lists every tensor, and not this one */
} bm_verdict;

/* Takes any module, matrix or not, and matches it under all its names. */
bm_verdict bm_declaration_resolve(bm_declaration *declaration, const bm_module *module);

/* Counts the entries that have matched no module so far. */
bm_tally bm_declaration_unmatched(const bm_declaration *declaration);

/* Adds to `result` what the manifest alone tells: "schemes", an object from each scheme's name to its entry count. */
void bm_declaration_summarise(const bm_declaration *declaration, bm_json *result);
