/* The steps that turn a store's modules into a source's weights. Private to this folder. */
#pragma once

#include "source/source.h"

enum { BM_MAX_LAYERS = 4096, BM_MAX_EXPERTS = 65536 };

typedef struct bm_survey {
    bm_source *source;
    const char **tensors; /* [stored.count]: each one's name in the published model, ".weight" included */
    bm_map by_tensor;     /* the reverse */
    int64_t layer_limit;  /* layers numbered from here on are MTP's */
    bm_text scratch;
} bm_survey;

/* roles.c: what a name says. */

/* The number in the first all-digit segment of `name`, or -1. `start` and `end` are set to that segment's bounds. */
int64_t bm_first_number(const char *name, const char **start, const char **end);

/* Whether a module or tensor called `leaf` shares the parent of `name`. */
bool bm_survey_beside(const bm_survey *survey, const char *name, const char *leaf);

/* The role by the family's rules for towers, or by all its others. BM_ROLE_OTHER if none fits. */
bm_role bm_survey_role(const bm_survey *survey, const char *name, bool towers);

/* Completes a module from its name, shape and, for an expert, block and leaf. `role` is its role within its layer. */
bool bm_survey_describe(bm_survey *survey, bm_module *module, bm_role role, bm_error *err);

/* Finds roles from shapes where names gave none, and counts what stays in doubt. */
bool bm_survey_guess(bm_survey *survey, bm_error *err);

/* arrange.c: appends the weights that stored module `index` holds. */
bool bm_survey_arrange(bm_survey *survey, size_t index, bm_error *err);

/* A stored module as one tensor of no particular kind, under this name. */
bool bm_survey_start_weight(bm_survey *survey, const bm_stored *stored, const char *tensor, bm_weight *weight,
                            bm_error *err);

/* as_stored.c: the first makes the source one that is taken as it is stored, and the second then stands in for
 * bm_survey_arrange. */
bool bm_survey_forget_naming(bm_source *source, bm_error *err);
bool bm_survey_take_as_stored(bm_survey *survey, size_t index, bm_error *err);

/* idle_biases.c: takes biases out of the weights that a quantizer added. */
bool bm_survey_drop_idle_biases(bm_survey *survey, bm_observer *observer, bm_error *err);

/* order.c: sorts the weights and builds the source's indexes. */
bool bm_survey_order(bm_source *source, bm_error *err);
