#include "process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Atomic(bitmill_job *) running_job;

void cli_prepare_process(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0)
            open("/dev/null", O_RDONLY); /* takes the lowest free number; writes to it still fail */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

static void cancel(int signal_number) {
    (void)signal_number;
    bitmill_job *job = atomic_load(&running_job);
    if (job)
        bitmill_job_cancel(job);
}

void cli_cancel_on_signals(bitmill_job *job) {
    static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP};
    atomic_store(&running_job, job);
    for (size_t i = 0; i < sizeof SIGNALS / sizeof *SIGNALS; i++) {
        struct sigaction action;
        if (sigaction(SIGNALS[i], NULL, &action) != 0 || action.sa_handler == SIG_IGN) /* as under nohup */
            continue;
        action = (struct sigaction){.sa_flags = SA_RESTART | (SIGNALS[i] == SIGINT ? (int)SA_RESETHAND : 0)};
        action.sa_handler = job ? cancel : SIG_DFL;
        sigemptyset(&action.sa_mask);
        sigaction(SIGNALS[i], &action, NULL);
    }
}

bool cli_finish_output(void) {
    if (fflush(stdout) == 0 && !ferror(stdout))
        return true;
    fprintf(stderr, "bitmill: cannot write to standard output: %s\n", strerror(errno));
    return false;
}
