/* Names from a model or a user, in Markdown that shows them as text. */
#pragma once

#include "base/file.h"
#include "base/text.h"

/* Appends a code span. */
void bm_markdown_code(const char *text, bm_text *out);

/* The same within a table, where a bar would end the cell. */
void bm_markdown_cell(const char *text, bm_text *out);

/* The same for a path. Markdown is published, so of a local one it gives only the last part. */
void bm_markdown_file_name(const char *path, bm_text *out);
void bm_markdown_file_names(bm_names paths, bm_text *out);
