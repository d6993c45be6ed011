/* Strings, quantities, encodings and patterns. */
#include "base/dtype.h"
#include "base/pattern.h"
#include "base/quantity.h"
#include "base/sizes.h"
#include "base/unicode.h"
#include "unit.h"

#include <errno.h>

static bm_error err;

static void text_grows_and_stays_terminated(void **state) {
    (void)state;
    bm_text text = {0};
    assert_string_equal(bm_text_string(&text), "");
    for (int i = 0; i < 1000; i++)
        bm_text_format(&text, "%03d", i);
    bm_text_repeat(&text, '!', 2);
    assert_int_equal(strlen(text.data), 3002);
    assert_true(bm_ends_with(text.data, "998999!!"));
    bm_text_clear(&text);
    assert_string_equal(bm_text_string(&text), "");
    bm_text_repeat(&text, ' ', SIZE_MAX / 2);
    bm_text_append(&text, "later");
    assert_false(bm_text_check(&text, &err));
    assert_int_equal(err.status, BITMILL_ERROR_MEMORY);
    assert_true(bm_shortage());
    bm_shortage_set(false); /* it lasts for the thread, and so into the later tests */
    bm_text_free(&text);
}

static void printable_text_cannot_steer_a_terminal(void **state) {
    (void)state;
    bm_text text = {0};
    bm_text_append_printable(&text, "é\033[2J\n\xc2\x9b\xff\xe2\x80\xae\xe2\x80\xac.");
    assert_string_equal(text.data, "é\\x1b[2J\\x0a\\xc2\\x9b\\xff\\xe2\\x80\\xae\\xe2\\x80\\xac.");
    bm_text_free(&text);
}

static void words_are_quoted_only_as_a_shell_needs(void **state) {
    (void)state;
    assert_string_equal(bm_quote("%s=keep", "mlp.gate").text, "mlp.gate=keep");
    assert_string_equal(bm_quote("%s", "").text, "''");
    assert_string_equal(bm_quote("=ls").text, "'=ls'");
    assert_string_equal(bm_quote("é's $(x)").text, "'é'\\''s $(x)'");
    assert_string_equal(bm_quote("-a\t%%'\n").text, "\"$(printf '\\055a\\011\\045\\047')\"$'\\n'");
    assert_string_equal(bm_quote("%02000d", 0).text, "...");
}

static void natural_order_is_total(void **state) {
    (void)state;
    static const char *const ORDERED[] = {"",     "a",      "a.1",  "a.1.b", "a.2", "a.02",
                                          "a.10", "a.10.a", "a.19", "a.b",   "a1"};
    for (size_t i = 0; i < BM_COUNT(ORDERED); i++) {
        for (size_t j = 0; j < BM_COUNT(ORDERED); j++) {
            int order = bm_compare_naturally(ORDERED[i], ORDERED[j]);
            assert_int_equal((order > 0) - (order < 0), (i > j) - (i < j));
        }
    }
}

static void words_are_whole_and_mistakes_get_a_suggestion(void **state) {
    (void)state;
    assert_true(bm_has_word("plan quantize", "quantize"));
    assert_false(bm_has_word("plan quantize", "quant"));
    assert_false(bm_has_word("", ""));
    static const char *const WORDS[] = {"mlx", NULL, "autoround", "awq"};
    assert_int_equal(bm_choose("format", "awq", WORDS, BM_COUNT(WORDS), &err), 3);
    assert_int_equal(bm_choose("format", "auto-ruond", WORDS, BM_COUNT(WORDS), &err), -1);
    assert_int_equal(err.status, BITMILL_ERROR_USAGE);
    assert_contains(err.message, "mlx, autoround, awq. Did you mean 'autoround'?");
    assert_int_equal(bm_choose("format", "gguf", WORDS, BM_COUNT(WORDS), &err), -1);
    assert_null(strstr(err.message, "Did you mean"));
}

