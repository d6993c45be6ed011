#include "text/detokenizer.h"

#include "base/sizes.h"
#include "text/characters.h"
#include "text/parts.h"
#include "text/rules.h"

#include <ctype.h>
#include <stdlib.h>

/* Strings end to end. One is added by appending to `text`, then closing it. */
typedef struct {
    bm_text text;
    BM_LIST(size_t) ends;
} strings;

static bm_span string_at(const strings *list, size_t index) {
    return bm_span_between(bm_span_of(&list->text), index ? list->ends.items[index - 1] : 0, list->ends.items[index]);
}

/* Appends `last` to the open string and closes it. */
static bool close_with(strings *list, bm_span last, bm_error *err) {
    bm_text_append_bytes(&list->text, last.data, last.length);
    size_t *end = BM_PUSH(&list->ends, err);
    if (end)
        *end = list->text.length;
    return end && bm_text_check(&list->text, err);
}

static bool close_string(strings *list, bm_error *err) {
    return close_with(list, (bm_span){"", 0}, err);
}

static void free_strings(strings *list) {
    bm_text_free(&list->text);
    free(list->ends.items);
}

typedef struct bm_detokenizer_rule rule;

struct bm_detokenizer_rule {
    bool (*run)(const rule *s, const strings *in, strings *out, bm_error *err);
    bm_matcher *matcher;
    bm_text text;              /* the replacement, the character to strip, or the separator */
    bool removed_from_first;   /* matches in the first string are removed, not replaced */
    int64_t leading, trailing; /* how many to strip at most */
};

/* ---- The rules ---- */

static bool run_replace(const rule *s, const strings *in, strings *out, bm_error *err) {
    for (size_t i = 0; i < in->ends.count; i++) {
        bm_span replacement = i == 0 && s->removed_from_first ? (bm_span){"", 0} : bm_span_of(&s->text);
        if (!bm_matcher_replace(s->matcher, string_at(in, i), replacement, &out->text, err) || !close_string(out, err))
            return false;
    }
    return true;
}

static bool run_fuse(const rule *s, const strings *in, strings *out, bm_error *err) {
    for (size_t i = 0; i < in->ends.count; i++) {
        bm_text_append_bytes(&out->text, s->text.data, i ? s->text.length : 0);
        bm_text_append_bytes(&out->text, string_at(in, i).data, string_at(in, i).length);
    }
    return close_string(out, err);
}

static bool run_strip(const rule *s, const strings *in, strings *out, bm_error *err) {
    bm_span mark = bm_span_of(&s->text);
    for (size_t i = 0; i < in->ends.count; i++) {
        bm_span string = string_at(in, i);
        for (int64_t n = 0; n < s->leading && bm_span_starts_with(string, mark); n++)
            string = bm_span_from(string, mark.length);
        for (int64_t n = 0; n < s->trailing && string.length >= mark.length &&
                            bm_span_equal(bm_span_from(string, string.length - mark.length), mark);
             n++)
            string.length -= mark.length;
        if (!close_with(out, string, err))
            return false;
    }
    return true;
}

/* A token with a character outside the alphabet, as an added one may have, is its own bytes. */
static void append_unspelled(bm_text *bytes, bm_span token) {
    bool spelled = true;
    for (size_t at = 0; spelled && at < token.length;)
        spelled = bm_spelled_byte(bm_next_character(token, &at)) >= 0;
    if (!spelled)
        bm_text_append_bytes(bytes, token.data, token.length);
    for (size_t at = 0; spelled && at < token.length;)
        bm_text_repeat(bytes, (char)bm_spelled_byte(bm_next_character(token, &at)), 1);
}

static bool run_byte_level(const rule *s, const strings *in, strings *out, bm_error *err) {
    (void)s;
    bm_text bytes = {0};
    for (size_t i = 0; i < in->ends.count; i++)
        append_unspelled(&bytes, string_at(in, i));
    bm_append_repaired(&out->text, bm_span_of(&bytes));
    bool ok = bm_text_check(&bytes, err) && close_string(out, err);
    bm_text_free(&bytes);
    return ok;
}

static bool is_byte_token(bm_span token) {
    return token.length == 6 && bm_span_starts_with(token, (bm_span){"<0x", 3}) && token.data[5] == '>' &&
           isxdigit((unsigned char)token.data[3]) && isxdigit((unsigned char)token.data[4]);
}

/* A run of byte tokens is one string if it is valid as a whole, and otherwise a U+FFFD for each. */
static bool close_bytes(strings *out, bm_span bytes, bm_error *err) {
    if (bm_is_utf8(bytes))
        return !bytes.length || close_with(out, bytes, err);
    for (size_t i = 0; i < bytes.length; i++)
        if (!close_with(out, (bm_span){"\xEF\xBF\xBD", 3}, err))
            return false;
    return true;
}

