/* The output's README.md: the source's model card, with a section on this checkpoint above its text. */
#pragma once

#include "measure/statistics.h"
#include "mill/tuned_tiles.h"

/* How a plan was carried out. Only `plan` is required. */
typedef struct bm_making {
    const bm_plan *plan;
    const bm_statistics *statistics;
    const bm_tuned_tiles *tuned_tiles;
    const bm_json *quality;      /* "kl" and "tokens", and perhaps more, on held-out calibration text */
    const bm_json *scales;       /* as bm_report_scales puts them */
    bm_names texts;              /* the files that it calibrated on; none if the model wrote the text */
    const char *statistics_file; /* the job's --stats, if it has that */
    const char *base_model;      /* the source's name on a hub, if the user has given it */
} bm_making;

/* Appends the card, which depends on nothing but `making` and the source's card. */
bool bm_card_compose(const bm_making *making, bm_observer *observer, bm_text *card, bm_error *err);

/* A bm_card_editor, whose context is an array of reasons: puts them in place of how to load the checkpoint. */
bool bm_card_mark_unsound(const void *reasons, const bm_text *old, bm_text *card, bm_error *err);

/* A bm_card_editor, whose context is a bm_making: names its base model in a card that was composed of the same plan. */
bool bm_card_name_base(const void *making, const bm_text *old, bm_text *card, bm_error *err);

/* Appends what was really done to the matrices: "`weighted` for 210 matrices; `search` for 1". `quote` stands on both
 * sides of each rounding's name. */
void bm_describe_rounding(const bm_making *making, const char *quote, bm_text *out);
