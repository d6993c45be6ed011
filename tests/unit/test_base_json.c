#include "base/json.h"
#include "base/sizes.h"
#include "sandbox.h"

static bm_error err;

static bm_json *parse(const char *text) {
    return bm_json_parse(text, strlen(text), "file", &err);
}

/* Frees `json`. */
static void assert_written(bm_json *json, bm_json_style style, const char *expected) {
    bm_text text = {0};
    assert_true(bm_json_write(json, style, &text, &err));
    assert_string_equal(text.data, expected);
    bm_text_free(&text);
    bm_json_free(json);
}

static void values_keep_their_order_and_spelling(void **state) {
    (void)state;
    static const char *const TEXTS[] = {
        "{\"z\":1e-05,\"a\":10000.0,\"m\":[-9223372036854775808,18446744073709551615,null,true,{},[]]}",
        "[NaN,Infinity,-Infinity,1.50,-0.0]",
        "{\"a/b\":\"it's: é\\n\\u0000\\\\\\\"\"}",
        "{\"a\":[1,\"2\",1e400,1000000000000000019884624838656],\"b\":-99999999999999999999}",
    };
    for (size_t i = 0; i < BM_COUNT(TEXTS); i++) {
        bm_json *json = parse(TEXTS[i]);
        assert_non_null(json);
        assert_written(bm_json_copy(json), (bm_json_style){0}, TEXTS[i]);
        assert_written(json, (bm_json_style){0}, TEXTS[i]);
    }
}

static void faults_are_named_and_placed(void **state) {
    (void)state;
    static const struct {
        const char *text, *message;
    } CASES[] = {
        {"", "it is empty"},
        {"{\"a\": [1, 2", "ends too early"},
        {"{\n \"é\": tru }", "line 2, column 10"},
        {"{\"a\": 1,}", "not valid JSON"},
        {"{'a': 1}", "not valid JSON"},
        {"[1,]", "remove the comma"},
        {"[TRUE]", "line 1, column 2"},
        {"[01]", "not valid JSON"},
        {"[1.]", "not valid JSON"},
        {"[1e+]", "not valid JSON"},
        {"[1,// }\n2]", "no comments"},
        {"// a\n[]", "no comments"},
        {"{\"a\": 1} x", "more text follows"},
        {"{\"a\": 1 /* b */}", "not valid JSON"},
        {"\"a\"", "expected an object"},
        {"{\"a\": \"\xff\"}", "not valid JSON"},
        {"{\"a\": {\"a\": 1}, \"b\": [{\"c\": 1, \"\\u0063\": 2}]}", "the key \"\\u0063\" appears twice"},
        {"{\"a\\u0000b\": 1}", "U+0000"},
    };
    for (size_t i = 0; i < BM_COUNT(CASES); i++) {
        assert_null(parse(CASES[i].text));
        assert_int_equal(err.status, BITMILL_ERROR_INPUT);
        assert_contains(err.message, CASES[i].message);
    }
}

static void depth_is_limited_as_stated(void **state) {
    (void)state;
    for (size_t depth = BM_JSON_MAX_DEPTH; depth <= BM_JSON_MAX_DEPTH + 1; depth++) {
        bm_text text = {0};
        bm_text_repeat(&text, '[', depth);
        bm_text_repeat(&text, ']', depth);
        bm_json *json = parse(text.data);
        assert_int_equal(json != NULL, depth == BM_JSON_MAX_DEPTH);
        bm_json_free(json);
        bm_text_free(&text);
    }
    assert_contains(err.message, "limit of 64");
}

