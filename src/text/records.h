/* Finding the records of a JSON corpus: one a line, several lines each, or all in one list. */
#pragma once

#include "base/json_cursor.h"

typedef struct bm_records {
    bm_span file, rest;
    const char *path;
    bool listed;   /* the file is one list */
    bm_span text;  /* of the current record */
    bm_json *json; /* the current record; NULL after the last */
} bm_records;

/* Whether a file holds records rather than plain text, by its name and how it starts. `column` may be NULL. */
bool bm_holds_records(const char *path, bm_span file, const char *column);

bm_records bm_records_start(const char *path, bm_span file);

/* Frees the current record and parses the next, unless its tree would take more than `memory` bytes. After stopping
 * early, free `json`. */
bool bm_records_next(bm_records *records, int64_t memory, bm_error *err);

/* Puts the file and the current record's line before the message. Returns false. */
bool bm_records_locate(const bm_records *records, bm_error *err);

/* Adds to the message a shell command that has transformers render a file of `messages` for `model`. */
void bm_records_advise_rendering(const bm_records *records, const char *model, bm_error *err);

/* Fails with a shell command that turns the file at `path` into `input_ids`, through a tokenizer that only transformers
 * can run. `records` is NULL for plain text. */
bool bm_refuse_other_tokenizer(const char *path, const bm_records *records, const char *model, bm_error *err);
