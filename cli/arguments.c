#include "arguments.h"

#include "words.h"

#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What getopt_long returns: for a word that is no option, and for the option numbered 0. */
enum { WORD = 1, FIRST_OPTION = 256 };

__attribute__((format(printf, 2, 3))) static void complain(cli_arguments *arguments, const char *format, ...) {
    if (*arguments->complaint)
        return;
    va_list values;
    va_start(values, format);
    vsnprintf(arguments->complaint, sizeof arguments->complaint, format, values);
    va_end(values);
}

static void complain_of_option(cli_arguments *arguments, const char *word) {
    const cli_command *command = arguments->word_count ? cli_command_find(arguments->words[0]) : NULL;
    char name[CLI_LONGEST_WORD + 2];
    const char *start = word + strspn(word, "-");
    snprintf(name, sizeof name, "%.*s", (int)strcspn(start, "="), start);
    cli_suggestion suggestion = {.typed = name};
    for (size_t i = 0; cli_option_at(i); i++)
        if (!command || cli_reads_option(command, i))
            cli_suggestion_offer(&suggestion, cli_option_at(i)->name);
    if (suggestion.best)
        complain(arguments, "unknown option '%s'. Did you mean '--%s'?", cli_printable(word).text, suggestion.best);
    else
        complain(arguments, "unknown option '%s'", cli_printable(word).text);
}

static void complain_of_command(cli_arguments *arguments, const char *word) {
    cli_suggestion suggestion = {.typed = word};
    for (size_t i = 0; cli_command_at(i); i++)
        cli_suggestion_offer(&suggestion, cli_command_at(i)->name);
    if (suggestion.best)
        complain(arguments, "unknown command '%s'. Did you mean '%s'?", cli_printable(word).text, suggestion.best);
    else
        complain(arguments, "unknown command '%s'", cli_printable(word).text);
}

static bool spells(const char *word, const char *name) {
    size_t length = strlen(name);
    return strncmp(word, "--", 2) == 0 && strncmp(word + 2, name, length) == 0 &&
           (!word[length + 2] || word[length + 2] == '=');
}

/* The number of the option that `word` gave, or -1. getopt_long also takes abbreviations, which a later option would
 * break, and would read "-output" as "-o utput". */
static int option_of(int found, const char *word) {
    for (size_t i = 0; cli_option_at(i); i++)
        if (word[1] != '-' && strcmp(word + 1, cli_option_at(i)->name) == 0)
            return -1;
    for (size_t i = 0; cli_option_at(i); i++)
        if (spells(word, cli_option_at(i)->name) || (word[1] != '-' && found && found == cli_option_letter(i)))
            return (int)i;
    return -1;
}

static bool names_an_option(const char *word) {
    for (size_t i = 0; cli_option_at(i); i++)
        if (spells(word, cli_option_at(i)->name) ||
            (word[0] == '-' && word[1] && word[1] == cli_option_letter(i) && !word[2]))
            return true;
    return false;
}

/* Of two values for an option that takes one, either may be the one that was meant. */
static void complain_of_repeat(cli_arguments *arguments, size_t index, const char *value) {
    const bitmill_option *option = cli_option_at(index);
    for (size_t i = 0; !option->repeatable && i < arguments->setting_count; i++) {
        const char *earlier = arguments->settings[i].value;
        if (arguments->settings[i].option == index && earlier && strcmp(earlier, value) != 0)
            complain(arguments, "--%s takes one value, but was given both '%s' and '%s'", option->name,
                     cli_printable(earlier).text, cli_printable(value).text);
    }
}

/* In the library a second "text" replaces the first, so here it becomes "more-text". */
static int option_for_repeat(const cli_arguments *arguments, int index) {
    bool repeated = false;
    for (size_t i = 0; i < arguments->setting_count; i++)
        repeated |= arguments->settings[i].option == (size_t)index;
    return repeated && strcmp(cli_option_at((size_t)index)->name, "text") == 0 ? option_of(0, "--more-text") : index;
}

