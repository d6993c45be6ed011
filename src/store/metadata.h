/* What a self-describing container holds in place of config.json and the tokenizer's files: typed values under keys. */
#pragma once

#include "base/json_cursor.h"
#include "store/rearrangement.h"

/* The types of values, under GGUF's numbers. */
typedef enum bm_metadata_type {
    BM_META_U8,
    BM_META_I8,
    BM_META_U16,
    BM_META_I16,
    BM_META_U32,
    BM_META_I32,
    BM_META_F32,
    BM_META_BOOL,
    BM_META_STRING,
    BM_META_LIST,
    BM_META_U64,
    BM_META_I64,
    BM_META_F64,
    BM_META_TYPES
} bm_metadata_type;

/* A list stays in its stored form, since a vocabulary as a JSON tree would take ten times the memory. */
typedef struct bm_metadata_list {
    const char *key;
    bm_metadata_type type;
    int64_t count;
    int64_t offset; /* of its bytes, if it was read from a file */
    bm_text bytes;  /* little-endian numbers; or for each string, 8 bytes of length and then its text */
} bm_metadata_list;

/* A value that is no list, in its stored form. */
typedef struct bm_metadata_entry {
    const char *key;
    bm_metadata_type type;
    bm_span bytes;
} bm_metadata_entry;

/* Zero-initialise, and give it `values`. */
typedef struct bm_metadata {
    bm_json *values; /* an object of all but the lists. Whole numbers are written as u32, and others as f32 */
    BM_LIST(bm_metadata_list) lists;
    BM_LIST(bm_metadata_entry) as_read; /* `values` again, if they came from a file, whose types JSON does not keep */

    /* If not NULL, a source's keys, which are written to the byte but for those that are here too, if only as null. */
    const struct bm_metadata *inherited;
    bm_rearrangements rearrangements;

    /* Tensors that follow from the settings and from no weight, to be written with them; or NULL. It is an object of
     * lists of numbers, each to be a vector of F32. */
    bm_json *vectors;
    bm_arena arena;
} bm_metadata;

void bm_metadata_free(bm_metadata *metadata);

/* An empty list, which is valid until the next is added. */
bm_metadata_list *bm_metadata_add_list(bm_metadata *metadata, const char *key, bm_metadata_type type, bm_error *err);

bool bm_metadata_copy_list(bm_metadata *metadata, const bm_metadata_list *list, bm_error *err);

/* Adds copies of the other's values and lists. */
bool bm_metadata_merge(bm_metadata *metadata, const bm_metadata *other, bm_error *err);

/* NULL unless there is such a list, of this type. */
const bm_metadata_list *bm_metadata_find_list(const bm_metadata *metadata, const char *key, bm_metadata_type type);

/* Appends a string in its stored form. */
void bm_metadata_append_string(bm_text *bytes, bm_span string);

/* Takes the first string off what is left of a list's bytes, which must hold one. */
bm_span bm_metadata_take_string(bm_span *rest);