static void lookups_take_anything(void **state) {
    (void)state;
    bm_json *json = parse("{\"n\": null, \"i\": 4.0, \"r\": 4.5, \"s\": \"4\", \"l\": [7]}");
    assert_true(bm_json_has(json, "n"));
    assert_int_equal(bm_json_get_integer(json, "i", -1), 4);
    assert_int_equal(bm_json_get_integer(json, "r", -1), -1);
    assert_int_equal(bm_json_get_integer(json, "s", -1), -1);
    assert_null(bm_json_get_string(json, "i"));
    assert_null(bm_json_get(bm_json_get(bm_json_get(json, "l"), "x"), "y"));
    assert_null(bm_json_at(bm_json_get(json, "l"), 1));
    assert_null(bm_json_first(bm_json_get(json, "s")).key);
    for (bm_json_member m = bm_json_first(json); m.key; m = bm_json_next(m))
        if (!bm_equal(m.key, "r"))
            bm_json_remove(json, m.key);
    assert_written(json, (bm_json_style){0}, "{\"r\":4.5}");
}

static void a_lost_member_is_reported(void **state) {
    (void)state;
    bm_json *json = bm_json_new_object();
    bm_json_append(bm_json_put(json, "list", bm_json_new_array()), NULL);
    assert_false(bm_json_check(json, &err));
    assert_null(bm_json_copy(json));
    assert_true(bm_shortage());
    bm_shortage_set(false);
    bm_json_free(json);
}

/* Each expected text is that of Python's json.dumps. */
static void output_is_spelled_as_python_spells_it(void **state) {
    (void)state;
    const char *text = "{\"b\":{\"d\":[],\"c\":[1,2]},\"a\":\"é😀\"}";
    assert_written(
        parse(text), (bm_json_style){.indent = 1, .sorted_levels = 1, .ascii = true, .final_newline = true},
        "{\n \"a\": \"\\u00e9\\ud83d\\ude00\",\n \"b\": {\n  \"d\": [],\n  \"c\": [\n   1,\n   2\n  ]\n }\n}\n");
    static const double REALS[] = {0.1, 1e-5, 0.0001, 4, 1e15, 1e16, 123456789012345680.0, 0.30000000000000004, 5e-324};
    bm_json *list = bm_json_new_array();
    for (size_t i = 0; i < BM_COUNT(REALS); i++)
        bm_json_append(list, bm_json_new_real(REALS[i]));
    assert_written(list, (bm_json_style){0},
                   "[0.1,1e-05,0.0001,4.0,1000000000000000.0,1e+16,1.2345678901234568e+17,0.30000000000000004,5e-324]");
}

static void deep_containers_can_stay_on_one_line(void **state) {
    (void)state;
    assert_written(parse("{\"a\":{\"b\":1,\"c\":[2,3]}}"), (bm_json_style){.indent = 2, .broken_levels = 1},
                   "{\n  \"a\": {\"b\": 1, \"c\": [2, 3]}\n}");
}

static void saved_files_may_have_a_title_and_fences(void **state) {
    (void)state;
    put_file("saved", "\xEF\xBB\xBF[my model] recipe\r\n```json\r\n{\"bits\": 4}\r\n```\r\n");
    assert_null(bm_json_load("saved", &err));
    assert_written(bm_json_load_saved("saved", &err), (bm_json_style){0}, "{\"bits\":4}");
    put_file("headless", "\"a\": 1,\n\"b\":\n{\"bits\": 4}");
    assert_null(bm_json_load_saved("headless", &err));
    put_file("list", "[]");
    assert_null(bm_json_load("list", &err));
    assert_contains(err.message, "found a list");
    put_file("pointer", "version https://git-lfs.github.com/spec/v1\n");
    assert_null(bm_json_load("pointer", &err));
    assert_contains(err.message, "git lfs pull");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_keep_their_order_and_spelling),
        cmocka_unit_test(faults_are_named_and_placed),
        cmocka_unit_test(depth_is_limited_as_stated),
        cmocka_unit_test(lookups_take_anything),
        cmocka_unit_test(a_lost_member_is_reported),
        cmocka_unit_test(output_is_spelled_as_python_spells_it),
        cmocka_unit_test(deep_containers_can_stay_on_one_line),
        sandboxed_test(saved_files_may_have_a_title_and_fences),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