static void take_option(cli_arguments *arguments, int found, const char *word) {
    bool refused = found == '?' || found == ':';
    int index = option_of(refused ? optopt : found, word);
    if (index < 0) {
        complain_of_option(arguments, word);
        return;
    }
    const bitmill_option *option = cli_option_at((size_t)index);
    index = option_for_repeat(arguments, index);
    /* In "-o --force", the value was forgotten. "--prompt=--force" says that it was not. */
    bool swallowed = !refused && option->value && !strchr(word, '=') && names_an_option(optarg);
    if (option->value && (refused || swallowed))
        complain(arguments, "--%s needs a value: --%s %s", option->name, option->name, option->value);
    else if (refused)
        complain(arguments, "--%s takes no value", option->name);
    else if (index == CLI_OUTPUT && !*optarg)
        complain(arguments, "--output needs a path, and was given an empty one");
    else if (option->value)
        complain_of_repeat(arguments, (size_t)index, optarg);

    bool *switches[CLI_OWN_OPTIONS] = {[CLI_JSON] = &arguments->json,
                                       [CLI_QUIET] = &arguments->quiet,
                                       [CLI_HELP] = &arguments->help,
                                       [CLI_VERSION] = &arguments->version};
    if (index < CLI_OWN_OPTIONS && switches[index])
        *switches[index] |= !refused;
    else
        arguments->settings[arguments->setting_count++] = (cli_setting){(size_t)index, option->value ? optarg : NULL};
}

static bool split(cli_arguments *arguments, int argc, char **argv) {
    size_t count = 0;
    while (cli_option_at(count))
        count++;
    struct option *table = calloc(count + 1, sizeof *table);
    if (!table)
        return false;
    char letters[3 + 2 * CLI_OWN_OPTIONS] = "-:"; /* words come back in their place, and getopt prints nothing */
    for (size_t i = 0, used = 2; i < count; i++) {
        const bitmill_option *option = cli_option_at(i);
        table[i] =
            (struct option){option->name, option->value ? required_argument : no_argument, NULL, FIRST_OPTION + (int)i};
        if (cli_option_letter(i))
            letters[used++] = cli_option_letter(i);
        if (cli_option_letter(i) && option->value)
            letters[used++] = ':';
    }
    for (int at = optind, found; (found = getopt_long(argc, argv, letters, table, NULL)) != -1; at = optind) {
        if (found == WORD)
            arguments->words[arguments->word_count++] = optarg;
        else if (arguments->setting_count < (size_t)argc)
            take_option(arguments, found, argv[at]);
    }
    while (optind < argc) /* after "--" */
        arguments->words[arguments->word_count++] = argv[optind++];
    free(table);
    return true;
}

static void check_against_command(cli_arguments *arguments) {
    const cli_command *command = arguments->command;
    cli_request *request = &arguments->request;
    *request = (cli_request){arguments->words + 1, arguments->word_count - 1, NULL};
    for (size_t i = 0; i < arguments->setting_count; i++)
        if (arguments->settings[i].option == CLI_OUTPUT)
            request->output = arguments->settings[i].value;
    if (request->output && !command->output)
        complain(arguments, "%s does not take --output; its result goes to standard output", command->name);
    else if (!request->model_count || !*request->models[0])
        complain(arguments, "%s needs a model: bitmill %s %s", command->name, command->name, command->arguments);
    else if (request->model_count > 1 && !command->several_models)
        complain(arguments, "%s takes one model, but '%s' follows it%s", command->name,
                 cli_printable(request->models[1]).text,
                 command->output && !request->output ? "; put -o before the output" : "");
    else if (command->needs_output && !request->output)
        complain(arguments, "%s needs an output: -o %s", command->name, command->output);
}

bool cli_parse(cli_arguments *arguments, int argc, char **argv) {
    *arguments = (cli_arguments){.settings = calloc((size_t)argc + 1, sizeof *arguments->settings),
                                 .words = calloc((size_t)argc + 1, sizeof *arguments->words)};
    if (!arguments->settings || !arguments->words || !split(arguments, argc, argv))
        return false;
    size_t position = arguments->word_count && strcmp(arguments->words[0], "help") == 0;
    arguments->help |= position > 0;
    const char *name = arguments->words[position];
    arguments->command = name ? cli_command_find(name) : NULL;
    if (arguments->help || arguments->version)
        *arguments->complaint = '\0';
    if (name && !arguments->command) {
        *arguments->complaint = '\0';
        complain_of_command(arguments, name);
    } else if (!arguments->help && !arguments->version) {
        if (arguments->command)
            check_against_command(arguments);
        else
            complain(arguments, "no command was given");
    }
    return true;
}

void cli_arguments_free(cli_arguments *arguments) {
    free(arguments->settings);
    free(arguments->words);
}
