#include "base/sizes.h"
#include "output/journal.h"
#include "sandbox.h"

static bm_progress_record written_and_read(bm_progress_record record) {
    bm_error err;
    bm_file file = {0};
    bm_journal_header header = {.job = {"job"}, .parts = 1};
    assert_true(bm_journal_open(&file, "journal", &err) && bm_journal_write_header(&file, &header, &err) &&
                bm_journal_write(&file, &header, 0, &record, &err) &&
                bm_journal_read(&file, &header, 0, &record, &err));
    bm_file_close(&file);
    return record;
}

static void an_impossible_record_counts_as_absent(void **state) {
    (void)state;
    const bm_progress_record IMPOSSIBLE[] = {{.rows = {1, -1}, .done = true},
                                             {.rows = {INT64_MAX}, .done = true},
                                             {.layers = -1, .done = true},
                                             {.fidelity = 4, .done = true},
                                             {.fidelity = -1, .done = true}};
    for (size_t i = 0; i < BM_COUNT(IMPOSSIBLE); i++) {
        bm_progress_record record = written_and_read(IMPOSSIBLE[i]);
        assert_false(bm_progress_is_begun(&record));
    }
    bm_progress_record record = written_and_read((bm_progress_record){.rows = {1, 7}, .layers = 3, .fidelity = 2});
    assert_true(record.rows[1] == 7 && record.layers == 3 && record.fidelity == 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {sandboxed_test(an_impossible_record_counts_as_absent)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
