#include "report/card_frame.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/unicode.h"
#include "output/documents.h"

#include <stdlib.h>

#define LARGEST_CARD BM_MIB

/* Our section stands between these lines. */
static const char OPENING[] = BM_CARD_OPENING "\n", CLOSING[] = "<!-- bitmill: end -->\n";

/* In a card that bitmill did not write, its few lines start with this one, and the card stays its author's. */
static const char GUEST_OPENING[] = "<!-- bitmill: score -->\n";

static const char BASE_FOLLOWS[] =
    "The base model's own card follows. Its figures and examples are the base model's.\n\n---\n\n";

/* An editor may have changed the line's end. */
static bool is_line(bm_excerpt line, const char *words) {
    line = bm_excerpt_trim(line, "\r\n");
    return (size_t)(line.end - line.start) == strlen(words) - 1 && !memcmp(line.start, words, strlen(words) - 1);
}

/* The lines between our two, or a span of NULLs. Unless `anywhere`, only blank lines may come before. */
static bm_excerpt find_section(bm_excerpt text, bool anywhere) {
    const char *first = NULL;
    for (bm_excerpt line = {0, text.start}; line.end < text.end;) {
        line = bm_excerpt_line(line.end, text.end);
        if (first && is_line(line, CLOSING))
            return (bm_excerpt){first, line.start};
        if (!first && (is_line(line, OPENING) || is_line(line, GUEST_OPENING)))
            first = line.end;
        if (!first && !anywhere && !bm_excerpt_is_blank(line))
            break;
    }
    return (bm_excerpt){0};
}

/* The first line of `text` that begins so, or an empty span at its end. */
static bm_excerpt find_line(bm_excerpt text, const char *beginning) {
    bm_excerpt line = bm_excerpt_line(text.start, text.end);
    while (line.start < text.end && !bm_excerpt_begins(line, beginning))
        line = bm_excerpt_line(line.end, text.end);
    return line;
}

static void take_old_section(bm_excerpt *text) {
    const char *closing = find_section(*text, false).end;
    if (!closing)
        return;
    text->start = bm_excerpt_line(closing, text->end).end;
    text->start += bm_excerpt_begins(*text, "\n");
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

/* What is made from a pruned model is pruned too, though only the source's section knows it. */
static void open_section(const char *section, bm_excerpt old_section, bm_text *card) {
    const bm_excerpt whole = {section, section + strlen(section)};
    const char *first_fact_end = find_line(whole, "- ").end;
    bm_text_format(card, "%s\n", OPENING);
    bm_excerpt_append((bm_excerpt){section, first_fact_end}, card);
    if (old_section.start && find_line(whole, BM_PRUNED_LINE).start == whole.end)
        bm_excerpt_append(find_line(old_section, BM_PRUNED_LINE), card);
    bm_text_append(card, first_fact_end);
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
    if (!bm_front_matter_append(bm_front_matter_take(&text), facts, card))
        bm_warn(observer,
                "the front matter of %s is in a form of YAML that bitmill does not edit, so the output's still "
                "describes the source; mend its base_model, library_name, tags and model-index before publishing",
                input.path);
    open_section(section, find_section(text, false), card);
    take_old_section(&text);
    if (ok && input.size > LARGEST_CARD) {
        bm_warn(observer, "%s is over %s, so the output's card takes only its front matter", input.path,
                bm_show_memory(LARGEST_CARD).text);
        text.end = text.start;
    }
    close_section(text, card);
    bm_input_close(&input);
    bm_text_free(&old);
    return ok && bm_text_check(card, err);
}

void bm_card_replace_ending(const bm_text *old, const char *heading, const char *ending, bm_text *card) {
    bm_excerpt text = span_of(old);
    bm_front_matter_take(&text);
    bm_excerpt_append((bm_excerpt){span_of(old).start, find_line(text, heading).start}, card);
    bm_text_append(card, ending);
    take_old_section(&text);
    close_section(text, card);
}

void bm_card_reframe(const bm_text *old, const bm_card_facts *facts, bm_text *card) {
    bm_excerpt text = span_of(old), matter = bm_front_matter_take(&text);
    text.start += matter.start && bm_excerpt_begins(text, "\n");
    bm_front_matter_append(matter, facts, card);
    bm_excerpt_append(text, card);
}

/* ---- Edits within the section ---- */

static void splice(const bm_text *old, bm_excerpt gone, const char *put, bm_text *card) {
    bm_excerpt_append((bm_excerpt){span_of(old).start, gone.start}, card);
    bm_text_append(card, put);
    bm_excerpt_append((bm_excerpt){gone.end, span_of(old).end}, card);
}

void bm_card_replace_line(const bm_text *old, const char *beginning, const char *line, bm_text *card) {
    static const char MARK[] = "\xEF\xBB\xBF";
    bm_excerpt text = span_of(old), section = find_section(text, true);
    if (section.start) {
        splice(old, find_line(section, beginning), line, card);
        return;
    }
    text.start += bm_excerpt_begins(text, MARK) ? strlen(MARK) : 0;
    bm_front_matter_take(&text);
    bm_excerpt_append((bm_excerpt){span_of(old).start, text.start}, card);
    bm_text_format(card, "%s%s\n%s\n%s\n", card->length && card->data[card->length - 1] != '\n' ? "\n" : "",
                   GUEST_OPENING, line, CLOSING);
    bm_excerpt_append(text, card);
}

void bm_card_replace_part(const bm_text *old, const char *heading, const char *part, bm_text *card) {
    static const char ANY_HEADING[] = "### ";
    const bm_excerpt section = find_section(span_of(old), true);
    if (!section.start) {
        bm_excerpt_append(span_of(old), card);
        return;
    }
    bm_excerpt gone = find_line(section, ANY_HEADING);
    gone.end = is_line(gone, heading) ? find_line((bm_excerpt){gone.end, section.end}, ANY_HEADING).start : gone.start;
    splice(old, gone, part, card);
}
