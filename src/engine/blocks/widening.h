/* Two ways in which Gemma 3n and Gemma 4 give a model more room at little cost. Each spans the whole model, so they are
 * settings of that and no blocks. */
#pragma once

#include "engine/blocks/blocks.h"

/* ---- Per-layer embeddings: each layer has an input of its own for every token ---- */

typedef struct bm_layer_input_settings {
    int64_t width;      /* of each layer's; 0 for none */
    int64_t vocabulary; /* the table's rows; 0: the model's */

    /* Beside the layers. Both matrices give [layers][width], from a token and from its embedding. */
    const char *table, *projection, *projection_norm;

    /* Within each. */
    const char *gate, *output, *norm;
    bm_glu_settings glu;
} bm_layer_input_settings;

extern const bm_setting BM_LAYER_INPUT_SETTINGS[];

/* Sends the embedding on to every layer. That is narrower than their inputs together, so each makes its own. */
void bm_begin_layer_inputs(bm_builder *b, bm_value embedded);

/* norm(output(glu(gate x, the layer's input))) */
bm_value bm_layer_input(bm_builder *b, const bm_layer_input_settings *settings, bm_value x);

/* ---- Alternating updates (Baykal et al., 2023): the residual is several streams, of which layers compute the first
 * and predict the others ---- */

typedef struct bm_altup_settings {
    int64_t count; /* of streams; 0 for a plain residual */

    /* Beside the layers: the stems of numbered matrices that lead to each further stream, and back. */
    const char *spread, *merge;

    /* Within each, under `scope`. */
    const char *scope, *router, *router_norm, *prediction, *correction;
    const char *output_scale; /* [hidden] */
    bool output_scaled;       /* or else that is there but unused */
} bm_altup_settings;

extern const bm_setting BM_ALTUP_SETTINGS[];

bm_value bm_altup_spread(bm_builder *b, const bm_altup_settings *settings, bm_value embedded);
bm_value bm_altup_predict(bm_builder *b, const bm_altup_settings *settings, bm_value streams);

/* `predicted` is the first of `predictions`, and `computed` what the layer made of it. */
bm_value bm_altup_correct(bm_builder *b, const bm_altup_settings *settings, bm_value predictions, bm_value predicted,
                          bm_value computed);

/* The first stream, under the layer's scale. */
bm_value bm_altup_output(bm_builder *b, const bm_altup_settings *settings, bm_value streams);
bm_value bm_altup_add_to_others(bm_builder *b, bm_value streams, bm_value x);
bm_value bm_altup_merge(bm_builder *b, const bm_altup_settings *settings, bm_value streams);
