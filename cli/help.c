#include "help.h"

#include <string.h>

const char CLI_PURPOSE[] = "Turns a model checkpoint into a smaller one that a serving runtime loads.";
const char CLI_ABOUT_MODELS[] =
    "MODEL is a folder, one .safetensors file, or a name on the Hugging Face hub: owner/model[@revision].";
const char CLI_ABOUT_STATUS[] = "Results go to standard output, progress and messages to standard error. The exit "
                                "status is 0 when done, 1 on failure or interruption, and 2 for wrong usage.";

enum { WIDTH = 80, HELP_COLUMN = 28 };

/* Goes on from `column`, starts further lines at `indent`, and ends the last. */
static void print_wrapped(FILE *out, const char *text, int column, int indent) {
    for (bool fresh = true; *text; fresh = false) {
        int length = (int)strcspn(text, " ");
        if (!fresh && column + 1 + length > WIDTH)
            column = fprintf(out, "\n%*s", indent, "") - 1;
        else if (!fresh)
            column += fprintf(out, " ");
        column += fprintf(out, "%.*s", length, text);
        text += length + strspn(text + length, " ");
    }
    fputc('\n', out);
}

static void print_paragraph(FILE *out, const char *text) {
    fputc('\n', out);
    print_wrapped(out, text, 0, 0);
}

/* A long list of choices breaks after a bar. Returns the column that it ends in. */
static int print_placeholder(FILE *out, const char *text, int column) {
    for (int indent = column, length = 0; *text; text += length) {
        length = (int)strcspn(text, "|");
        length += text[length] == '|';
        if (column + length > WIDTH)
            column = fprintf(out, "\n%*s", indent, "") - 1;
        column += fprintf(out, "%.*s", length, text);
    }
    return column;
}

static void print_option(FILE *out, const cli_command *command, size_t index) {
    bitmill_option option = cli_option_for(command, index);
    int column = cli_option_letter(index) ? fprintf(out, "  -%c, ", cli_option_letter(index)) : fprintf(out, "      ");
    column += fprintf(out, "--%s%s", option.name, option.value ? " " : "");
    if (option.value)
        column = print_placeholder(out, option.value, column);
    if (column + 2 > HELP_COLUMN)
        column = fprintf(out, "\n") - 1;
    fprintf(out, "%*s", HELP_COLUMN - column, "");
    print_wrapped(out, option.help, HELP_COLUMN, HELP_COLUMN);
}

static void print_common_options(FILE *out) {
    fputs("\nOptions of every command:\n", out);
    for (size_t i = CLI_OWN_OPTIONS; cli_option_at(i); i++)
        if (cli_option_is_common(i))
            print_option(out, NULL, i);
    for (size_t i = 0; i < CLI_OWN_OPTIONS; i++)
        if (cli_option_is_common(i))
            print_option(out, NULL, i);
}

static void print_example(FILE *out, const cli_command *command, const cli_example *example) {
    if (example->purpose)
        fprintf(out, "  # %s\n  bitmill %s %s\n", example->purpose, command->name, example->arguments);
}

void cli_print_program_help(FILE *out) {
    fputs("Usage: bitmill COMMAND MODEL [OPTIONS]\n", out);
    print_paragraph(out, CLI_PURPOSE);
    fputs("\nCommands:\n", out);
    for (size_t i = 0; cli_command_at(i); i++)
        fprintf(out, "  %-11s %s\n", cli_command_at(i)->name, cli_command_at(i)->summary);
    print_paragraph(out, CLI_ABOUT_MODELS);
    fputs("\nExamples:\n", out);
    for (size_t i = 0; cli_command_at(i); i++)
        print_example(out, cli_command_at(i), &cli_command_at(i)->examples[0]);
    print_common_options(out);
    print_paragraph(out, CLI_ABOUT_STATUS);
    print_paragraph(out, "`bitmill COMMAND --help` lists a command's options.");
}

void cli_print_command_help(FILE *out, const cli_command *command) {
    fprintf(out, "Usage: bitmill %s %s [OPTIONS]\n\n%s.\n", command->name, command->arguments, command->summary);
    print_paragraph(out, command->details);
    print_paragraph(out, CLI_ABOUT_MODELS);
    fputs("\nExamples:\n", out);
    for (size_t i = 0; i < CLI_MOST_EXAMPLES; i++)
        print_example(out, command, &command->examples[i]);
    for (size_t i = 0, printed = 0; cli_option_at(i); i++) {
        if (cli_option_is_common(i) || !cli_reads_option(command, i))
            continue;
        if (!printed++)
            fputs("\nOptions:\n", out);
        print_option(out, command, i);
    }
    print_common_options(out);
}
