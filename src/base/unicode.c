#include "base/unicode.h"

#include "base/file.h"
#include "base/sizes.h"

#include <errno.h>
#include <iconv.h>
#include <utf8proc.h>

/* UTF-32 first: its little-endian mark starts with UTF-16's. */
static const struct {
    const char *mark, *encoding;
    size_t length;
} MARKS[] = {{"\xFF\xFE\0\0", "UTF-32LE", 4},
             {"\0\0\xFE\xFF", "UTF-32BE", 4},
             {"\xFF\xFE", "UTF-16LE", 2},
             {"\xFE\xFF", "UTF-16BE", 2},
             {"\xEF\xBB\xBF", "UTF-8", 3}};

/* `valid` is the UTF-8 that comes before the fault. */
static bool refuse(bm_span valid, const char *encoding, const char *name, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s: line %lld is not valid %s text; save the file as UTF-8", name,
                   (long long)bm_line_of(valid, valid.data + valid.length), encoding);
}

static bool convert(bm_text *text, size_t start, const char *encoding, const char *name, bm_error *err) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return bm_fail_system(err, errno, "%s: cannot read %s (save the file as UTF-8)", name, encoding);
    bm_text decoded = {0};
    bm_text_repeat(&decoded, 0, text->length + text->length / 2);
    char *from = text->data + start, *to = decoded.data;
    size_t left = text->length - start, room = decoded.length;
    bool ok =
        bm_text_check(&decoded, err) && (iconv(converter, &from, &left, &to, &room) != (size_t)-1 ||
                                         refuse((bm_span){decoded.data, decoded.length - room}, encoding, name, err));
    iconv_close(converter);
    decoded.length -= room;
    bm_text_free(text);
    *text = decoded;
    return ok;
}

bool bm_decode_text(bm_text *text, const char *name, bm_error *err) {
    bm_span whole = bm_span_of(text);
    for (size_t i = 0; i < BM_COUNT(MARKS); i++)
        if (bm_span_starts_with(whole, (bm_span){MARKS[i].mark, MARKS[i].length}))
            return convert(text, MARKS[i].length, MARKS[i].encoding, name, err);
    if (memchr(whole.data, 0, (size_t)bm_min((int64_t)whole.length, 4))) /* it could pass for UTF-8 */
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: starts with a zero byte, as UTF-16 without a byte-order mark does; save the file as UTF-8",
                       name);
    size_t valid = bm_valid_utf8_length(whole);
    return valid == whole.length || refuse((bm_span){whole.data, valid}, "UTF-8", name, err);
}

size_t bm_valid_utf8_length(bm_span text) {
    size_t at = 0;
    utf8proc_int32_t point = 0;
    for (utf8proc_ssize_t taken = 1; at < text.length && taken > 0; at += (size_t)bm_max(taken, 0))
        taken =
            utf8proc_iterate((const utf8proc_uint8_t *)text.data + at, (utf8proc_ssize_t)(text.length - at), &point);
    return at;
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
