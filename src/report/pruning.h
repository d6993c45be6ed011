/* What was pruned of a source, as JSON and as text. Nothing is added for a source that is whole. */
#pragma once

#include "source/source.h"

void bm_report_pruning(const bm_source *source, bm_json *result);
void bm_show_pruning(const bm_json *result, bm_text *out);

/* A line of a card's list of facts. */
void bm_describe_pruning(const bm_source *source, bm_text *out);
