#include "report/card_frame.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/unicode.h"
#include "mill/papers.h"
#include "store/hub/repository.h"

#include <stdlib.h>

#define LARGEST_CARD BM_MIB

/* Our section stands between these lines. */
static const char OPENING[] = "<!-- bitmill: begin -->\n", CLOSING[] = "<!-- bitmill: end -->\n";

typedef struct span {
    const char *start, *end;
} span;

static span next_line(const char *at, const char *end) {
    const char *found = memchr(at, '\n', (size_t)(end - at));
    return (span){at, found ? found + 1 : end};
}

static bool begins(span text, const char *prefix) {
    return (size_t)(text.end - text.start) >= strlen(prefix) && !memcmp(text.start, prefix, strlen(prefix));
}

static bool is_blank(span text) {
    while (text.start < text.end && *text.start && strchr(" \t\r\n", *text.start))
        text.start++;
    return text.start == text.end;
}

static bool is_fence(span line) {
    return begins(line, "---") && is_blank((span){line.start + strlen("---"), line.end});
}

static void append(span text, bm_text *out) {
    bm_text_append_bytes(out, text.start, (size_t)(text.end - text.start));
}

/* Gives the lines between the fences and takes the front matter off `text`; or a span of NULLs. */
static span take_front_matter(span *text) {
    span line = next_line(text->start, text->end);
    while (line.end < text->end && is_blank(line))
        line = next_line(line.end, text->end);
    const char *first = line.end;
    for (bool open = is_fence(line); open && line.end < text->end;) {
        line = next_line(line.end, text->end);
        if (is_fence(line)) {
            text->start = line.end;
            return (span){first, line.start};
        }
    }
    return (span){0};
}

static void take_old_section(span *text) {
    span line = next_line(text->start, text->end);
    while (line.end < text->end && is_blank(line))
        line = next_line(line.end, text->end);
    for (bool open = begins(line, OPENING); open && line.end < text->end;) {
        line = next_line(line.end, text->end);
        if (begins(line, CLOSING)) {
            text->start = line.end + begins((span){line.end, text->end}, "\n");
            return;
        }
    }
}

/* Whether keys can be taken out and added line by line: each starts its line, and none is an anchor for another. */
static bool is_editable(span matter) {
    bool has_key = false;
    for (span line = {0, matter.start}; line.end < matter.end;) {
        line = next_line(line.end, matter.end);
        if (is_blank(line) || *line.start == '#')
            continue;
        bool is_key = !strchr(" \t-", *line.start);
        if (is_key ? strchr("{}[]\"'?.", *line.start) != NULL : !has_key)
            return false;
        if (begins(line, "base_model") && memchr(line.start, '&', (size_t)(line.end - line.start)))
            return false;
        has_key |= is_key;
    }
    return true;
}

/* The source's `base_model` is what the source was made from, and a hub would list this model under that one. */
static void append_front_matter(span matter, const char *base, bool quantized, bm_text *out) {
    bool names_base = bm_is_hub_name(base) && is_editable(matter), skipping = false;
    if (!matter.start && !names_base)
        return;
    bm_text_append(out, "---\n");
    for (span line = {0, matter.start}; line.end != matter.end;) {
        line = next_line(line.end, matter.end);
        if (!is_blank(line) && !strchr(" \t-#", *line.start))
            skipping = names_base && (begins(line, "base_model:") || begins(line, "base_model_relation:"));
        if (!skipping)
            append(line, out);
    }
    if (names_base)
        bm_text_format(out, "base_model: %s\n%s", base, quantized ? "base_model_relation: quantized\n" : "");
    bm_text_append(out, "---\n\n");
}

/* As UTF-8 if it is in any Unicode encoding, and otherwise as it is. */
static bool read_card(const bm_input *input, bm_text *text, bm_error *err) {
    char *bytes = bm_allocate(input->size, 1, err);
    bool ok = bytes && bm_input_read(input, 0, bytes, input->size, err);
    if (ok) {
        bm_error undecodable;
        bm_text_append_bytes(text, bytes, (size_t)input->size);
        if (!bm_decode_text(text, input->path, &undecodable)) {
            bm_text_clear(text);
            bm_text_append_bytes(text, bytes, (size_t)input->size);
        }
    }
    free(bytes);
    return ok && bm_text_check(text, err);
}

static void frame(span text, const char *base, bool quantized, const char *section, bm_text *card) {
    append_front_matter(take_front_matter(&text), base, quantized, card);
    take_old_section(&text);
    bm_text_format(card, "%s\n%s\n", OPENING, section);
    if (!is_blank(text))
        bm_text_append(card, "The base model's own card follows. Its figures and examples are the base model's.\n\n"
                             "---\n\n");
    bm_text_format(card, "%s\n", CLOSING);
    append(text, card);
}

bool bm_card_frame(const bm_store *source, const char *base, bool quantized, const char *section, bm_observer *observer,
                   bm_text *card, bm_error *err) {
    bm_input input = {0};
    bm_text old = {0};
    bool has_card = (!source->place.only || source->config) && bm_store_has_file(source, BM_CARD_FILE);
    bool ok = !has_card || bm_input_open(&input, &source->place, BM_CARD_FILE, err);
    if (ok && input.size > LARGEST_CARD) {
        bm_warn(observer, "%s is over %s, so it is copied as it is, and says nothing of this checkpoint", input.path,
                bm_show_memory(LARGEST_CARD).text);
    } else if (ok && (ok = !has_card || read_card(&input, &old, err))) {
        const char *start = bm_text_string(&old);
        frame((span){start, start + old.length}, base, quantized, section, card);
    }
    bm_input_close(&input);
    bm_text_free(&old);
    return ok && bm_text_check(card, err);
}
