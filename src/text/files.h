/* The files that --text names, and their contents as UTF-8. */
#pragma once

#include "base/file.h"
#include "base/observer.h"

/* Appends the path, or if it is a folder the files below it, in natural order of their names. Hidden ones are left
 * out, and those that describe a data set. */
bool bm_list_text_files(const char *path, bm_arena *arena, bm_names *files, bm_error *err);

/* Reads a file, a pipe or a file of a hub's data set, with LF for every line end. It is refused unless it can be
 * tokenized within `memory` bytes. */
bool bm_read_text_file(const char *path, int64_t memory, bm_observer *observer, bm_text *file, bm_error *err);
