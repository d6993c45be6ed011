/* The bitmill command: a client of the public API and nothing more. */
#include "arguments.h"
#include "help.h"
#include "process.h"
#include "progress.h"

#include <string.h>

enum { EXIT_DONE = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

static int out_of_memory(void) {
    fputs("bitmill: out of memory\n", stderr);
    return EXIT_FAILED;
}

static int wrong_usage(const cli_command *command, const char *complaint) {
    fprintf(stderr, "bitmill: %s\nSee `bitmill %s%s--help`.\n", complaint, command ? command->name : "",
            command ? " " : "");
    return EXIT_USAGE;
}

static void print_line(const char *text) {
    size_t length = strlen(text);
    fputs(text, stdout);
    if (length && text[length - 1] != '\n')
        putchar('\n');
}

static bitmill_status run_job(bitmill_job *job, const cli_arguments *arguments) {
    bitmill_status status = BITMILL_OK;
    for (size_t i = 0; status == BITMILL_OK && i < arguments->setting_count; i++) {
        const cli_setting *setting = &arguments->settings[i];
        if (setting->option >= CLI_OWN_OPTIONS)
            status = bitmill_job_set(job, cli_option_at(setting->option)->name, setting->value);
    }
    if (status != BITMILL_OK)
        return status;
    cli_progress progress;
    cli_progress_init(&progress, stderr, arguments->quiet);
    bitmill_job_listen(job, cli_progress_listen, &progress);
    cli_cancel_on_signals(job);
    status = arguments->command->run(job, &arguments->request);
    cli_cancel_on_signals(NULL);
    bitmill_job_listen(job, NULL, NULL);
    cli_progress_clear(&progress);
    return status;
}

static int report(const bitmill_job *job, bitmill_status status, const cli_arguments *arguments) {
    if (status == BITMILL_ERROR_USAGE)
        return wrong_usage(arguments->command, bitmill_job_error(job));
    if (status != BITMILL_OK && status != BITMILL_UNSOUND) {
        fprintf(stderr, "bitmill: %s\n", bitmill_job_error(job));
        return EXIT_FAILED;
    }
    print_line(arguments->json ? bitmill_job_result(job) : bitmill_job_summary(job));
    return status == BITMILL_OK ? EXIT_DONE : EXIT_FAILED;
}

static int run(const cli_arguments *arguments) {
    if (*arguments->complaint)
        return wrong_usage(arguments->command, arguments->complaint);
    if (arguments->help && arguments->command) {
        cli_print_command_help(stdout, arguments->command);
    } else if (arguments->help) {
        cli_print_program_help(stdout);
    } else if (arguments->version) {
        printf("bitmill %s\n", bitmill_version());
    } else {
        bitmill_job *job = bitmill_job_new();
        int status = job ? report(job, run_job(job, arguments), arguments) : out_of_memory();
        bitmill_job_free(job);
        return status;
    }
    return EXIT_DONE;
}

int main(int argc, char **argv) {
    cli_prepare_process();
    if (argc < 2) {
        cli_print_program_help(stderr);
        return EXIT_USAGE;
    }
    cli_arguments arguments;
    int status = cli_parse(&arguments, argc, argv) ? run(&arguments) : out_of_memory();
    cli_arguments_free(&arguments);
    return cli_finish_output() ? status : EXIT_FAILED;
}
