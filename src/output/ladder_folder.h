/* A ladder's own folder: the lock that keeps other runs out, and the record by which a run knows the rungs that an
 * earlier one finished. See docs/reference/journal.md. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "output/journal.h"

#define BM_LADDER_RECORD "bitmill.ladder.json"

/* Zero-initialise; bm_ladder_folder_close follows, whatever happens. */
typedef struct bm_ladder_folder {
    const char *path, *record_path, *gradients;
    bm_json *record;
    int lock; /* a descriptor of the folder, or 0 */
    bm_arena arena;
} bm_ladder_folder;

/* Reads the record, if there is one, and changes nothing. */
bool bm_ladder_folder_open(bm_ladder_folder *folder, const char *path, bm_error *err);

/* Makes the folder, and fails if another run is in it or it has fewer than `bytes` free. */
bool bm_ladder_folder_enter(bm_ladder_folder *folder, int64_t bytes, bm_error *err);

/* What is recorded of a rung, or NULL: its "job"; "unsound", if it is or may yet be; and once it is checked, "output".
 */
const bm_json *bm_ladder_folder_rung(const bm_ladder_folder *folder, const char *name);

/* Each of these is durable when it returns. A rung is begun once its folder holds nothing older. */
bool bm_ladder_folder_begin_rung(bm_ladder_folder *folder, const char *name, bm_digest job, bool may_be_unsound,
                                 bm_error *err);
bool bm_ladder_folder_finish_rung(bm_ladder_folder *folder, const char *name, bm_digest output, const bm_json *unsound,
                                  bm_error *err);
bool bm_ladder_folder_claim_report(bm_ladder_folder *folder, const char *report, bm_error *err);

/* Whether an earlier run wrote a report under this name. */
bool bm_ladder_folder_has_report(const bm_ladder_folder *folder, const char *report);

bool bm_ladder_folder_remove_work(const bm_ladder_folder *folder, bm_error *err);
void bm_ladder_folder_close(bm_ladder_folder *folder);
