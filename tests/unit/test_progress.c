/* The command's progress display, under a clock that the test winds. */
#include "../../cli/progress.c" /* NOLINT(bugprone-suspicious-include): it is no part of the library */
#include "unit.h"

typedef struct {
    cli_progress progress;
    char *text;
    size_t length;
} display;

static void start(display *d, bool terminal, bool quiet) {
    d->progress = (cli_progress){.out = open_memstream(&d->text, &d->length), .terminal = terminal, .quiet = quiet};
}

static void advance(display *d, const char *unit, int64_t done, int64_t total, double now) {
    cli_progress_show(&d->progress, &(bitmill_event){BITMILL_EVENT_PROGRESS, "work", unit, done, total}, now);
}

static void say(display *d, bitmill_event_kind kind) {
    cli_progress_show(&d->progress, &(bitmill_event){kind, "said", "", 0, 0}, 0);
}

static void assert_shown(display *d, const char *expected) {
    fclose(d->progress.out);
    assert_string_equal(d->text, expected);
    free(d->text);
}

static void a_terminal_gets_one_line_with_rate_and_time_left(void **state) {
    (void)state;
    display d;
    start(&d, true, false);
    advance(&d, "bytes", 0, 2000000000, 100);
    advance(&d, "bytes", 1000, 2000000000, 100.01);
    advance(&d, "bytes", 500000000, 2000000000, 125);
    say(&d, BITMILL_EVENT_NOTE);
    cli_progress_clear(&d.progress);
    assert_shown(&d, "\rwork: 0% of 2.0 GB\033[K\rwork: 25% of 2.0 GB, 20.0 MB/s, 1 min 15 s left\033[K"
                     "\r\033[Knote: said\n");
}

static void the_rate_follows_a_change_of_pace(void **state) {
    (void)state;
    display d;
    start(&d, false, false);
    advance(&d, "layers", 0, 100, 0);
    advance(&d, "layers", 50, 100, 1); /* as when a job goes on from where it stopped */
    for (int i = 1; i <= 3; i++)
        advance(&d, "layers", 50 + i, 100, 1 + 120 * i);
    fclose(d.progress.out);
    assert_contains(d.text, "work: 53% of 100 layers, 2 min 00 s each, 1 h 34 min left\n");
    free(d.text);
}

static void a_log_gets_few_lines(void **state) {
    (void)state;
    display d;
    start(&d, false, false);
    for (int second = 0; second <= 3600; second++)
        advance(&d, "bytes", second, 3600, second);
    fclose(d.progress.out);
    int lines = 0;
    for (const char *at = d.text; (at = strchr(at, '\n')); at++)
        lines++;
    assert_in_range(lines, 12, 60);
    assert_null(strpbrk(d.text, "\r\033"));
    free(d.text);
}

static void quiet_keeps_only_warnings(void **state) {
    (void)state;
    display d;
    start(&d, true, true);
    advance(&d, "bytes", 0, 10, 0);
    say(&d, BITMILL_EVENT_NOTE);
    say(&d, BITMILL_EVENT_WARNING);
    assert_shown(&d, "warning: said\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_terminal_gets_one_line_with_rate_and_time_left),
        cmocka_unit_test(the_rate_follows_a_change_of_pace),
        cmocka_unit_test(a_log_gets_few_lines),
        cmocka_unit_test(quiet_keeps_only_warnings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
