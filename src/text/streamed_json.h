/* For writing a tokenizer.json as text, since its tables as a tree would take ten times the memory. */
#pragma once

#include "base/json_cursor.h"

/* A token's bytes stay as they are, even where they are not UTF-8, so that no two tokens become one. */
static inline void bm_put_quoted(bm_text *out, bm_span string) {
    bm_text_append(out, "\"");
    for (size_t i = 0; i < string.length; i++) {
        unsigned char byte = (unsigned char)string.data[i];
        if (byte < ' ' || byte == '"' || byte == '\\')
            bm_text_format(out, "\\u%04x", byte);
        else
            bm_text_append_bytes(out, &byte, 1);
    }
    bm_text_append(out, "\"");
}

/* Unless the list has just been opened. */
static inline void bm_put_comma(bm_text *out) {
    if (out->length && !strchr("[{", out->data[out->length - 1]))
        bm_text_append(out, ",");
}
