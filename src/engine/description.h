/* What a family's "forward" section says of one model, as typed settings: for the whole, and for each sublayer of each
 * layer. docs/forward.md teaches the section. */
#pragma once

#include "engine/blocks/blocks.h"
#include "engine/blocks/widening.h"
#include "model/forward.h"

/* forward.model */
typedef struct bm_model_settings {
    int64_t layers, hidden;
    int64_t vocabulary; /* 0: whatever the embedding has */
    bm_norm_style norm;
    const char *final_norm;
    double embedding_scale;
    bool embedding_by_root; /* the embedding is also multiplied by the root of `hidden` */
    double residual_scale, logit_scale, logit_divisor;
    bool head_bias;
    const char *layer_scale; /* a tensor of each layer: one number, by which it multiplies the residual at its end */
    double logit_cap;        /* see bm_network */
    int64_t longest;         /* the most tokens for which the description holds; 0 for any number */
    int64_t diffusion_block; /* see bm_network.block */
    bm_stream_settings streams;
    bm_altup_settings altup;
    bm_layer_input_settings layer_inputs;
} bm_model_settings;

extern const bm_setting BM_MODEL_SETTINGS[];

/* One sublayer of one layer: x + norm_after(block(norm_before(x))), or the same through hyper-connections. */
typedef struct bm_sublayer {
    const bm_block *block; /* NULL if the layer has nothing in this place */
    void *settings;        /* the block's; the caller frees it */
    const char *scope;     /* precedes the names of the block's tensors, but not of the next three */
    const char *norm_before, *norm_after;
    const char *streams; /* the stem of its hyper-connection's tensors */
    const char *name;    /* in the family file */
    const char *lender;  /* see bm_carry */
    int64_t beside;      /* an earlier place whose input it shares, or -1 */
    double input_scale, output_scale;
} bm_sublayer;

/* Finds the source's section, and fails for any mistake in it, whatever the config says. Where no family describes the
 * model, `forward->section` is NULL. Free it even after a failure. */
bool bm_description_open(const bm_source *source, bm_forward *forward, bm_error *err);

/* These two read the config, and fail through the builder. */
bool bm_describe_model(bm_builder *b, const bm_forward *forward, bm_model_settings *model);

/* The sublayer of `b->layer` at one of bm_places_in_layer places. */
bool bm_describe_sublayer(bm_builder *b, const bm_forward *forward, size_t place, bm_sublayer *sublayer);

/* The last layer that borrows from that sublayer, whose name is given; 0 if none does. */
int32_t bm_last_borrower(bm_builder *b, const bm_forward *forward, size_t place, const char *name);

enum { BM_MOST_PLACES = 16 };

size_t bm_places_in_layer(const bm_forward *forward);
