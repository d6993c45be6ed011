#include "base/json_size.h"

bm_json_extent bm_json_measure(const char *text, size_t length) {
    bm_json_extent extent = {0};
    bool quoted = false;
    for (size_t at = 0, start = 0; at < length; at++) {
        char c = text[at];
        if (quoted ? c == '"' : (c == '"' || c == ',' || c == '[' || c == '{')) {
            extent.values += c == '{' ? BM_JSON_OBJECT_VALUES : c != '"';
            quoted ^= c == '"';
            start = at;
        }
        extent.members += !quoted && c == ':';
        at += quoted && c == '\\';
        extent.longest = at - start > extent.longest ? at - start : extent.longest;
    }
    return extent;
}

int64_t bm_json_tree_bytes(bm_json_extent extent, size_t length) {
    enum { MEMBER_BYTES = 160 }; /* its key, and its places in a hash table that is just doubling */
    return extent.values * BM_JSON_VALUE_BYTES + extent.members * MEMBER_BYTES + (int64_t)(length + 2 * extent.longest);
}

int64_t bm_json_values(const bm_json *json) {
    int64_t values = bm_json_type_of(json) == BM_JSON_OBJECT ? BM_JSON_OBJECT_VALUES : 1;
    for (bm_json_member m = bm_json_first(json); m.key; m = bm_json_next(m))
        values += (int64_t)strlen(m.key) / BM_JSON_VALUE_BYTES + bm_json_values(m.value);
    for (size_t i = 0; bm_json_type_of(json) == BM_JSON_ARRAY && i < bm_json_count(json); i++)
        values += bm_json_values(bm_json_at(json, i));
    return values + (int64_t)bm_json_string_length(json) / BM_JSON_VALUE_BYTES;
}
