#include "text/parts.h"

bool bm_parts_read(const bm_part_kind *kind, const bm_json *json, void *target, bm_error *err) {
    if (!json)
        return true;
    const char *type = bm_json_get_string(json, "type");
    if (!type)
        return bm_fail(err, BITMILL_ERROR_INPUT, "a %s has no `type`", kind->name);
    for (size_t i = 0; i < kind->type_count; i++)
        if (bm_equal(type, kind->types[i].name))
            return kind->types[i].read(target, json, err) || bm_fail_within(err, "the %s '%s'", kind->name, type);
    if (!bm_equal(type, "Sequence"))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "the %s '%s' is not supported", kind->name, type);
    const bm_json *parts = bm_json_get(json, kind->sequence_key);
    if (bm_json_type_of(parts) != BM_JSON_ARRAY)
        return bm_fail(err, BITMILL_ERROR_INPUT, "a Sequence has no list of `%s`", kind->sequence_key);
    for (size_t i = 0; i < bm_json_count(parts); i++)
        if (!bm_parts_read(kind, bm_json_at(parts, i), target, err))
            return false;
    return true;
}
