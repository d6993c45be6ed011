/* The sieve must pass every pattern that matches, and few that do not. */
#include "base/pattern.h"
#include "base/sieve.h"
#include "base/sizes.h"
#include "unit.h"

#include <stdio.h>

enum { PATTERNS = 1500, NAMES = 1500 };

static bm_error err;

static void draw_text(const char *const *pieces, size_t count, uint32_t *dice, char text[128]) {
    int length = 0;
    for (int i = 0; i < 6; i++) {
        *dice = *dice * 1664525U + 1013904223U;
        length +=
            snprintf(text + length, (size_t)(128 - length), "%s", *dice >> 29 ? pieces[(*dice >> 8) % count] : "");
    }
}

static void mark(size_t id, void *passed) {
    ((bool *)passed)[id] = true;
}

static void no_match_is_lost(void **state) {
    (void)state;
    static const char *const LETTERS[] = {"a", "b", "ab", ".", "1", "A", "]", "!"};
    static const char *const SYNTAX[] = {
        "a",     "b",      "ab", "a", "b",    "1",    ".",     "\\.",  "*",    "?",           "+",   "|",
        "(a|b)", "(?:b1)", "(",  ")", "[ab]", "[^a]", "[!a]",  "[]a]", "[!]",  "[[:alpha:]]", "[",   "]",
        "{0,1}", "{2}",    "{",  "^", "$",    "\\d",  "\\x61", "(?i)", "(?#)", "\\Q",         "\\E", "(?!a)"};
    static char patterns[PATTERNS][128];
    static bm_regex *regexes[PATTERNS];
    bm_sieve texts = {0}, globs = {0}, expressions = {0};
    uint32_t dice = 1;
    for (size_t i = 0; i < PATTERNS; i++) {
        draw_text(SYNTAX, BM_COUNT(SYNTAX), &dice, patterns[i]);
        regexes[i] = bm_regex_compile(patterns[i], &err);
        assert_true(bm_sieve_add_text(&texts, patterns[i], i, &err) && bm_sieve_add_glob(&globs, patterns[i], i, &err));
        assert_true(!regexes[i] || bm_sieve_add_regex(&expressions, patterns[i], i, &err));
    }
    int matches = 0;
    for (size_t n = 0; n < NAMES; n++) {
        char name[128];
        bool as_text[PATTERNS] = {0}, as_glob[PATTERNS] = {0}, as_regex[PATTERNS] = {0};
        draw_text(LETTERS, BM_COUNT(LETTERS), &dice, name);
        bm_sieve_sift(&texts, n % 2 ? name : patterns[n], mark, as_text);
        bm_sieve_sift(&globs, name, mark, as_glob);
        bm_sieve_sift(&expressions, name, mark, as_regex);
        for (size_t i = 0; i < PATTERNS; i++) {
            assert_int_equal(as_text[i], strstr(n % 2 ? name : patterns[n], patterns[i]) != NULL);
            if ((!as_glob[i] && bm_glob_match(patterns[i], name)) ||
                (!as_regex[i] && regexes[i] && bm_regex_search(regexes[i], name)))
                fail_msg("'%s' matches '%s'", patterns[i], name);
            matches += as_regex[i];
        }
    }
    assert_in_range(matches, NAMES, NAMES * PATTERNS / 2);
    for (size_t i = 0; i < PATTERNS; i++)
        bm_regex_free(regexes[i]);
    bm_sieve_free(&texts);
    bm_sieve_free(&globs);
    bm_sieve_free(&expressions);
}

static void count(size_t id, void *total) {
    (void)id;
    ++*(int *)total;
}

static void a_name_passes_only_its_own_of_thousands(void **state) {
    (void)state;
    bm_sieve sieve = {0};
    for (int i = 0; i < 6000; i++) {
        char glob[64], regex[64];
        snprintf(glob, sizeof glob, "*.layers.%d.*.experts.%d.*", i / 100, i % 100);
        snprintf(regex, sizeof regex, ".*layers.%d.mlp.experts.%d.(up|down)_proj$", i / 100, i % 100);
        assert_true(bm_sieve_add_glob(&sieve, glob, 0, &err) && bm_sieve_add_regex(&sieve, regex, 1, &err));
    }
    int passed = 0;
    bm_sieve_sift(&sieve, "model.layers.31.mlp.experts.7.up_proj", count, &passed);
    assert_int_equal(passed, 2);
    bm_sieve_free(&sieve);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_match_is_lost),
        cmocka_unit_test(a_name_passes_only_its_own_of_thousands),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
