/* The JSON side files that loaders parse: the tokenizer's, the processor's and the generation config. */
#pragma once

#include "store/store.h"

/* Gives the name of the first that is cut short or is no JSON at all, or NULL; on failure, of the one that could not be
 * read. Files on a hub are not fetched for it. */
bool bm_store_find_cut_json(const bm_store *store, const char **name, bm_error *err);
