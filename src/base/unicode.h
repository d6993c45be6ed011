/* Text files as people save them. */
#pragma once

#include "base/json_cursor.h"

/* Makes `text` valid UTF-8 with no byte-order mark: from UTF-8, or from UTF-16 or UTF-32 that has one. Anything
 * else is refused with the line of the first bad byte. `name` is for messages. */
bool bm_decode_text(bm_text *text, const char *name, bm_error *err);

/* How many bytes come before the first that is no part of a character. */
size_t bm_valid_utf8_length(bm_span text);

/* bm_read_file, then bm_decode_text. A Git LFS pointer is refused. */
bool bm_read_text(const char *path, int64_t limit, bm_text *text, bm_error *err);

/* Fails when a file starts with these bytes because Git left a pointer in its place. */
bool bm_refuse_lfs_pointer(const char *start, size_t length, const char *path, bm_error *err);
