/* A family's section for llama.cpp, worked out for one model. llama.cpp computes by an architecture's name and the keys
 * under it, and silently assumes whatever is missing. The section has formulas for both ways:
 *
 *   config.json --forward--> arithmetic --"keys"--> GGUF's keys --"config"--> config.json --forward--> arithmetic
 *
 * "config" says what llama.cpp makes of the keys. So a file is right if the last arithmetic is the first. */
#pragma once

#include "format/formats/gguf/gguf.h"
#include "model/formula.h"
#include "model/lineage.h"

/* llama.cpp's own limit. */
enum { BM_GGUF_MOST_LAYERS = 512 };

typedef struct bm_formulas {
    const bm_naming *naming;
    const bm_json *values; /* what the names stand for: one object, or a list of one for each layer */
    bm_scope scope;        /* but for its `values` */
    bm_json *terms;        /* for each layer, an object of `layer` and the section's "terms" */
} bm_formulas;

static inline const bm_naming *bm_gguf_naming(const bm_family *family) {
    return &family->namings[BM_CONVENTION_GGUF];
}

/* Set the first three members before, and free `terms` even after a failure. */
bool bm_formulas_open(bm_formulas *f, int64_t layers, bm_error *err);

/* A formula has its value in the first layer where that is not null. In a list of one, it gives a list of its value in
 * every layer. A number or a flag is itself. The caller frees `*value`. */
bool bm_formulas_value(const bm_formulas *f, const bm_json *written, bm_json **value, bm_error *err);

/* The values of the formulas in the section's object of this name, of which some may be null. */
bm_json *bm_formulas_values(const bm_formulas *f, const char *name, bm_error *err);

/* Sets `*unmet` to the text of the first of the section's "needs" that is false in some layer, or to nothing. */
bool bm_formulas_needs(const bm_formulas *f, bm_name *unmet, bm_error *err);

/* layouts.c: the section's "layouts", by a file's keys. */
bool bm_gguf_add_rearrangements(const bm_formulas *f, bm_metadata *metadata, bm_error *err);

/* scalars.c: the section's "scalars", from the model's tensors to lists among the keys; and back, as a store's tensors.
 */
bool bm_gguf_write_scalars(const bm_describing *model, bm_metadata *metadata, bm_error *err);
bool bm_gguf_read_scalars(bm_store *store, const bm_naming *naming, bm_error *err);

/* config.c */

/* What llama.cpp makes of an architecture's keys, as a config of some family. */
typedef struct bm_gguf_reading {
    const char *architecture;
    const bm_json *keys; /* without the architecture's name; with the vectors, under their tensors' names */
    bm_scope scope;
    const bm_names *family_files;

    bm_family *family; /* NULL if none has the architecture */
    bm_json *config;
    bm_formulas formulas;
    bm_name unmet;
} bm_gguf_reading;

/* Set the first four members before. */
bool bm_gguf_reading_open(bm_gguf_reading *r, bm_error *err);
void bm_gguf_reading_close(bm_gguf_reading *r);
