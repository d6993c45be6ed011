#include "report/table.h"

#include "base/map.h"
#include "base/sizes.h"
#include "model/module.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_COLUMNS = 16, GAP = 2, LINE = 80, LEAST_TEXT = 8 };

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

static bool is_too_long(const bm_table *table, size_t cell, size_t columns, size_t longest) {
    return table->columns[cell % columns] == 'l' && characters(&table->cells.items[cell]) > longest;
}

/* Gives the whole width, where a text of over `longest` characters takes `mark` instead. */
static size_t measure(const bm_table *table, size_t columns, size_t longest, size_t mark, size_t *widths) {
    size_t total = GAP * (columns - 1);
    memset(widths, 0, columns * sizeof *widths);
    for (size_t i = 0; i < table->cells.count; i++) {
        size_t width = is_too_long(table, i, columns, longest) ? mark : characters(&table->cells.items[i]);
        total += width > widths[i % columns] ? width - widths[i % columns] : 0;
        widths[i % columns] = width > widths[i % columns] ? width : widths[i % columns];
    }
    return total;
}

/* Moves the longest texts into numbered notes, until a line has room for the rest. */
static void take_notes(bm_table *table, size_t columns, bm_text *notes) {
    size_t widths[MOST_COLUMNS], longest = LINE, mark = strlen(bm_name_of("[%zu]", table->cells.count / columns).text);
    while (longest > LEAST_TEXT && measure(table, columns, longest, mark, widths) > LINE)
        longest--;
    bm_map numbers = {0};
    bm_arena arena = {0};
    bm_error ignored;
    int64_t count = 0;
    for (size_t i = 0; i < table->cells.count; i++) {
        bm_text *cell = &table->cells.items[i];
        if (!is_too_long(table, i, columns, longest))
            continue;
        int64_t number = bm_map_get(&numbers, cell->data);
        if (number < 0) {
            const char *key = bm_arena_copy(&arena, cell->data, &ignored);
            table->failed |= !key || !bm_map_put(&numbers, key, number = ++count, &ignored);
            bm_text_format(notes, "[%lld] %s\n", (long long)number, cell->data);
        }
        bm_text_clear(cell);
        bm_text_format(cell, "[%lld]", (long long)number);
    }
    bm_map_free(&numbers);
    bm_arena_free(&arena);
}

void bm_table_finish(bm_table *table, bm_text *out) {
    size_t columns = (size_t)bm_min((int64_t)strlen(table->columns), MOST_COLUMNS), widths[MOST_COLUMNS];
    bm_text notes = {0};
    take_notes(table, columns, &notes);
    measure(table, columns, SIZE_MAX, 0, widths);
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
    bm_text_append(out, bm_text_string(&notes));
    out->failed |= table->failed || notes.failed;
    bm_text_free(&notes);
    free(table->cells.items);
    *table = (bm_table){0};
}
