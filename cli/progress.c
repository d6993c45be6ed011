#include "progress.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

/* In seconds. A log's lines are a tenth of the time so far apart, within these bounds. */
static const double REDRAW = 0.1, LEAST_LOG_GAP = 10, MOST_LOG_GAP = 300, RATE_WINDOW = 30, LEAST_RATE_SPAN = 0.04;

typedef struct {
    char text[64];
} figure;

static figure show_amount(double amount, const char *unit) {
    static const char *const SIZES[] = {"B", "kB", "MB", "GB", "TB"};
    figure shown;
    size_t size = 0;
    bool bytes = strcmp(unit, "bytes") == 0;
    for (; bytes && amount >= 999.5 && size + 1 < sizeof SIZES / sizeof *SIZES; size++)
        amount /= 1000;
    int decimals = amount < 99.95 && (size || amount != floor(amount));
    snprintf(shown.text, sizeof shown.text, "%.*f %s", decimals, amount, bytes ? SIZES[size] : unit);
    return shown;
}

static figure show_time(double seconds) {
    figure shown;
    long whole = (long)ceil(fmin(seconds, 1e8));
    if (whole < 60)
        snprintf(shown.text, sizeof shown.text, "%ld s", whole);
    else if (whole < 3600)
        snprintf(shown.text, sizeof shown.text, "%ld min %02ld s", whole / 60, whole % 60);
    else
        snprintf(shown.text, sizeof shown.text, "%ld h %02ld min", whole / 3600, whole / 60 % 60);
    return shown;
}

/* "quantizing: 42% of 2.0 GB, 1.2 GB/s, 3 s left" */
static void describe(const cli_progress *progress, const bitmill_event *event, double now, char *line, size_t size) {
    double done = (double)event->done, total = (double)event->total, span = now - progress->older.seconds;
    double rate = span >= LEAST_RATE_SPAN ? (done - (double)progress->older.done) / span : 0;
    char amount[96], pace[160] = "", left[96] = "";
    if (total > 0)
        snprintf(amount, sizeof amount, "%d%% of %s", (int)fmin(100 * done / total, 100),
                 show_amount(total, event->unit).text);
    else
        snprintf(amount, sizeof amount, "%s", show_amount(done, event->unit).text);
    if (rate >= 1)
        snprintf(pace, sizeof pace, ", %s/s", show_amount(rate, event->unit).text);
    else if (rate > 0)
        snprintf(pace, sizeof pace, ", %s each", show_time(1 / rate).text);
    if (rate > 0 && done < total)
        snprintf(left, sizeof left, ", %s left", show_time((total - done) / rate).text);
    snprintf(line, size, "%s: %s%s%s", event->text, amount, pace, left);
}

static void record(cli_progress *progress, const bitmill_event *event, double now) {
    cli_sample sample = {now, event->done};
    if (event->done < progress->done || strncmp(progress->stage, event->text, sizeof progress->stage - 1) != 0) {
        snprintf(progress->stage, sizeof progress->stage, "%s", event->text);
        progress->older = progress->newer = sample;
    } else if (now - progress->newer.seconds >= RATE_WINDOW && event->done > progress->newer.done) {
        progress->older = progress->newer;
        progress->newer = sample;
    }
    progress->done = event->done;
}

static int columns(FILE *out) {
    struct winsize size;
    return ioctl(fileno(out), TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

static void show_progress(cli_progress *progress, const bitmill_event *event, double now) {
    if (!*progress->stage)
        progress->started = progress->shown = now;
    record(progress, event, now);
    double log_gap = fmin(fmax((now - progress->started) / 10, LEAST_LOG_GAP), MOST_LOG_GAP);
    bool at_an_end = event->done == 0 || event->done == event->total;
    if (progress->terminal ? progress->drawn && !at_an_end && now - progress->shown < REDRAW
                           : now - progress->shown < log_gap)
        return;
    char line[512];
    describe(progress, event, now, line, sizeof line);
    if (progress->terminal)
        fprintf(progress->out, "\r%.*s\033[K", columns(progress->out) - 1, line);
    else
        fprintf(progress->out, "%s\n", line);
    progress->drawn = progress->terminal;
    progress->shown = now;
}

void cli_progress_init(cli_progress *progress, FILE *out, bool quiet) {
    const char *kind = getenv("TERM");
    bool terminal = isatty(fileno(out)) && !(kind && strcmp(kind, "dumb") == 0);
    *progress = (cli_progress){.out = out, .terminal = terminal, .quiet = quiet};
}

void cli_progress_clear(cli_progress *progress) {
    if (progress->drawn)
        fputs("\r\033[K", progress->out);
    progress->drawn = false;
}

void cli_progress_show(cli_progress *progress, const bitmill_event *event, double now) {
    bool warning = event->kind == BITMILL_EVENT_WARNING;
    if (warning || (event->kind == BITMILL_EVENT_NOTE && !progress->quiet)) {
        cli_progress_clear(progress);
        fprintf(progress->out, "%s: %s\n", warning ? "warning" : "note", event->text);
    } else if (event->kind == BITMILL_EVENT_PROGRESS && !progress->quiet) {
        show_progress(progress, event, now);
    }
}

void cli_progress_listen(const bitmill_event *event, void *user) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    cli_progress_show(user, event, (double)now.tv_sec + (double)now.tv_nsec * 1e-9);
}
