#include "text/characters.h"

#include "base/unicode.h"

#include "base/sizes.h"

#include <utf8proc.h>

enum { REPLACEMENT = 0xFFFD };

static bool continues(char byte) {
    return ((unsigned char)byte & 0xC0) == 0x80;
}

int32_t bm_next_character(bm_span text, size_t *at) {
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text.data + *at;
    utf8proc_int32_t character = *bytes;
    utf8proc_ssize_t length = *bytes < 0x80 ? 1 : utf8proc_iterate(bytes, (int64_t)(text.length - *at), &character);
    *at += (size_t)bm_max(length, 1);
    return length > 0 ? character : -1;
}

int32_t bm_previous_character(bm_span text, size_t *at) {
    do
        --*at;
    while (*at && continues(text.data[*at]));
    size_t start = *at;
    return bm_next_character(text, &start);
}

void bm_append_character(bm_text *text, int32_t character) {
    utf8proc_uint8_t bytes[4];
    bm_text_append_bytes(text, bytes, (size_t)utf8proc_encode_char(character, bytes));
}

bool bm_is_utf8(bm_span text) {
    return bm_valid_utf8_length(text) == text.length;
}

/* Whether two or three bytes are the start of a longer character. */
static bool is_unfinished(bm_span bytes) {
    char finished[4] = "\x80\x80\x80\x80";
    memcpy(finished, bytes.data, bytes.length);
    size_t length = 0;
    return bm_next_character((bm_span){finished, sizeof finished}, &length) >= 0 && length > bytes.length;
}

void bm_append_repaired(bm_text *out, bm_span bytes) {
    for (size_t at = 0; at < bytes.length;) {
        size_t start = at;
        int32_t character = bm_next_character(bytes, &at);
        while (character < 0 && at < bytes.length && is_unfinished(bm_span_between(bytes, start, at + 1)))
            at++;
        bm_append_character(out, character < 0 ? REPLACEMENT : character);
    }
}

static int32_t spelling(unsigned char byte) {
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
}

void bm_append_spelled(bm_text *out, bm_span bytes) {
    utf8proc_uint8_t batch[256];
    size_t used = 0;
    for (size_t i = 0; i < bytes.length; i++) {
        used += (size_t)utf8proc_encode_char(spelling((unsigned char)bytes.data[i]), batch + used);
        if (used + 2 > sizeof batch || i + 1 == bytes.length) {
            bm_text_append_bytes(out, batch, used);
            used = 0;
        }
    }
}

int bm_spelled_byte(int32_t character) {
    if (character < 0x100)
        return character > 0 && spelling((unsigned char)character) == character ? character : -1;
    if (character < 0x121)
        return character - 0x100;
    if (character < 0x143)
        return character - 0x121 + 0x7F;
    return character == 0x143 ? 0xAD : -1;
}
