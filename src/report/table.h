/* Columns of text for a terminal. Cells may come from a model: they are made printable here. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

/* Start with .columns set to one letter a column, 'l' or 'r' for its alignment. */
typedef struct bm_table {
    const char *columns;
    BM_LIST(bm_text) cells; /* row after row */
    bool failed;
} bm_table;

void bm_table_cell(bm_table *table, const char *format, ...) BM_PRINTF(2);

/* A row of fixed cells, separated by '|'. */
void bm_table_heading(bm_table *table, const char *cells);

/* Appends the table to `out` and frees it. It fits 80 columns: where it would not, the longest cells of its 'l' columns
 * stand below it, as numbered notes. */
void bm_table_finish(bm_table *table, bm_text *out);
