/* A file of a hub's data set: hf://datasets/owner/name[@revision]/path. */
#pragma once

#include "base/memory.h"
#include "base/observer.h"
#include "base/text.h"

static inline bool bm_is_hub_address(const char *path) {
    return bm_starts_with(path, "hf://");
}

/* Brings the file into the Hugging Face cache, unless it is over `most_bytes`, and gives its path there. */
const char *bm_fetch_data_file(const char *address, int64_t most_bytes, bm_observer *observer, bm_arena *arena,
                               bm_error *err);
