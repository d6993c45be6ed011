/* The "forward" section that describes one model: that of its family's file, laid over those that it extends. This file
 * only finds and merges; engine/description.h gives the result its meaning. */
#pragma once

#include "model/family.h"

typedef struct bm_forward {
    bm_json *section; /* NULL if no family describes this type of model. Each sublayer's "like" is expanded */
    bm_text origin;   /* for messages: the --family files that had a part in it, or else the built-in family */
    bool stated;      /* a "forward" section was written for this type, and not merely inherited through "extends" */
    bool whole;       /* and for the outer type too: the language model is not inside a wrapper of another family */
} bm_forward;

/* `config` is the whole config.json, and may be NULL. The language model's model_type chooses. */
bool bm_forward_find(const bm_family *family, const bm_json *config, bm_forward *forward, bm_error *err);
void bm_forward_free(bm_forward *forward);

/* Appends the types of model that the built-in files describe, with commas between. */
void bm_forward_list_types(const bm_family *family, bm_text *out);

/* Checks the outline of one file's section. An absent section passes. */
bool bm_forward_check(const bm_json *section, bm_error *err);