static void errors_gain_context_and_causes(void **state) {
    (void)state;
    bm_error_set_system(&err, ENOSPC, "%s: cannot write", "out");
    bm_error_prefix(&err, "tensor %d", 7);
    assert_int_equal(err.status, BITMILL_ERROR_IO);
    assert_true(bm_starts_with(err.message, "tensor 7: out: cannot write: "));
    assert_contains(err.message, "the disk is full");
    bm_error_prefix(&err, "%5000s", "long");
    assert_int_equal(strlen(err.message), sizeof err.message - 1);
}

static void sizes_read_as_people_write_them(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int64_t bytes;
    } GOOD[] = {{"24G", 24 * BM_GIB},
                {"24GB", 24000000000},
                {"24GiB", 24 * BM_GIB},
                {"1.5 gb", 1500000000},
                {"4.35GB", 4350000000},
                {".5k", 512},
                {"77", 77},
                {"2 TiB", BM_GIB << 11}};
    static const char *const BAD[] = {"", "G", ".", "0", "-1G", "1.2.3G", "1e9", "5 GBs", "9999999999T", "0.1"};
    int64_t bytes = 0;
    for (size_t i = 0; i < BM_COUNT(GOOD); i++) {
        assert_true(bm_parse_size(GOOD[i].text, &bytes, &err));
        assert_int_equal(bytes, GOOD[i].bytes);
    }
    for (size_t i = 0; i < BM_COUNT(BAD); i++)
        assert_false(bm_parse_size(BAD[i], &bytes, &err));
}

static void numbers_are_whole_and_in_range(void **state) {
    (void)state;
    int64_t integer = 0;
    double real = 0;
    assert_true(bm_parse_integer("8", 2, 8, &integer, &err) && integer == 8);
    assert_true(bm_parse_positive("3.5", &real, &err) && real == 3.5);
    static const char *const BAD[] = {"", "0", "-3", "4x", "nan", "inf", "1e999"};
    for (size_t i = 0; i < BM_COUNT(BAD); i++) {
        assert_false(bm_parse_integer(BAD[i], 1, INT64_MAX, &integer, &err));
        assert_false(bm_parse_positive(BAD[i], &real, &err));
    }
    assert_false(bm_parse_integer("9223372036854775808", 1, INT64_MAX, &integer, &err));
}

static void quantities_are_shown_for_people(void **state) {
    (void)state;
    assert_string_equal(bm_show_size(999).text, "999 B");
    assert_string_equal(bm_show_size(999600).text, "1.00 MB");
    assert_string_equal(bm_show_size(75800000).text, "75.8 MB");
    assert_string_equal(bm_show_size(INT64_MAX).text, "9.22 EB");
    assert_string_equal(bm_show_memory(64 * BM_MIB + 1).text, "65MiB");
    assert_string_equal(bm_show_memory(2 * BM_GIB).text, "2GiB");
    assert_string_equal(bm_show_count(-123456).text, "-123,456");
    assert_string_equal(bm_show_count(INT64_MIN).text, "-9,223,372,036,854,775,808");
    assert_string_equal(bm_show_seconds(59.7).text, "1 min 00 s");
    assert_string_equal(bm_show_seconds(7500).text, "2 h 05 min");
    assert_string_equal(bm_show_shape((int64_t[]){576, 1536}, 2).text, "[576, 1536]");
    assert_string_equal(bm_show_shape(NULL, 0).text, "[]");
}

static void dtypes_are_found_by_both_names(void **state) {
    (void)state;
    for (bm_dtype dtype = 0, found = 0; dtype < BM_DTYPE_COUNT; dtype++) {
        assert_true(bm_dtype_from_name(bm_dtype_name(dtype), &found) && found == dtype);
        assert_true(bm_dtype_from_name(bm_dtype_long_name(dtype), &found) && found == dtype);
    }
}

#define BYTES(literal) literal, sizeof(literal) - 1