static bool run_byte_fallback(const rule *s, const strings *in, strings *out, bm_error *err) {
    (void)s;
    bm_text bytes = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < in->ends.count; i++) {
        bm_text_clear(&bytes);
        for (; i < in->ends.count && is_byte_token(string_at(in, i)); i++)
            bm_text_repeat(&bytes, (char)strtol(string_at(in, i).data + 3, NULL, 16), 1);
        ok = bm_text_check(&bytes, err) && close_bytes(out, bm_span_of(&bytes), err) &&
             (i == in->ends.count || close_with(out, string_at(in, i), err));
    }
    bm_text_free(&bytes);
    return ok;
}

bool bm_detokenizer_run(const bm_detokenizer *decoder, const bm_span *tokens, size_t count, bm_text *out,
                        bm_error *err) {
    strings current = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = close_with(&current, tokens[i], err);
    for (size_t i = 0; ok && i < decoder->count; i++) {
        strings next = {0};
        ok = decoder->items[i].run(&decoder->items[i], &current, &next, err);
        free_strings(&current);
        current = next;
    }
    if (ok)
        bm_append_repaired(out, bm_span_of(&current.text));
    free_strings(&current);
    return ok && bm_text_check(out, err);
}

/* ---- Reading ---- */

/* Takes the rule's matcher, whether or not it succeeds. */
static bool add(bm_detokenizer *decoder, rule s, bm_span text, bm_error *err) {
    rule *added = BM_PUSH(decoder, err);
    if (!added) {
        bm_matcher_free(s.matcher);
        return false;
    }
    *added = s;
    bm_text_append_bytes(&added->text, text.data, text.length);
    return bm_text_check(&added->text, err);
}

static bm_span content_of(const bm_json *part) {
    return bm_span_of_json(bm_json_get(part, "content"));
}

static bool read_replace(void *decoder, const bm_json *part, bm_error *err) {
    rule s = {.run = run_replace, .matcher = bm_matcher_read(bm_json_get(part, "pattern"), err)};
    return s.matcher && add(decoder, s, content_of(part), err);
}

static bool read_metaspace(void *decoder, const bm_json *part, bm_error *err) {
    bm_metaspace m;
    if (!bm_metaspace_read(&m, part, err))
        return false;
    rule s = {.run = run_replace, .matcher = bm_matcher_literal(m.mark, err), .removed_from_first = m.prefixed};
    return s.matcher && add(decoder, s, (bm_span){" ", 1}, err);
}

static bool read_strip(void *decoder, const bm_json *part, bm_error *err) {
    if (!content_of(part).length)
        return bm_fail(err, BITMILL_ERROR_INPUT, "it has no `content`");
    rule s = {.run = run_strip,
              .leading = bm_json_get_integer(part, "start", 0),
              .trailing = bm_json_get_integer(part, "stop", 0)};
    return add(decoder, s, content_of(part), err);
}

static bool read_fuse(void *decoder, const bm_json *part, bm_error *err) {
    (void)part;
    return add(decoder, (rule){.run = run_fuse}, (bm_span){"", 0}, err);
}

static bool read_byte_level(void *decoder, const bm_json *part, bm_error *err) {
    (void)part;
    return add(decoder, (rule){.run = run_byte_level}, (bm_span){"", 0}, err);
}

static bool read_byte_fallback(void *decoder, const bm_json *part, bm_error *err) {
    (void)part;
    return add(decoder, (rule){.run = run_byte_fallback}, (bm_span){"", 0}, err);
}

bool bm_detokenizer_read(bm_detokenizer *decoder, const bm_json *json, bm_error *err) {
    static const bm_part_type TYPES[] = {
        {"ByteLevel", read_byte_level},
        {"ByteFallback", read_byte_fallback},
        {"Fuse", read_fuse},
        {"Metaspace", read_metaspace},
        {"Replace", read_replace},
        {"Strip", read_strip},
    };
    if (!json)
        return add(decoder, (rule){.run = run_fuse}, (bm_span){" ", 1}, err);
    return bm_parts_read(&(bm_part_kind){"decoder", "decoders", TYPES, BM_COUNT(TYPES)}, json, decoder, err);
}

void bm_detokenizer_free(bm_detokenizer *decoder) {
    for (size_t i = 0; i < decoder->count; i++) {
        bm_matcher_free(decoder->items[i].matcher);
        bm_text_free(&decoder->items[i].text);
    }
    free(decoder->items);
    *decoder = (bm_detokenizer){0};
}
