/* A repository can hold a symbolic link to any file of the machine that clones it. Copying one would publish that. */
#pragma once

#include "store/store.h"

/* Whether the file is a link to something that is not plainly a model's. Sound links stay in the model's folder, or
 * lead to a cache's blob, to the same name beside the weights' own target, or to a file named as side files are. */
bool bm_store_link_strays(const bm_store *store, const char *name);
