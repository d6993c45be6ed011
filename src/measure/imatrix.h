/* llama.cpp's importance matrices: the mean squares of statistics.h under GGUF's names, with no peaks. There are two
 * forms, told apart by their first bytes. For a weight NAME of E matrices (1 unless it is a stack) with K inputs:
 *
 *   GGUF     "general.type" is "imatrix". F32 NAME.in_sum2 [E, K] holds sums of x², and F32 NAME.counts [E, 1] how
 *            many tokens each sum has.
 *   legacy   i32 entries, then for each: i32 length | NAME | i32 calls | i32 E * K | F32 means, times `calls`. */
#pragma once

#include "source/source.h"

#define BM_IMATRIX_SUMS ".in_sum2"
#define BM_IMATRIX_COUNTS ".counts"

typedef struct bm_imatrix_entry {
    const char *name;       /* "blk.3.ffn_up.weight" */
    int64_t offset, values; /* of its F32 sums in the file */
    int64_t matrices;       /* 0 in the legacy form, which does not say */
    const float *counts;    /* [matrices]; in the legacy form one number, the calls */
} bm_imatrix_entry;

/* Zero-initialise. The sums stay on disk. Once open, threads may share it. */
typedef struct bm_imatrix {
    bm_file file;
    BM_LIST(bm_imatrix_entry) entries;
    bm_map by_name;
    bm_arena arena;
} bm_imatrix;

/* Whether the file starts as one of the two forms does. A model in GGUF does too, and fails to open. */
bool bm_may_be_imatrix(const char *path);

/* Close it whatever the outcome. */
bool bm_imatrix_open(bm_imatrix *imatrix, const char *path, bm_error *err);
void bm_imatrix_close(bm_imatrix *imatrix);

/* The matrix's name in an imatrix. Empty if the family has none for it, or GGUF holds it with other inputs. */
bool bm_imatrix_name(const bm_source *source, const bm_module *module, bm_name *name, bm_error *err);

/* Gives the matrix's entry, or NULL if it has none. Fails if that has another shape, or is not of so many `matrices`.
 */
bool bm_imatrix_find(const bm_imatrix *imatrix, const bm_source *source, const bm_module *module, int64_t matrices,
                     const bm_imatrix_entry **entry, bm_error *err);

/* `count` of the entry's mean squares, from `first`. Those of a matrix that saw no token are zeros. */
bool bm_imatrix_read(const bm_imatrix *imatrix, const bm_imatrix_entry *entry, int64_t first, int64_t count,
                     float *means, bm_error *err);

/* The tokens that one of the entry's matrices saw; very many where the file does not say. */
int64_t bm_imatrix_tokens(const bm_imatrix_entry *entry, int64_t matrix);
