/* What the reader and the writer of compressed-tensors share. */
#pragma once

#include "format/manifest/writing.h"

/* The scheme of one member of "config_groups". `unwritable` is set if bitmill could not declare it again. */
bool bm_compressed_group(const char *name, const bm_json *group, bm_scheme *scheme, const char **unwritable,
                         bm_error *err);

bm_stray_fields bm_compressed_stray_fields(const bm_json *manifest);
void bm_compressed_remove_stray_fields(bm_json *manifest);
