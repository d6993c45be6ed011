/* Measured quality in Markdown: a card's line, and the table of several models. */
#pragma once

#include "base/file.h"
#include "base/json.h"

/* Only `figures` is required. */
typedef struct bm_card_score {
    const bm_json *figures;  /* as `eval` gives them for one model, with its "name"; NULL if there are none */
    const bm_json *siblings; /* an array of such, this model's among them */
    const char *source;      /* the label of the model that they were held against, unless that is the base model */
    bm_names texts;          /* what they were scored on; none for text held out of the calibration */
} bm_card_score;

/* Appends the card's line on quality. */
void bm_describe_score(const bm_card_score *score, bm_text *out);

/* Appends the table of the siblings, with the row of `figures` marked, and a line on what it measures. */
void bm_describe_siblings(const bm_card_score *score, bm_text *out);

/* A bm_card_editor, whose context is a bm_card_score: puts both into any card, in place of those before. */
bool bm_card_put_score(const void *score, const bm_text *old, bm_text *card, bm_error *err);
