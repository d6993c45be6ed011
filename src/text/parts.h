/* A normalizer, pre-tokenizer or decoder in a tokenizer.json is one part with a `type`, or a Sequence of parts. */
#pragma once

#include "base/json.h"

typedef struct bm_part_type {
    const char *name;
    bool (*read)(void *target, const bm_json *part, bm_error *err);
} bm_part_type;

typedef struct bm_part_kind {
    const char *name;         /* for messages */
    const char *sequence_key; /* under which a Sequence lists its parts */
    const bm_part_type *types;
    size_t type_count;
} bm_part_kind;

/* Reads each part in order, and refuses by name a type that `kind` lacks. NULL has no parts. */
bool bm_parts_read(const bm_part_kind *kind, const bm_json *json, void *target, bm_error *err);
