/* Reading logical matrices. Each thread has a reader of its own, whose buffers grow as needed up to a known size. */
#pragma once

#include "scheme/tile.h"
#include "source/matrix.h"
#include "source/watch.h"

typedef struct bm_reader bm_reader;

/* Layouts whose rows are scattered on disk are read ahead by about `window_bytes`; a few MiB serve well. */
bm_reader *bm_reader_new(const bm_store *store, const bm_kernels *kernels, int64_t window_bytes, bm_error *err);
void bm_reader_free(bm_reader *reader);

/* Before its first read: has the scales of all that it reads judged. The watch outlives the reader. */
void bm_reader_watch(bm_reader *reader, bm_watch *watch);

/* Shows its watch, if it has one, some values of a plain tensor that were read without it. */
bool bm_reader_watch_floats(const bm_reader *reader, const bm_stored *stored, float peak, const float *values,
                            bm_error *err);

/* The most that a reader holds while reading this matrix. */
int64_t bm_reader_bytes(const bm_matrix *matrix, int64_t window_bytes);

/* How many of its rows are read ahead at once; 1 if it is not scattered. Ranges of this size waste nothing. */
int64_t bm_reader_window_rows(const bm_matrix *matrix, int64_t window_bytes);

/* Decodes any number of rows into `values`, [count][cols]. Integer tensors are read as their numbers. A value that is
 * not finite is an error that names the file, the tensor and the place. Unless NULL, `peak` is raised to the largest
 * magnitude. */
bool bm_read_values(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *values,
                    float *peak, bm_error *err);

/* The same, for the peak alone. `scratch` has room for the values. */
bool bm_read_peak(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *scratch, float *peak,
                  bm_error *err);

/* The type of a matrix that is consecutive rows of a plain tensor, and BM_DTYPE_COUNT for any other. */
bm_dtype bm_matrix_stored_type(const bm_matrix *matrix);

/* Rows of such a matrix in that type, unexamined. */
bool bm_read_as_stored(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, void *data,
                       bm_error *err);

/* Fills a tile, which is on the stored grid, with the rows from `first` of a direct, quantized matrix, or of
 * such matrices of one scheme that are interleaved whole. */
bool bm_read_codes(bm_reader *reader, const bm_matrix *matrix, int64_t first, bm_tile *tile, bm_error *err);

/* Reads ahead in a matrix that is all of a quantized module, and says how many rows from `first` are at hand. Until
 * other rows are read, bm_read_codes also takes bands (packing.h) of those. */
bool bm_read_ahead_rows(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t *count, bm_error *err);
