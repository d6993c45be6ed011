#include "report/card_frame.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/unicode.h"
#include "output/documents.h"

#include <stdlib.h>

#define LARGEST_CARD BM_MIB

/* Our section stands between these lines. */
static const char OPENING[] = BM_CARD_OPENING "\n", CLOSING[] = "<!-- bitmill: end -->\n";

static const char BASE_FOLLOWS[] =
    "The base model's own card follows. Its figures and examples are the base model's.\n\n---\n\n";

static void take_old_section(bm_excerpt *text) {
    bm_excerpt line = bm_excerpt_line(text->start, text->end);
    while (line.end < text->end && bm_excerpt_is_blank(line))
        line = bm_excerpt_line(line.end, text->end);
    for (bool open = bm_excerpt_begins(line, OPENING); open && line.end < text->end;) {
        line = bm_excerpt_line(line.end, text->end);
        if (bm_excerpt_begins(line, CLOSING)) {
            text->start = line.end + bm_excerpt_begins((bm_excerpt){line.end, text->end}, "\n");
            return;
        }
    }
}

/* As UTF-8 if it is in any Unicode encoding, and otherwise as it is. */
static bool read_card(const bm_input *input, bm_text *text, bm_error *err) {
    int64_t size = bm_min(input->size, LARGEST_CARD);
    char *bytes = bm_allocate(size, 1, err);
    bool ok = bytes && bm_input_read(input, 0, bytes, size, err);
    if (ok) {
        bm_error undecodable;
        bm_text_append_bytes(text, bytes, (size_t)size);
        if (!bm_decode_text(text, input->path, &undecodable)) {
            bm_text_clear(text);
            bm_text_append_bytes(text, bytes, (size_t)size);
        }
    }
    free(bytes);
    return ok && bm_text_check(text, err);
}

static bm_excerpt span_of(const bm_text *text) {
    const char *start = bm_text_string(text);
    return (bm_excerpt){start, start + text->length};
}

static void close_section(bm_excerpt base_text, bm_text *card) {
    bm_text_format(card, "\n%s%s\n", bm_excerpt_is_blank(base_text) ? "" : BASE_FOLLOWS, CLOSING);
    bm_excerpt_append(base_text, card);
}

bool bm_card_frame(const bm_store *source, const bm_card_facts *facts, const char *section, bm_observer *observer,
                   bm_text *card, bm_error *err) {
    bm_input input = {0};
    bm_text old = {0};
    bool has_card = (!source->place.only || source->config) && bm_store_has_file(source, BM_CARD_FILE);
    bool ok = !has_card || (bm_input_open(&input, &source->place, BM_CARD_FILE, err) && read_card(&input, &old, err));
    bm_excerpt text = span_of(&old);
    bm_front_matter_append(bm_front_matter_take(&text), facts, card);
    take_old_section(&text);
    if (ok && input.size > LARGEST_CARD) {
        bm_warn(observer, "%s is over %s, so the output's card takes only its front matter", input.path,
                bm_show_memory(LARGEST_CARD).text);
        text.end = text.start;
    }
    bm_text_format(card, "%s\n%s", OPENING, section);
    close_section(text, card);
    bm_input_close(&input);
    bm_text_free(&old);
    return ok && bm_text_check(card, err);
}

void bm_card_replace_ending(const bm_text *old, const char *heading, const char *ending, bm_text *card) {
    bm_excerpt text = span_of(old);
    bm_front_matter_take(&text);
    bm_excerpt line = bm_excerpt_line(text.start, text.end);
    while (line.start < text.end && !bm_excerpt_begins(line, heading))
        line = bm_excerpt_line(line.end, text.end);
    bm_excerpt_append((bm_excerpt){span_of(old).start, line.start}, card);
    bm_text_append(card, ending);
    take_old_section(&text);
    close_section(text, card);
}
