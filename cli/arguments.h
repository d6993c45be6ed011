/* The command line, taken apart and checked against the tables. */
#pragma once

#include "commands.h"

typedef struct cli_setting {
    size_t option;
    const char *value;
} cli_setting;

typedef struct cli_arguments {
    const cli_command *command; /* NULL only with `help` or `version` */
    cli_request request;
    bool json, quiet, help, version;
    cli_setting *settings; /* in the order given */
    size_t setting_count;
    const char **words; /* those that are no options: the command, then the models */
    size_t word_count;
    char complaint[1024]; /* the first thing wrong with the line; empty if nothing is */
} cli_arguments;

/* False when out of memory. The strings are borrowed from `argv`. */
bool cli_parse(cli_arguments *arguments, int argc, char **argv);
void cli_arguments_free(cli_arguments *arguments);
