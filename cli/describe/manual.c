/* bitmill(1), in the man macros of roff. */
#include "../help.h"
#include "describe.h"

static const struct {
    const char *name, *meaning;
} ENVIRONMENT[] = {
    {"HF_TOKEN", "The token for gated and private models. Without it, the one that `hf auth login` saved."},
    {"HF_HOME", "Holds the Hugging Face cache and the saved token (~/.cache/huggingface)."},
    {"HF_HUB_CACHE", "The cache itself, if it lies elsewhere."},
    {"HF_ENDPOINT", "Another hub, or a mirror."},
    {"HF_HUB_OFFLINE", "If 1, models are taken from the cache and nothing is fetched."},
    {"BITMILL_HUB_RETRIES", "How often to repeat a request that brings nothing (7)."},
    {"TMPDIR", "Where a forward pass keeps what does not fit in memory."},
};

static void print_text(FILE *out, const char *text) {
    fputs("\\&", out); /* or a leading dot would be a request */
    for (; *text; text++) {
        if (*text == '-')
            fputs("\\-", out);
        else if (*text == '|')
            fputs("|\\:", out); /* a list of choices may break here */
        else if (*text == '\\')
            fputs("\\e", out);
        else if (*text == '\'' || *text == '`')
            fputs(*text == '`' ? "\\(ga" : "\\(aq", out);
        else
            fputc(*text, out);
    }
}

static void print_paragraph(FILE *out, const char *macro, const char *text) {
    fputs(macro, out);
    print_text(out, text);
    fputc('\n', out);
}

static void print_option(FILE *out, size_t index) {
    const bitmill_option *option = cli_option_at(index);
    fputs(".TP\n\\fB", out);
    if (cli_option_letter(index))
        fprintf(out, "\\-%c, ", cli_option_letter(index));
    print_text(out, "--");
    print_text(out, option->name);
    fputs("\\fI ", out);
    print_text(out, option->value ? option->value : "");
    print_paragraph(out, "\\fR\n", option->help);
    if (option->repeatable)
        fputs("May be repeated.\n", out);
    if (cli_option_is_common(index))
        return;
    for (size_t i = 0, readers = 0; cli_command_at(i); i++)
        if (cli_reads_option(cli_command_at(i), index))
            fprintf(out, "%s%s", readers++ ? ", " : "For ", cli_command_at(i)->name);
    fputs(".\n", out);
}

static void print_command(FILE *out, const cli_command *command) {
    fprintf(out, ".TP\n\\fBbitmill %s\\fR ", command->name);
    print_paragraph(out, "", command->arguments);
    print_text(out, command->summary);
    print_paragraph(out, ".\n", command->details);
}

static void print_examples(FILE *out, const cli_command *command) {
    for (size_t i = 0; i < CLI_MOST_EXAMPLES && command->examples[i].purpose; i++) {
        fputs(".TP\n", out);
        print_text(out, command->examples[i].purpose);
        fprintf(out, ":\nbitmill %s ", command->name);
        print_paragraph(out, "", command->examples[i].arguments);
    }
}

void describe_manual(FILE *out) {
    fprintf(out, ".TH BITMILL 1 \"\" \"bitmill %s\"\n.nh\n.ad l\n", bitmill_version());
    fputs(".SH NAME\nbitmill \\- quantize model checkpoints for serving runtimes\n"
          ".SH SYNOPSIS\n.B bitmill\n.I COMMAND MODEL\n.RI [ OPTIONS ]\n",
          out);
    print_paragraph(out, ".SH DESCRIPTION\n", CLI_PURPOSE);
    print_paragraph(out, ".PP\n", CLI_ABOUT_MODELS);
    print_paragraph(out, ".PP\n", CLI_ABOUT_STATUS);
    fputs(".SH COMMANDS\n", out);
    for (size_t i = 0; cli_command_at(i); i++)
        print_command(out, cli_command_at(i));
    fputs(".SH OPTIONS\n", out);
    for (size_t i = 0; cli_option_at(i); i++)
        print_option(out, i);
    fputs(".SH ENVIRONMENT\n", out);
    for (size_t i = 0; i < sizeof ENVIRONMENT / sizeof *ENVIRONMENT; i++) {
        fprintf(out, ".TP\n.B %s\n", ENVIRONMENT[i].name);
        print_paragraph(out, "", ENVIRONMENT[i].meaning);
    }
    fputs(".SH EXAMPLES\n", out);
    for (size_t i = 0; cli_command_at(i); i++)
        print_examples(out, cli_command_at(i));
}