static void every_encoding_becomes_utf8(void **state) {
    (void)state;
    static const struct {
        const char *bytes;
        size_t length;
        const char *decoded; /* NULL if it must be refused */
    } CASES[] = {
        {BYTES("{}😀"), "{}😀"},
        {BYTES("\xEF\xBB\xBF{}"), "{}"},
        {BYTES("\xEF\xBB\xBF"), ""},
        {BYTES("\xFF\xFE{\0\x3D\xD8\x00\xDE"), "{😀"},
        {BYTES("\xFE\xFF\0{\0}"), "{}"},
        {BYTES("\xFF\xFE\0\0{\0\0\0"), "{"},
        {BYTES("\0\0\xFE\xFF\0\x01\xF6\0"), "😀"},
        {BYTES("a\n\xE9t"), NULL},
        {BYTES("\xFF\xFE\n\0\x3D\xD8"), NULL},
        {BYTES("\xFF\xFE\n\0x"), NULL},
    };
    for (size_t i = 0; i < BM_COUNT(CASES); i++) {
        bm_text text = {0};
        bm_text_append_bytes(&text, CASES[i].bytes, CASES[i].length);
        assert_int_equal(bm_decode_text(&text, "file", &err), CASES[i].decoded != NULL);
        if (CASES[i].decoded)
            assert_string_equal(bm_text_string(&text), CASES[i].decoded);
        else
            assert_contains(err.message, "file: line 2");
        bm_text_free(&text);
    }
}

static void regular_expressions_match_as_pythons_do(void **state) {
    (void)state;
    bm_regex *regex = bm_regex_compile("layers\\.(\\d+)(x)?", &err);
    assert_false(bm_regex_match(regex, "model.layers.12"));
    assert_true(bm_regex_match(regex, "layers.3.mlp"));
    assert_true(bm_regex_search(regex, "model.layers.12"));
    bm_regex_free(regex);
    assert_null(bm_regex_compile("a(", &err));
    assert_contains(err.message, "'a('");
    regex = bm_regex_compile("(a+)+$", &err);
    assert_false(bm_regex_search(regex, "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!"));
    assert_false(bm_shortage_check(&err));
    assert_contains(err.message, "'(a+)+$' backtracks");
    bm_shortage_set(false);
    bm_regex_free(regex);
}

static void globs_and_templates_cover_whole_names(void **state) {
    (void)state;
    assert_true(bm_glob_match("model.*.[qk]_proj", "model.layers.0.q_proj"));
    assert_false(bm_glob_match("model.*.q_proj", "model.layers.0.q_proj.bias"));
    assert_false(bm_glob_match("model.layers*", "model"));
    bm_text out = {0};
    assert_false(bm_rewrite("*.experts.*.w1", "*", "a.experts.3.w2", &out));
    assert_true(bm_rewrite("*.experts.*.w1", "*.switch.*.gate", "a.b.experts.3.w1", &out));
    assert_string_equal(out.data, "a.b.switch.3.gate");
    bm_text_free(&out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_grows_and_stays_terminated),
        cmocka_unit_test(printable_text_cannot_steer_a_terminal),
        cmocka_unit_test(words_are_quoted_only_as_a_shell_needs),
        cmocka_unit_test(natural_order_is_total),
        cmocka_unit_test(words_are_whole_and_mistakes_get_a_suggestion),
        cmocka_unit_test(errors_gain_context_and_causes),
        cmocka_unit_test(sizes_read_as_people_write_them),
        cmocka_unit_test(numbers_are_whole_and_in_range),
        cmocka_unit_test(quantities_are_shown_for_people),
        cmocka_unit_test(dtypes_are_found_by_both_names),
        cmocka_unit_test(every_encoding_becomes_utf8),
        cmocka_unit_test(regular_expressions_match_as_pythons_do),
        cmocka_unit_test(globs_and_templates_cover_whole_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
