#include "report/table.h"

#include "base/sizes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_COLUMNS = 16, GAP = 2 };

void bm_table_cell(bm_table *table, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    bm_error ignored;
    bm_text *cell = BM_PUSH(&table->cells, &ignored);
    if (cell)
        bm_text_append_printable(cell, text);
    table->failed |= !cell || cell->failed;
}

void bm_table_heading(bm_table *table, const char *cells) {
    for (size_t length = 0;; cells += length + 1) {
        length = strcspn(cells, "|");
        bm_table_cell(table, "%.*s", (int)length, cells);
        if (!cells[length])
            return;
    }
}

static size_t characters(const bm_text *cell) {
    size_t count = 0;
    for (size_t i = 0; i < cell->length; i++)
        count += ((unsigned char)cell->data[i] & 0xC0) != 0x80;
    return count;
}

void bm_table_finish(bm_table *table, bm_text *out) {
    size_t columns = (size_t)bm_min((int64_t)strlen(table->columns), MOST_COLUMNS), widths[MOST_COLUMNS] = {0};
    for (size_t i = 0; i < table->cells.count; i++)
        widths[i % columns] = (size_t)bm_max((int64_t)widths[i % columns], (int64_t)characters(&table->cells.items[i]));
    size_t owed = 0; /* spaces are written only once something follows them */
    for (size_t i = 0; i < table->cells.count; i++) {
        bm_text *cell = &table->cells.items[i];
        size_t column = i % columns, padding = widths[column] - characters(cell);
        size_t before = table->columns[column] == 'r' ? padding : 0;
        owed += before;
        if (cell->length) {
            bm_text_repeat(out, ' ', owed);
            bm_text_append(out, cell->data);
            owed = 0;
        }
        owed += padding - before + GAP;
        if (column == columns - 1) {
            bm_text_append(out, "\n");
            owed = 0;
        }
        bm_text_free(cell);
    }
    out->failed |= table->failed;
    free(table->cells.items);
    *table = (bm_table){0};
}
