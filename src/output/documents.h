/* The output's files that are not weights. Each is durable when its function returns. */
#pragma once

#include "plan/plan.h"

#define BM_CARD_FILE "README.md"

/* The line before bitmill's section of a card. */
#define BM_CARD_OPENING "<!-- bitmill: begin -->"

typedef BM_LIST(bm_side_file) bm_side_files;

/* Appends the side files to copy: the plan's own if it has any, and otherwise the source's. `plan` may be NULL. */
bool bm_documents_side_files(const bm_plan *plan, const bm_store *source, bm_arena *arena, bm_side_files *side_files,
                             bm_error *err);

/* At least as many bytes as they all take. Fails if a side file cannot be copied. */
bool bm_documents_bytes(const bm_plan *plan, const bm_side_files *side_files, int64_t *bytes, bm_error *err);

/* `card` takes the place of the source's model card, unless it is empty. */
bool bm_documents_copy_side_files(const bm_side_files *side_files, const bm_text *card, const char *folder,
                                  bm_error *err);

/* Replaces the card of a finished folder. */
bool bm_documents_write_card(const bm_text *card, const char *folder, bm_error *err);

/* Appends what `old`, which may be empty, is to become. */
typedef bool bm_card_editor(const void *context, const bm_text *old, bm_text *card, bm_error *err);

/* Changes the card of any finished folder, or gives it one. */
bool bm_documents_edit_card(const char *folder, bm_card_editor *edit, const void *context, bm_error *err);

/* The manifests, then the index, and last config.json. */
bool bm_documents_write(const bm_plan *plan, const char *folder, bm_error *err);
