/* The process's signals and standard streams. */
#pragma once

#include "bitmill.h"

#include <stdbool.h>

/* Call first. Makes a closed pipe or a limit on file size a failed write in place of a death, and keeps the numbers of
 * closed standard streams from going to the job's files. */
void cli_prepare_process(void);

/* Ctrl-C, SIGTERM and SIGHUP cancel this job, until it is replaced by NULL. A second Ctrl-C ends the process at once.
 */
void cli_cancel_on_signals(bitmill_job *job);

/* Whether all that was printed reached standard output. If not, says so. */
bool cli_finish_output(void);
