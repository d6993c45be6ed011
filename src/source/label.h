/* What a model is called in the files that bitmill writes, which hold no local path. */
#pragma once

#include "source/source.h"

/* "owner/model" if it was read from a hub or from a snapshot in a hub's cache. Otherwise its folder's own name, so only
 * a hub's name has a slash. */
bm_name bm_source_label(const bm_source *source);
bm_name bm_store_label(const bm_store *store);

/* "owner/model@commit" for the same two kinds; otherwise empty. */
bm_name bm_source_revision(const bm_source *source);

/* The model's own name, for its files: without an owner, or the type that a GGUF file's name ends with. */
bm_name bm_source_stem(const bm_source *source);
