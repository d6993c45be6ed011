#include "base/unicode.h"

#include "base/file.h"
#include "base/sizes.h"

#include <utf8proc.h>

typedef struct {
    const char *mark;
    size_t mark_length, unit_bytes;
    bool big_endian;
} encoding;

/* UTF-32 first: its little-endian mark starts with UTF-16's. */
static const encoding MARKED[] = {
    {"\xFF\xFE\0\0", 4, 4, false}, {"\0\0\xFE\xFF", 4, 4, true},  {"\xFF\xFE", 2, 2, false},
    {"\xFE\xFF", 2, 2, true},      {"\xEF\xBB\xBF", 3, 1, false},
};

static encoding detect(const bm_text *text) {
    const char *data = bm_text_string(text);
    for (size_t i = 0; i < BM_COUNT(MARKED); i++)
        if (text->length >= MARKED[i].mark_length && memcmp(data, MARKED[i].mark, MARKED[i].mark_length) == 0)
            return MARKED[i];
    /* Unmarked UTF-32 that starts with an ASCII character has three bytes of four zero. */
    if (text->length >= 4 && !data[1] && !data[2] && !data[0] != !data[3])
        return (encoding){"", 0, 4, !data[0]};
    /* Unmarked UTF-16 that starts with two ASCII characters has every second byte zero. */
    if (text->length >= 4 && !data[0] != !data[1] && !data[0] == !data[2] && !data[1] == !data[3])
        return (encoding){"", 0, 2, !data[0]};
    return (encoding){"", 0, 1, false};
}

static uint32_t unit_at(const unsigned char *bytes, const encoding *from) {
    uint32_t unit = 0;
    for (size_t i = 0; i < from->unit_bytes; i++)
        unit |= (uint32_t)bytes[i] << 8 * (from->big_endian ? from->unit_bytes - 1 - i : i);
    return unit;
}

/* The bytes that one character takes, or 0 where there is none. */
static size_t next_point(const unsigned char *at, size_t left, const encoding *from, utf8proc_int32_t *point) {
    if (from->unit_bytes == 1)
        return (size_t)bm_max(utf8proc_iterate(at, (utf8proc_ssize_t)left, point), 0);
    if (left < from->unit_bytes)
        return 0;
    uint32_t unit = unit_at(at, from);
    if (from->unit_bytes == 2 && left >= 4 && unit >> 10 == 0x36 && unit_at(at + 2, from) >> 10 == 0x37) {
        *point = (utf8proc_int32_t)(0x10000 + ((unit & 0x3FF) << 10) + (unit_at(at + 2, from) & 0x3FF));
        return 4;
    }
    *point = (utf8proc_int32_t)unit;
    return utf8proc_codepoint_valid(*point) ? from->unit_bytes : 0;
}

bool bm_decode_text(bm_text *text, const char *name, bm_error *err) {
    encoding from = detect(text);
    bool in_place = from.unit_bytes == 1 && !from.mark_length;
    bm_text decoded = {0};
    int64_t line = 1;
    for (size_t at = from.mark_length, length = 0; at < text->length; at += length) {
        utf8proc_int32_t point = 0;
        length = next_point((const unsigned char *)text->data + at, text->length - at, &from, &point);
        if (!length) {
            bm_text_free(&decoded);
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: line %lld is not valid UTF-%zu text; save the file as UTF-8",
                           name, (long long)line, from.unit_bytes * 8);
        }
        line += point == '\n';
        utf8proc_uint8_t bytes[4];
        if (!in_place)
            bm_text_append_bytes(&decoded, bytes, (size_t)utf8proc_encode_char(point, bytes));
    }
    if (!in_place) {
        bm_text_free(text);
        *text = decoded;
    }
    return bm_text_check(text, err);
}

bool bm_refuse_lfs_pointer(const char *start, size_t length, const char *path, bm_error *err) {
    static const char POINTER[] = "version https://git-lfs";
    if (length >= sizeof POINTER - 1 && memcmp(start, POINTER, sizeof POINTER - 1) == 0)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path);
    return true;
}

bool bm_read_text(const char *path, int64_t limit, bm_text *text, bm_error *err) {
    return bm_read_file(path, limit, text, err) && bm_refuse_lfs_pointer(text->data, text->length, path, err) &&
           bm_decode_text(text, path, err);
}
