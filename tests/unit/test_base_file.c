#include "base/sizes.h"
#include "sandbox.h"

static bm_error err;

static void assert_holds(const char *path, const char *expected) {
    bm_text text = {0};
    assert_true(bm_read_file(path, 100, &text, &err));
    assert_string_equal(bm_text_string(&text), expected);
    bm_text_free(&text);
}

static void reads_and_writes_name_their_offset(void **state) {
    (void)state;
    bm_file file = {0};
    char data[4] = "xxx";
    assert_true(bm_file_create(&file, "big", 5 * BM_GIB, &err));
    assert_true(bm_file_write(&file, 5 * BM_GIB - 2, "ab", 2, &err));
    bm_file_close(&file);
    assert_true(bm_file_open(&file, "big", &err));
    assert_int_equal(file.size, 5 * BM_GIB);
    assert_true(bm_file_read(&file, file.size - 3, data, 3, &err));
    assert_memory_equal(data, "\0ab", 3);
    assert_false(bm_file_read(&file, file.size - 2, data, 3, &err));
    assert_contains(err.message, "big: ends before");
    assert_false(bm_file_write(&file, 0, data, 1, &err));
    assert_int_equal(err.status, BITMILL_ERROR_IO);
    bm_file_close(&file);
    bm_file_close(&file);
}

static void only_regular_files_open(void **state) {
    (void)state;
    bm_file file = {0};
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_false(bm_file_open(&file, "pipe", &err));
    assert_contains(err.message, "pipe: expected a regular file");
    assert_false(bm_file_open(&file, ".", &err));
    assert_false(bm_file_open(&file, "absent", &err));
    bm_text text = {0};
    put_file("five", "12345");
    assert_false(bm_read_file("five", 4, &text, &err));
    assert_false(bm_read_file("/dev/zero", 100000, &text, &err));
    assert_contains(err.message, "limit of 100 kB");
    bm_text_free(&text);
}

static void no_write_follows_a_link(void **state) {
    (void)state;
    put_file("precious", "kept");
    assert_int_equal(symlink("precious", "soft"), 0);
    assert_int_equal(link("precious", "hard"), 0);
    bm_file file = {0};
    assert_true(bm_file_create(&file, "hard", 0, &err));
    bm_file_close(&file);
    assert_true(bm_replace_file("soft", "new", 3, &err));
    assert_holds("soft", "new");
    assert_holds("precious", "kept");
}

static void a_failed_replacement_leaves_no_draft(void **state) {
    (void)state;
    assert_true(bm_make_folder("b/c//d/", &err));
    put_file("a", "");
    assert_false(bm_replace_file("b", "x", 1, &err));
    assert_false(bm_make_folder("a/x", &err));
    bm_arena arena = {0};
    bm_names names = {0};
    assert_true(bm_list_folder(&arena, ".", &names, &err));
    assert_int_equal(names.count, 2);
    assert_string_equal(names.items[0], "a");
    assert_int_equal(bm_path_kind_of("b/c/d"), BM_PATH_FOLDER);
    free(names.items);
    bm_arena_free(&arena);
}

static void paths_resolve_through_links_and_missing_parts(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"link/new/deeper/", "real/new/deeper"},
        {"missing/../link/new", "real/new"},
        {"real/new/./..", "real"},
        {"dangling", "real/later"},
        {"dangling/below", "real/later/below"},
    };
    assert_true(mkdir("real", 0700) == 0 && symlink("real", "link") == 0 && symlink("link/later", "dangling") == 0);
    bm_arena arena = {0};
    const char *root = bm_path_resolve(&arena, ".", &err);
    for (size_t i = 0; i < BM_COUNT(CASES); i++)
        assert_string_equal(bm_path_resolve(&arena, CASES[i][0], &err), bm_path_join(&arena, root, CASES[i][1], &err));
    assert_int_equal(symlink("missing/../loop", "loop"), 0);
    assert_null(bm_path_resolve(&arena, "loop", &err));
    assert_string_equal(bm_path_parent(&arena, "/a", &err), "/");
    assert_string_equal(bm_path_parent(&arena, "a/", &err), ".");
    bm_arena_free(&arena);
}

static void containment_goes_by_components(void **state) {
    (void)state;
    assert_true(bm_path_within("/a/b", "/a") && bm_path_within("/a", "/a") && bm_path_within("/a", "/"));
    assert_false(bm_path_within("/ab", "/a"));
    assert_true(bm_path_is_contained("a/..b") && bm_path_is_contained("..."));
    static const char *const LEAVING[] = {"", "/etc/x", "..", "../a", "a/../../b", "./..", "a/.."};
    for (size_t i = 0; i < BM_COUNT(LEAVING); i++)
        assert_false(bm_path_is_contained(LEAVING[i]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(reads_and_writes_name_their_offset),
        sandboxed_test(only_regular_files_open),
        sandboxed_test(no_write_follows_a_link),
        sandboxed_test(a_failed_replacement_leaves_no_draft),
        sandboxed_test(paths_resolve_through_links_and_missing_parts),
        cmocka_unit_test(containment_goes_by_components),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
