/* The files of --text as one run of token ids, and the windows cut from it. */
#pragma once

#include "text/tokenizer.h"

/* What one --text gave. Its tokens end before `end`, and start where those of the one before end. */
typedef struct bm_corpus_part {
    const char *path; /* borrowed, for messages */
    int64_t end;
} bm_corpus_part;

typedef struct bm_corpus {
    const char *path; /* borrowed, for messages */
    bm_tokens tokens;
    BM_LIST(bm_corpus_part) parts;
    bm_observer *observer;
    bm_names *used; /* unless NULL, cutting it lists there the paths that give windows */
} bm_corpus;

typedef struct bm_corpus_request {
    const char *path;   /* a file, a folder or hf://datasets/... */
    bm_names more;      /* others like it, to follow */
    const char *column; /* the key to read of each record, or NULL */
    int64_t memory;     /* a file too large to read within this many bytes is refused */
    bm_observer *observer;
} bm_corpus_request;

/* Reads plain text, or JSON records with text, ids or conversations. The model's tokenizer and chat template are loaded
 * only if a file needs them, and are freed again. Every id is below `vocabulary`, the rows of the model's embedding. On
 * failure there is nothing to free. */
bool bm_corpus_read(bm_corpus *corpus, const bm_corpus_request *request, const bm_store *model, int64_t vocabulary,
                    bm_error *err);
void bm_corpus_free(bm_corpus *corpus);

/* Windows own their ids, so the corpus may be freed once they are cut. Release with free(windows.ids). */
typedef struct bm_windows {
    int32_t *ids; /* [count][length] */
    int64_t count, length;
} bm_windows;

/* How many whole windows the corpus holds. */
int64_t bm_corpus_capacity(const bm_corpus *corpus, int64_t length);

/* These take an equal share of the windows from each part, as far as it has them, and warn of one that is left out.
 * With too little text, they fail and say how much is needed. */

/* The first windows of each part, `count` in all. */
bool bm_corpus_first(const bm_corpus *corpus, int64_t count, int64_t length, bm_windows *windows, bm_error *err);

/* `count` windows spread evenly over each part, the same ones whatever `held_count`; and in `held`, `held_count` more
 * that share no token with them. `held` may be NULL if `held_count` is 0. */
bool bm_corpus_spread(const bm_corpus *corpus, int64_t count, int64_t held_count, int64_t length, bm_windows *windows,
                      bm_windows *held, bm_error *err);

/* Up to `held_count` windows, or none, that bm_corpus_spread has left over with these arguments. */
bool bm_corpus_further(const bm_corpus *corpus, int64_t count, int64_t held_count, int64_t length, bm_windows *further,
                       bm_error *err);
