#include "text/rules.h"

#include "text/characters.h"

#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    bm_text_rule *end;
    bm_segment_sink *sink;
    void *context;
} chain;

static bool run_from(const chain *c, bm_text_rule *step, bm_segment piece, bm_error *err);

static bool append_normal_form(bm_text_rule *step, bm_span text, bm_error *err) {
    int options = UTF8PROC_STABLE | (step->composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                  (step->compatibility ? UTF8PROC_COMPAT : 0);
    utf8proc_uint8_t *normal = NULL;
    utf8proc_ssize_t length = utf8proc_map((const utf8proc_uint8_t *)text.data, (utf8proc_ssize_t)text.length, &normal,
                                           (utf8proc_option_t)options);
    if (length < 0)
        return bm_fail_memory(err);
    bm_text_append_bytes(&step->changed, normal, (size_t)length);
    free(normal);
    return true;
}

/* Nothing combines with an ASCII character that follows it, so only the runs between them need work, each with the
 * one character before it. A run also ends before U+11A7, which utf8proc 2.8 loses after a Hangul syllable. */
static bool normalize(bm_text_rule *step, bm_span text, bm_error *err) {
    const bm_span vowel = {"\xE1\x86\xA7", 3};
    const unsigned char *bytes = (const unsigned char *)text.data;
    for (size_t done = 0, end = 0; done < text.length; done = end) {
        while (end < text.length && bytes[end] < 0x80)
            end++;
        size_t start = end - (end > done && end < text.length);
        while (end < text.length && bytes[end] >= 0x80 &&
               (end == start || !bm_span_starts_with(bm_span_from(text, end), vowel)))
            end++;
        bm_text_append_bytes(&step->changed, text.data + done, start - done);
        if (start < end && !append_normal_form(step, bm_span_between(text, start, end), err))
            return false;
    }
    return true;
}

static void add_prefix(bm_text_rule *step, bm_segment piece) {
    bool absent = !bm_span_starts_with(piece.text, bm_span_of(&step->text));
    if (step->prefix == BM_PREFIX_ALWAYS || (absent && (piece.first || step->prefix == BM_PREFIX_IF_ABSENT)))
        bm_text_append_bytes(&step->changed, step->text.data, step->text.length);
    bm_text_append_bytes(&step->changed, piece.text.data, piece.text.length);
}

/* A split sees its piece as stretches, each a match or a gap, and gathers them into groups that it hands on. */
typedef struct {
    const chain *chain;
    bm_text_rule *step;
    bm_segment piece;
    size_t start, end; /* of the open group */
    bool ends_in_match;
} splitter;

static bool joins_group(bm_split_rule rule, bool after_match, bool is_match) {
    return (rule == BM_SPLIT_WITH_PREVIOUS && is_match && !after_match) ||
           (rule == BM_SPLIT_WITH_NEXT && after_match && !is_match) ||
           (rule == BM_SPLIT_CONTIGUOUS && after_match == is_match);
}

static bool close_group(splitter *s, bm_error *err) {
    bm_segment group = bm_segment_between(s->piece, s->start, s->end);
    s->start = s->end;
    return (s->step->split == BM_SPLIT_REMOVED && s->ends_in_match) || run_from(s->chain, s->step + 1, group, err);
}

static bool add_stretch(splitter *s, size_t end, bool is_match, bm_error *err) {
    if (!joins_group(s->step->split, s->ends_in_match, is_match) && !close_group(s, err))
        return false;
    s->end = end;
    s->ends_in_match = is_match;
    return true;
}

static bool split(const chain *c, bm_text_rule *step, bm_segment piece, bm_error *err) {
    splitter s = {.chain = c, .step = step, .piece = piece};
    bm_match match = {0};
    do {
        if (!bm_matcher_next(step->matcher, piece.text, &match, err) ||
            (match.start > s.end && !add_stretch(&s, match.start, step->inverted, err)) ||
            (match.found && !add_stretch(&s, match.end, !step->inverted, err)))
            return false;
    } while (match.found);
    return close_group(&s, err);
}

static bool run_from(const chain *c, bm_text_rule *step, bm_segment piece, bm_error *err) {
    if (!piece.text.length)
        return true;
    if (step == c->end)
        return c->sink(c->context, piece, err);
    bool ok = true;
    bm_text_clear(&step->changed);
    switch (step->kind) {
    case BM_TEXT_RULE_SPLIT:
        return split(c, step, piece, err);
    case BM_TEXT_RULE_NORMALIZE:
        ok = normalize(step, piece.text, err);
        break;
    case BM_TEXT_RULE_REPLACE:
        ok = bm_matcher_replace(step->matcher, piece.text, bm_span_of(&step->text), &step->changed, err);
        break;
    case BM_TEXT_RULE_PREFIX:
        add_prefix(step, piece);
        break;
    case BM_TEXT_RULE_SPELL_BYTES:
        bm_append_spelled(&step->changed, piece.text);
        break;
    }
    return ok && bm_text_check(&step->changed, err) &&
           run_from(c, step + 1, (bm_segment){bm_span_of(&step->changed), piece.first}, err);
}

bool bm_text_rules_run(bm_text_rules *steps, bm_segment piece, bm_segment_sink *sink, void *context, bm_error *err) {
    chain c = {steps->count ? steps->items + steps->count : steps->items, sink, context};
    return run_from(&c, steps->items, piece, err);
}

void bm_text_rules_free(bm_text_rules *steps) {
    for (size_t i = 0; i < steps->count; i++) {
        bm_matcher_free(steps->items[i].matcher);
        bm_text_free(&steps->items[i].text);
        bm_text_free(&steps->items[i].changed);
    }
    free(steps->items);
    *steps = (bm_text_rules){0};
}
