/* The output's files that are not weights. Each is durable when its function returns. */
#pragma once

#include "plan/plan.h"

#define BM_CARD_FILE "README.md"

/* Appends the names of the side files to copy. */
bool bm_papers_side_files(const bm_plan *plan, bm_arena *arena, bm_names *side_files, bm_error *err);

/* At least as many bytes as they all take. Fails if a side file cannot be copied. */
bool bm_papers_bytes(const bm_plan *plan, const bm_names *side_files, int64_t *bytes, bm_error *err);

/* `card` takes the place of the source's model card, unless it is empty. */
bool bm_papers_copy_side_files(const bm_plan *plan, const bm_names *side_files, const bm_text *card, const char *folder,
                               bm_error *err);
bool bm_papers_write_card(const bm_text *card, const char *folder, bm_error *err);

/* The manifests, then the index, and last config.json. */
bool bm_papers_write(const bm_plan *plan, const char *folder, bm_error *err);
