/* A file of work in progress, such as tuned rounding's gradients. It says itself what it is of, by a key, and how far
 * it has come, by a small record, so it serves any run with the same key. */
#pragma once

#include "output/journal.h"

enum { BM_RECORD_BYTES = 224 };

/* Zero-initialised means closed. */
typedef struct bm_workfile {
    bm_file file;
    bm_digest key;
    int64_t bytes; /* that are its owner's, from the start */
} bm_workfile;

/* Opens the file at `path` if it has this key and size, and reads its record. Otherwise it stays closed, and the record
 * is zeroed. It fails if another run has it open. bm_workfile_close follows, whatever happens. */
bool bm_workfile_open(bm_workfile *work, const char *path, bm_digest key, int64_t bytes, void *record, size_t size,
                      bm_error *err);

/* After that, puts a file of zeros at the path. It fails unless the disk has room for `beside` more bytes too, and then
 * gives the `advice`. */
bool bm_workfile_create(bm_workfile *work, const char *path, int64_t beside, const char *advice, bm_error *err);

/* Makes all that was written durable, and then the record. */
bool bm_workfile_record(const bm_workfile *work, const void *record, size_t size, bm_error *err);

void bm_workfile_close(bm_workfile *work);
