#include "text/matcher.h"

#include "base/memory.h"
#include "base/sizes.h"
#include "text/characters.h"
#include "text/regex_translate.h"

#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* The limits let a pattern cross the longest word that can be merged. The stack is resident only as far as it is used.
 */
enum { MATCH_LIMIT = 100000000, FIRST_STACK = 32 << 10, LARGEST_STACK = 64 << 20 };

struct bm_matcher {
    pcre2_code *code;
    pcre2_match_data *data;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
};

static bool fail_with(int cause, const char *what, bm_error *err) {
    if (cause == PCRE2_ERROR_HEAP_FAILED || cause == PCRE2_ERROR_NOMEMORY)
        return bm_fail_memory(err);
    PCRE2_UCHAR text[200] = "";
    pcre2_get_error_message(cause, text, sizeof text);
    return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s: %s", what, (const char *)text);
}

static bool prepare(bm_matcher *matcher, bm_span pattern, uint32_t options, bm_error *err) {
    int cause = 0;
    PCRE2_SIZE offset = 0;
    matcher->code = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length, PCRE2_UTF | options, &cause, &offset, NULL);
    if (!matcher->code)
        return fail_with(cause, "a split pattern does not compile", err);
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    if (!matcher->data || !matcher->context)
        return bm_fail_memory(err);
    pcre2_set_match_limit(matcher->context, MATCH_LIMIT);
    pcre2_set_heap_limit(matcher->context, LARGEST_STACK / BM_KIB);
    if (pcre2_jit_compile(matcher->code, PCRE2_JIT_COMPLETE) == 0) { /* where there is no JIT, the interpreter runs */
        matcher->stack = pcre2_jit_stack_create(FIRST_STACK, LARGEST_STACK, NULL);
        pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    }
    return true;
}

static bm_matcher *compile(bm_span pattern, uint32_t options, bm_error *err) {
    bm_matcher *matcher = bm_allocate_zeroed(1, sizeof *matcher, err);
    if (matcher && prepare(matcher, pattern, options, err))
        return matcher;
    bm_matcher_free(matcher);
    return NULL;
}

bm_matcher *bm_matcher_literal(bm_span text, bm_error *err) {
    return compile(text, PCRE2_LITERAL, err);
}

static bm_matcher *compile_regex(bm_span pattern, bm_error *err) {
    bm_text translated = {0};
    bool ok = bm_translate_pattern(pattern, &translated, err);
    bm_matcher *matcher = ok ? compile(bm_span_of(&translated), PCRE2_UCP, err) : NULL;
    bm_text_free(&translated);
    return matcher;
}

bm_matcher *bm_matcher_regex(const char *pattern, bm_error *err) {
    return compile_regex((bm_span){pattern, strlen(pattern)}, err);
}

bm_matcher *bm_matcher_read(const bm_json *pattern, bm_error *err) {
    bm_span literal = bm_span_of_json(bm_json_get(pattern, "String"));
    bm_span regex = bm_span_of_json(bm_json_get(pattern, "Regex"));
    if (literal.length)
        return bm_matcher_literal(literal, err);
    if (regex.length)
        return compile_regex(regex, err);
    bm_error_set(err, BITMILL_ERROR_INPUT, "a pattern has neither a `String` nor a `Regex`");
    return NULL;
}

void bm_matcher_free(bm_matcher *matcher) {
    if (!matcher)
        return;
    pcre2_jit_stack_free(matcher->stack);
    pcre2_match_context_free(matcher->context);
    pcre2_match_data_free(matcher->data);
    pcre2_code_free(matcher->code);
    free(matcher);
}

static bool search(bm_matcher *matcher, bm_span text, size_t from, bm_match *match, bm_error *err) {
    int result = pcre2_match(matcher->code, (PCRE2_SPTR)text.data, text.length, from, PCRE2_NO_UTF_CHECK, matcher->data,
                             matcher->context);
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(matcher->data);
    *match = result >= 0 ? (bm_match){ends[0], ends[1], true} : (bm_match){text.length, text.length, false};
    return match->found || result == PCRE2_ERROR_NOMATCH ||
           fail_with(result, "the tokenizer's split pattern cannot get through this text", err);
}

bool bm_matcher_next(bm_matcher *matcher, bm_span text, bm_match *match, bm_error *err) {
    bm_match last = *match;
    if (!search(matcher, text, last.end, match, err))
        return false;
    if (!match->found || !last.found || match->end > last.end)
        return true;
    /* An empty match right after another does not count. */
    match->found = last.end < text.length;
    if (match->found)
        bm_next_character(text, &last.end);
    return !match->found || search(matcher, text, last.end, match, err);
}

bool bm_matcher_replace(bm_matcher *matcher, bm_span text, bm_span replacement, bm_text *out, bm_error *err) {
    bm_match match = {0};
    do {
        size_t from = match.end;
        if (!bm_matcher_next(matcher, text, &match, err))
            return false;
        bm_text_append_bytes(out, text.data + from, match.start - from);
        bm_text_append_bytes(out, replacement.data, match.found ? replacement.length : 0);
    } while (match.found);
    return bm_text_check(out, err);
}
