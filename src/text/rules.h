/* A normalizer or a pre-tokenizer, as a chain of simple rules. Each rule takes a segment of text and hands the next one
 * a changed segment or several smaller ones, so no list of segments is ever held. */
#pragma once

#include "base/memory.h"
#include "text/matcher.h"

typedef enum bm_text_rule_kind {
    BM_TEXT_RULE_NORMALIZE,
    BM_TEXT_RULE_REPLACE,
    BM_TEXT_RULE_PREFIX,
    BM_TEXT_RULE_SPLIT,
    BM_TEXT_RULE_SPELL_BYTES
} bm_text_rule_kind;

typedef enum bm_prefix_behavior { BM_PREFIX_ALWAYS, BM_PREFIX_IF_ABSENT, BM_PREFIX_FIRST_IF_ABSENT } bm_prefix_behavior;

/* What a split does with its matches. */
typedef enum bm_split_behavior {
    BM_SPLIT_REMOVED,
    BM_SPLIT_ISOLATED,
    BM_SPLIT_WITH_PREVIOUS,
    BM_SPLIT_WITH_NEXT,
    BM_SPLIT_CONTIGUOUS
} bm_split_behavior;

typedef struct bm_text_rule {
    bm_text_rule_kind kind;
    bm_matcher *matcher; /* to replace or split at */
    bm_text text;        /* the replacement or the prefix */
    bm_prefix_behavior prefix;
    bm_split_behavior split;
    bool inverted;                /* a split treats what lies between its matches as the matches */
    bool composed, compatibility; /* the normal form */
    bm_text changed;              /* scratch: the segment that the next rule sees */
} bm_text_rule;

/* Zero-initialise. */
typedef BM_LIST(bm_text_rule) bm_text_rules;

/* `json` may be NULL, for no rules. */
bool bm_normalizer_read(bm_text_rules *rules, const bm_json *json, bm_error *err);
bool bm_pre_tokenizer_read(bm_text_rules *rules, const bm_json *json, bm_error *err);
void bm_text_rules_free(bm_text_rules *rules);

typedef struct bm_segment {
    bm_span text;
    bool first; /* it starts the whole text */
} bm_segment;

static inline bm_segment bm_segment_between(bm_segment segment, size_t start, size_t end) {
    return (bm_segment){bm_span_between(segment.text, start, end), segment.first && !start};
}

typedef bool bm_segment_sink(void *context, bm_segment segment, bm_error *err);

/* Calls `sink` with each resulting segment, in order. None is empty. */
bool bm_text_rules_run(bm_text_rules *rules, bm_segment segment, bm_segment_sink *sink, void *context, bm_error *err);

/* What Metaspace means in a pre-tokenizer and in a decoder. */
typedef struct bm_metaspace {
    bm_span mark; /* stands for a space; borrowed from the JSON */
    bool prefixed, first_only, split;
} bm_metaspace;

bool bm_metaspace_read(bm_metaspace *metaspace, const bm_json *json, bm_error *err);
