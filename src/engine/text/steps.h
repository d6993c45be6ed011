/* A normalizer or a pre-tokenizer, as a chain of simple steps. Each step takes a piece of text and hands the next one
 * a changed piece or several smaller ones, so no list of pieces is ever held. */
#pragma once

#include "base/memory.h"
#include "engine/text/matcher.h"

typedef enum bm_step_kind {
    BM_STEP_NORMALIZE,
    BM_STEP_REPLACE,
    BM_STEP_PREFIX,
    BM_STEP_SPLIT,
    BM_STEP_SPELL_BYTES
} bm_step_kind;

typedef enum bm_prefix_rule { BM_PREFIX_ALWAYS, BM_PREFIX_IF_ABSENT, BM_PREFIX_FIRST_IF_ABSENT } bm_prefix_rule;

/* What a split does with its matches. */
typedef enum bm_split_rule {
    BM_SPLIT_REMOVED,
    BM_SPLIT_ISOLATED,
    BM_SPLIT_WITH_PREVIOUS,
    BM_SPLIT_WITH_NEXT,
    BM_SPLIT_CONTIGUOUS
} bm_split_rule;

typedef struct bm_step {
    bm_step_kind kind;
    bm_matcher *matcher; /* to replace or split at */
    bm_text text;        /* the replacement or the prefix */
    bm_prefix_rule prefix;
    bm_split_rule split;
    bool inverted;                /* a split treats what lies between its matches as the matches */
    bool composed, compatibility; /* the normal form */
    bm_text changed;              /* scratch: the piece that the next step sees */
} bm_step;

/* Zero-initialise. */
typedef BM_LIST(bm_step) bm_steps;

/* `json` may be NULL, for no steps. */
bool bm_normalizer_read(bm_steps *steps, const bm_json *json, bm_error *err);
bool bm_pre_tokenizer_read(bm_steps *steps, const bm_json *json, bm_error *err);
void bm_steps_free(bm_steps *steps);

typedef struct bm_piece {
    bm_span text;
    bool first; /* it starts the whole text */
} bm_piece;

static inline bm_piece bm_piece_between(bm_piece piece, size_t start, size_t end) {
    return (bm_piece){bm_span_between(piece.text, start, end), piece.first && !start};
}

typedef bool bm_piece_sink(void *context, bm_piece piece, bm_error *err);

/* Calls `sink` with each resulting piece, in order. None is empty. */
bool bm_steps_run(bm_steps *steps, bm_piece piece, bm_piece_sink *sink, void *context, bm_error *err);

/* What Metaspace means in a pre-tokenizer and in a decoder. */
typedef struct bm_metaspace {
    bm_span mark; /* stands for a space; borrowed from the JSON */
    bool prefixed, first_only, split;
} bm_metaspace;

bool bm_metaspace_read(bm_metaspace *metaspace, const bm_json *json, bm_error *err);
