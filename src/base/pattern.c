#include "base/pattern.h"

#include "base/cap.h"
#include "base/memory.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MATCH_LIMIT = 200000, MOST_STARS = 4 };

/* What PCRE2 takes for a pattern, its machine code included. */
enum { PATTERN_BYTES = 4096, BYTES_PER_CHARACTER = 64 };

struct bm_regex {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    char pattern[128]; /* its start, for messages */
};

bm_regex *bm_regex_compile(const char *pattern, bm_error *err) {
    if (!bm_cap_take(PATTERN_BYTES + BYTES_PER_CHARACTER * strlen(pattern))) {
        bm_fail_memory(err);
        return NULL;
    }
    bm_regex *regex = bm_allocate_zeroed(1, sizeof *regex, err);
    if (!regex)
        return NULL;
    snprintf(regex->pattern, sizeof regex->pattern, "%s", pattern);
    int cause = 0;
    PCRE2_SIZE offset = 0;
    regex->code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, 0, &cause, &offset, NULL);
    if (regex->code) {
        pcre2_jit_compile(regex->code, PCRE2_JIT_COMPLETE); /* where there is no JIT, the interpreter runs */
        regex->match = pcre2_match_data_create_from_pattern(regex->code, NULL);
        regex->limits = pcre2_match_context_create(NULL);
    }
    if (regex->match && regex->limits) {
        pcre2_set_match_limit(regex->limits, MATCH_LIMIT);
        return regex;
    }
    PCRE2_UCHAR text[200];
    if (regex->code || cause == PCRE2_ERROR_HEAP_FAILED || pcre2_get_error_message(cause, text, sizeof text) < 0)
        bm_fail_memory(err);
    else
        bm_error_set(err, BITMILL_ERROR_INPUT, "the regular expression '%s' is broken at character %zu: %s", pattern,
                     (size_t)offset + 1, (const char *)text);
    bm_regex_free(regex);
    return NULL;
}

void bm_regex_free(bm_regex *regex) {
    if (!regex)
        return;
    pcre2_match_context_free(regex->limits);
    pcre2_match_data_free(regex->match);
    pcre2_code_free(regex->code);
    free(regex);
}

bool bm_regex_search(bm_regex *regex, const char *subject) {
    if (bm_shortage())
        return false;
    int result = pcre2_match(regex->code, (PCRE2_SPTR)subject, strlen(subject), 0, 0, regex->match, regex->limits);
    if (result == PCRE2_ERROR_NOMEMORY)
        bm_shortage_set(true);
    else if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        bm_shortage_blame("the regular expression '%s' backtracks too much on %.200s; write a simpler one",
                          regex->pattern, subject);
    return result > 0;
}

/* The leftmost match is found first, so this equals anchoring, which at match time would bypass the JIT. */
bool bm_regex_match(bm_regex *regex, const char *subject) {
    return bm_regex_search(regex, subject) && pcre2_get_ovector_pointer(regex->match)[0] == 0;
}

bool bm_glob_match(const char *glob, const char *subject) {
    size_t literal = strcspn(glob, "*?["); /* most names already differ here, and fnmatch is slow */
    return strncmp(glob, subject, literal) == 0 && fnmatch(glob + literal, subject + literal, FNM_NOESCAPE) == 0;
}

typedef struct {
    const char *start;
    size_t length;
} span;

static bool capture(const char *from, const char *subject, span *stars, int stars_left) {
    for (; *from != '*'; from++, subject++)
        if (*from != *subject || !*from)
            return *from == *subject;
    for (size_t length = 0; stars_left; length++) {
        *stars = (span){subject, length};
        if (capture(from + 1, subject + length, stars + 1, stars_left - 1))
            return true;
        if (!subject[length])
            break;
    }
    return false;
}

bool bm_rewrite(const char *from, const char *to, const char *subject, bm_text *out) {
    span stars[MOST_STARS] = {{0}};
    if (!capture(from, subject, stars, MOST_STARS))
        return false;
    for (int star = 0; *to; to++) {
        if (*to == '*' && star < MOST_STARS) {
            bm_text_append_bytes(out, stars[star].start, stars[star].length);
            star++;
        } else {
            bm_text_append_bytes(out, to, 1);
        }
    }
    return true;
}
