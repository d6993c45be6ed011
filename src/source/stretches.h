/* Which stored bytes reading a matrix touches, for a store that fetches ahead. */
#pragma once

#include "source/matrix.h"

/* Appends the stretches under all of `matrix`, in about the order in which a reader needs them. */
bool bm_matrix_add_stretches(const bm_store *store, const bm_matrix *matrix, bm_stretches *stretches, bm_error *err);

/* The bytes that are swept once for every window of rows, because each row is scattered over them; otherwise 0. */
int64_t bm_matrix_swept_bytes(const bm_matrix *matrix);
