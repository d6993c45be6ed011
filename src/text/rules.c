#include "text/rules.h"

#include "text/characters.h"

#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    bm_text_rule *end;
    bm_segment_sink *sink;
    void *context;
} chain;

static bool run_from(const chain *c, bm_text_rule *rule, bm_segment segment, bm_error *err);

static bool append_normal_form(bm_text_rule *rule, bm_span text, bm_error *err) {
    int options = UTF8PROC_STABLE | (rule->composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                  (rule->compatibility ? UTF8PROC_COMPAT : 0);
    utf8proc_uint8_t *normal = NULL;
    utf8proc_ssize_t length = utf8proc_map((const utf8proc_uint8_t *)text.data, (utf8proc_ssize_t)text.length, &normal,
                                           (utf8proc_option_t)options);
    if (length < 0)
        return bm_fail_memory(err);
    bm_text_append_bytes(&rule->changed, normal, (size_t)length);
    free(normal);
    return true;
}

/* Nothing combines with an ASCII character that follows it, so only the runs between them need work, each with the
 * one character before it. A run also ends before U+11A7, which utf8proc 2.8 loses after a Hangul syllable. */
static bool normalize(bm_text_rule *rule, bm_span text, bm_error *err) {
    const bm_span vowel = {"\xE1\x86\xA7", 3};
    const unsigned char *bytes = (const unsigned char *)text.data;
    for (size_t done = 0, end = 0; done < text.length; done = end) {
        while (end < text.length && bytes[end] < 0x80)
            end++;
        size_t start = end - (end > done && end < text.length);
        while (end < text.length && bytes[end] >= 0x80 &&
               (end == start || !bm_span_starts_with(bm_span_from(text, end), vowel)))
            end++;
        bm_text_append_bytes(&rule->changed, text.data + done, start - done);
        if (start < end && !append_normal_form(rule, bm_span_between(text, start, end), err))
            return false;
    }
    return true;
}

static void add_prefix(bm_text_rule *rule, bm_segment segment) {
    bool absent = !bm_span_starts_with(segment.text, bm_span_of(&rule->text));
    if (rule->prefix == BM_PREFIX_ALWAYS || (absent && (segment.first || rule->prefix == BM_PREFIX_IF_ABSENT)))
        bm_text_append_bytes(&rule->changed, rule->text.data, rule->text.length);
    bm_text_append_bytes(&rule->changed, segment.text.data, segment.text.length);
}

/* A split sees its segment as stretches, each a match or a gap, and gathers them into groups that it hands on. */
typedef struct {
    const chain *chain;
    bm_text_rule *rule;
    bm_segment segment;
    size_t start, end; /* of the open group */
    bool ends_in_match;
} splitter;

static bool joins_group(bm_split_behavior behavior, bool after_match, bool is_match) {
    return (behavior == BM_SPLIT_WITH_PREVIOUS && is_match && !after_match) ||
           (behavior == BM_SPLIT_WITH_NEXT && after_match && !is_match) ||
           (behavior == BM_SPLIT_CONTIGUOUS && after_match == is_match);
}

static bool close_group(splitter *s, bm_error *err) {
    bm_segment group = bm_segment_between(s->segment, s->start, s->end);
    s->start = s->end;
    return (s->rule->split == BM_SPLIT_REMOVED && s->ends_in_match) || run_from(s->chain, s->rule + 1, group, err);
}

static bool add_stretch(splitter *s, size_t end, bool is_match, bm_error *err) {
    if (!joins_group(s->rule->split, s->ends_in_match, is_match) && !close_group(s, err))
        return false;
    s->end = end;
    s->ends_in_match = is_match;
    return true;
}

static bool split(const chain *c, bm_text_rule *rule, bm_segment segment, bm_error *err) {
    splitter s = {.chain = c, .rule = rule, .segment = segment};
    bm_match match = {0};
    do {
        if (!bm_matcher_next(rule->matcher, segment.text, &match, err) ||
            (match.start > s.end && !add_stretch(&s, match.start, rule->inverted, err)) ||
            (match.found && !add_stretch(&s, match.end, !rule->inverted, err)))
            return false;
    } while (match.found);
    return close_group(&s, err);
}

static bool run_from(const chain *c, bm_text_rule *rule, bm_segment segment, bm_error *err) {
    if (!segment.text.length)
        return true;
    if (rule == c->end)
        return c->sink(c->context, segment, err);
    bool ok = true;
    bm_text_clear(&rule->changed);
    switch (rule->kind) {
    case BM_TEXT_RULE_SPLIT:
        return split(c, rule, segment, err);
    case BM_TEXT_RULE_NORMALIZE:
        ok = normalize(rule, segment.text, err);
        break;
    case BM_TEXT_RULE_REPLACE:
        ok = bm_matcher_replace(rule->matcher, segment.text, bm_span_of(&rule->text), &rule->changed, err);
        break;
    case BM_TEXT_RULE_PREFIX:
        add_prefix(rule, segment);
        break;
    case BM_TEXT_RULE_SPELL_BYTES:
        bm_append_spelled(&rule->changed, segment.text);
        break;
    }
    return ok && bm_text_check(&rule->changed, err) &&
           run_from(c, rule + 1, (bm_segment){bm_span_of(&rule->changed), segment.first}, err);
}

bool bm_text_rules_run(bm_text_rules *rules, bm_segment segment, bm_segment_sink *sink, void *context, bm_error *err) {
    chain c = {rules->count ? rules->items + rules->count : rules->items, sink, context};
    return run_from(&c, rules->items, segment, err);
}

void bm_text_rules_free(bm_text_rules *rules) {
    for (size_t i = 0; i < rules->count; i++) {
        bm_matcher_free(rules->items[i].matcher);
        bm_text_free(&rules->items[i].text);
        bm_text_free(&rules->items[i].changed);
    }
    free(rules->items);
    *rules = (bm_text_rules){0};
}
