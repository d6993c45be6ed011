/* Whole files from a hub into the Hugging Face cache, where its own tools find them too. */
#pragma once

#include "store/place.h"

/* Brings those of the named files that the cache lacks, with about `memory` bytes of buffers. A file gets its name
 * only once it is whole, durable and of the SHA-256 that the hub lists. An interrupted download goes on. */
bool bm_download(const bm_place *place, const bm_names *names, int64_t memory, bm_error *err);
