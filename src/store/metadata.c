#include "store/metadata.h"

#include <stdlib.h>

void bm_metadata_free(bm_metadata *metadata) {
    for (size_t i = 0; i < metadata->lists.count; i++)
        bm_text_free(&metadata->lists.items[i].bytes);
    free(metadata->lists.items);
    free(metadata->as_read.items);
    bm_json_free(metadata->values);
    bm_json_free(metadata->vectors);
    free(metadata->rearrangements.items);
    bm_arena_free(&metadata->arena);
    *metadata = (bm_metadata){0};
}

bm_metadata_list *bm_metadata_add_list(bm_metadata *metadata, const char *key, bm_metadata_type type, bm_error *err) {
    const char *copy = bm_arena_copy(&metadata->arena, key, err);
    bm_metadata_list *list = copy ? BM_PUSH(&metadata->lists, err) : NULL;
    if (list)
        *list = (bm_metadata_list){.key = copy, .type = type};
    return list;
}

bool bm_metadata_copy_list(bm_metadata *metadata, const bm_metadata_list *list, bm_error *err) {
    bm_metadata_list *copy = bm_metadata_add_list(metadata, list->key, list->type, err);
    if (!copy)
        return false;
    copy->count = list->count;
    bm_text_append_bytes(&copy->bytes, bm_text_string(&list->bytes), list->bytes.length);
    return bm_text_check(&copy->bytes, err);
}

bool bm_metadata_merge(bm_metadata *metadata, const bm_metadata *other, bm_error *err) {
    for (bm_json_member m = bm_json_first(other->values); m.key; m = bm_json_next(m))
        bm_json_put_copy(metadata->values, m.key, m.value);
    for (size_t i = 0; i < other->lists.count; i++)
        if (!bm_metadata_copy_list(metadata, &other->lists.items[i], err))
            return false;
    return bm_json_check(metadata->values, err);
}

const bm_metadata_list *bm_metadata_find_list(const bm_metadata *metadata, const char *key, bm_metadata_type type) {
    for (size_t i = 0; i < metadata->lists.count; i++)
        if (bm_equal(metadata->lists.items[i].key, key) && metadata->lists.items[i].type == type)
            return &metadata->lists.items[i];
    return NULL;
}

void bm_metadata_append_string(bm_text *bytes, bm_span string) {
    uint64_t length = string.length;
    bm_text_append_bytes(bytes, &length, sizeof length);
    bm_text_append_bytes(bytes, string.data, string.length);
}

bm_span bm_metadata_take_string(bm_span *rest) {
    uint64_t length = 0;
    memcpy(&length, rest->data, sizeof length);
    bm_span string = {rest->data + sizeof length, (size_t)length};
    *rest = bm_span_from(*rest, sizeof length + string.length);
    return string;
}
