/* The table of commands and the options that the program itself reads. Help, the manual and completions are made from
 * these and from the library's table of options. */
#pragma once

#include "bitmill.h"

#include <stdbool.h>

typedef struct cli_request {
    const char *const *models;
    size_t model_count;
    const char *output; /* NULL if -o was not given */
} cli_request;

typedef struct cli_example {
    const char *purpose, *arguments; /* what follows "bitmill <command> " */
} cli_example;

enum { CLI_MOST_EXAMPLES = 6 };

typedef struct cli_command {
    const char *name;
    const char *arguments; /* for the usage line */
    const char *summary;   /* a few words, for the list of commands */
    const char *details;   /* a paragraph */
    bool several_models;
    const char *output, *output_help; /* the placeholder and the help of -o; NULL if the command writes nothing */
    bool needs_output;
    cli_example examples[CLI_MOST_EXAMPLES]; /* the first is also in the program's help */
    bitmill_status (*run)(bitmill_job *job, const cli_request *request);
} cli_command;

/* NULL past the last one, or if there is none of that name. */
const cli_command *cli_command_at(size_t index);
const cli_command *cli_command_find(const char *name);

/* Options are numbered: the program's own, then the library's. */
enum { CLI_OUTPUT, CLI_JSON, CLI_QUIET, CLI_HELP, CLI_VERSION, CLI_OWN_OPTIONS };

/* NULL past the last one. */
const bitmill_option *cli_option_at(size_t index);

/* The short form, or 0. */
char cli_option_letter(size_t index);

bool cli_reads_option(const cli_command *command, size_t index);
bool cli_option_is_common(size_t index); /* every command reads it */

/* The option as one command describes it. */
bitmill_option cli_option_for(const cli_command *command, size_t index);
