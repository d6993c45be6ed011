/* The page of --report: the files of page/, and one JSON value for them to draw (docs/reference/report.md). */
#pragma once

#include "check/pairs.h"
#include "report/groups.h"

/* The caller adds to it, and frees it. */
bm_json *bm_page_new(const char *command, const char *reproduce);

/* These add a model, and give its entry or NULL. Unless NULL, `compared` has the weight errors. */
bm_json *bm_page_add_plan(bm_json *page, const bm_plan *plan, const bm_pairs *compared, bm_error *err);
bm_json *bm_page_add_checkpoint(bm_json *page, const bm_source *model, const bm_pairs *compared, bm_error *err);

/* Takes the figures that `quality` has: "kl", "top1", "perplexity" and so on, and "layer_errors". */
void bm_page_put_quality(bm_json *entry, const bm_json *quality);

/* Call it for each layer in turn; `tokens` is [experts], or NULL where the layer has none. */
void bm_page_add_expert_tokens(bm_json *entry, const int64_t *tokens, int32_t experts);

/* At most what the page of a model takes in memory until it is written. */
int64_t bm_page_bytes(const bm_source *source);

bool bm_page_write(const bm_json *page, const char *path, bm_error *err);
