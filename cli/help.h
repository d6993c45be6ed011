#pragma once

#include "commands.h"

#include <stdio.h>

/* Sentences that the help and the manual share. */
extern const char CLI_PURPOSE[], CLI_ABOUT_MODELS[], CLI_ABOUT_STATUS[];

void cli_print_program_help(FILE *out);
void cli_print_command_help(FILE *out, const cli_command *command);
