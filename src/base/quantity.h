/* Numbers as people write and read them. */
#pragma once

#include "base/error.h"

/* "24G", "24GB", "24GiB", "1.5 gb" or plain bytes. GB is decimal; G and GiB are binary. */
bool bm_parse_size(const char *text, int64_t *bytes, bm_error *err);
bool bm_parse_integer(const char *text, int64_t least, int64_t most, int64_t *value, bm_error *err);
bool bm_parse_positive(const char *text, double *value, bm_error *err);

/* Returned by value, for use as an argument: printf("%s", bm_show_size(n).text). */
typedef struct bm_shown {
    char text[96];
} bm_shown;

bm_shown bm_show_size(int64_t bytes);                   /* decimal, for files: "75.8 MB" */
bm_shown bm_show_memory(int64_t bytes);                 /* binary, rounded up, and valid for --memory: "512MiB" */
bm_shown bm_show_count(int64_t count);                  /* "36,670" */
bm_shown bm_show_seconds(double seconds);               /* "0.4 s", "3 min 20 s", "2 h 05 min" */
bm_shown bm_show_shape(const int64_t *shape, int rank); /* "[576, 1536]" */
