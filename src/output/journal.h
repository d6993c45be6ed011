/* The file that marks a folder as unfinished: what is being written there, and how far each part has come. Its locks
 * keep runs apart, and on NFS also make each see what the others wrote. See docs/reference/journal.md. */
#pragma once

#include "base/file.h"

enum { BM_MOST_PARTS = 4096, BM_LANES = 16 };

/* Counts the changes to how a job's inputs are derived, such as the text that a model writes. An unfinished folder is
 * finished in the edition that began it. */
enum { BM_EDITION = 2 };

typedef struct bm_digest {
    char text[33];
} bm_digest;

/* What must be the same for work to be shared or taken up again. */
typedef struct bm_journal_header {
    bm_digest job;
    int parts;       /* 0 if nothing was begun */
    uint64_t start;  /* tells this beginning from any other; a record of another is void */
    char commit[41]; /* of a source on a hub; otherwise empty */
    int edition;
} bm_journal_header;

/* One machine's copy of the source. Each is a digest, and the last two are 0 where they are not known. */
typedef struct bm_copy {
    uint64_t place, state; /* where it is, and when it was last modified */
    uint64_t stamp;        /* of its files' inodes and their times of change, which no program can set */
    uint64_t content;      /* of the bytes that the part's work depends on */
} bm_copy;

typedef struct bm_progress_record {
    bm_copy source;         /* as this part saw it; zero if it has recorded nothing */
    int64_t rows[BM_LANES]; /* from the start of each of its lanes, this many are durable; see schedule.h */
    int64_t layers;         /* so are this many layers of `tuned`: first any that go backward, then those it rounds */
    int fidelity;           /* the worst of those rows', where codes are converted: 0 exact, 1 rounded, 2 requantized */
    bool done;
} bm_progress_record;

/* Whether it records any work. */
bool bm_progress_is_begun(const bm_progress_record *record);

/* Opens or makes the journal, and waits until no other run is setting it up or finishing. That exclusion lasts until
 * bm_journal_release. `*gone` says that the folder was finished meanwhile. */
bool bm_journal_open(bm_file *journal, const char *path, bm_error *err);
bool bm_journal_acquire(const bm_file *journal, bool *gone, bm_error *err);
void bm_journal_release(const bm_file *journal);

bool bm_journal_read_header(const bm_file *journal, bm_journal_header *header, bm_error *err);

/* Empties it. Writing a header then begins a job, and sets its `start`. */
bool bm_journal_clear(const bm_file *journal, bm_error *err);
bool bm_journal_write_header(const bm_file *journal, bm_journal_header *header, bm_error *err);

/* Takes parts `first` to `last`, counted from 0, until the journal is closed. False if a living run holds any. */
bool bm_journal_claim(const bm_file *journal, int first, int last);
void bm_journal_unclaim(const bm_file *journal, int first, int last);

/* A record that was never written, or was torn, reads as all zero. */
bool bm_journal_read(const bm_file *journal, const bm_journal_header *header, int part, bm_progress_record *record,
                     bm_error *err);
bool bm_journal_write(const bm_file *journal, const bm_journal_header *header, int part,
                      const bm_progress_record *record, bm_error *err);

/* Whether the open file is still the one at its path. */
bool bm_file_is_in_place(const bm_file *file);
