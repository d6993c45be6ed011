/* Shows a job's events: on a terminal one line that is redrawn, in a log a line now and then. */
#pragma once

#include "bitmill.h"

#include <stdbool.h>
#include <stdio.h>

typedef struct cli_sample {
    double seconds;
    int64_t done;
} cli_sample;

typedef struct cli_progress {
    FILE *out;
    bool terminal, quiet;
    bool drawn; /* the cursor stands at the end of a progress line */
    char stage[64];
    double started, shown;
    int64_t done;
    cli_sample older, newer; /* the rate is measured from the older, so that it follows a change of pace */
} cli_progress;

void cli_progress_init(cli_progress *progress, FILE *out, bool quiet);

/* A bitmill_listener whose `user` is a cli_progress. */
void cli_progress_listen(const bitmill_event *event, void *user);

/* The same at a given time. */
void cli_progress_show(cli_progress *progress, const bitmill_event *event, double now);

/* Takes the progress line off the terminal. */
void cli_progress_clear(cli_progress *progress);
