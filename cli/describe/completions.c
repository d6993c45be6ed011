/* Completions for bash, zsh and fish. */
#include "describe.h"

#include <string.h>

static bool takes_path(const bitmill_option *option) {
    static const char *const PLACEHOLDERS[] = {"FILE", "FOLDER", "PATH", "MODEL"};
    for (size_t i = 0; i < sizeof PLACEHOLDERS / sizeof *PLACEHOLDERS; i++)
        if (strncmp(option->value, PLACEHOLDERS[i], strlen(PLACEHOLDERS[i])) == 0)
            return true;
    return false;
}

/* A placeholder in lower case is the choices themselves: "bf16|f16". Prints them with spaces between. */
static void print_choices(FILE *out, const bitmill_option *option) {
    if (*option->value >= 'a' && *option->value <= 'z')
        for (const char *at = option->value; *at; at++)
            fputc(*at == '|' ? ' ' : *at, out);
}

/* For use within single quotes, with a backslash before each of `special`. */
static void print_quoted(FILE *out, const char *text, const char *special) {
    for (; *text; text++) {
        if (*text == '\'')
            fputs("'\\''", out);
        else
            fprintf(out, strchr(special, *text) ? "\\%c" : "%c", *text);
    }
}

void describe_bash(FILE *out) {
    fputs("_bitmill() {\n"
          "    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} words=\n"
          "    COMPREPLY=()\n"
          "    if [[ $current == = ]]; then current=\n"
          "    elif [[ $previous == = ]]; then previous=${COMP_WORDS[COMP_CWORD - 2]}; fi\n"
          "    case $previous in\n",
          out);
    for (size_t i = 0; cli_option_at(i); i++) {
        const bitmill_option *option = cli_option_at(i);
        if (!option->value || takes_path(option))
            continue;
        fprintf(out, "    --%s) compopt +o default 2>/dev/null; words='", option->name);
        print_choices(out, option);
        fputs("' ;;\n", out);
    }
    fputs("    *) case $COMP_CWORD,${COMP_WORDS[1]},$current in\n        1,* | 2,help,*) words='", out);
    for (size_t c = 0; cli_command_at(c); c++)
        fprintf(out, "%s ", cli_command_at(c)->name);
    fputs("--help --version' ;;\n", out);
    for (size_t c = 0; cli_command_at(c); c++) {
        fprintf(out, "        *,%s,-*) words='", cli_command_at(c)->name);
        for (size_t i = 0; cli_option_at(i); i++)
            if (cli_reads_option(cli_command_at(c), i))
                fprintf(out, " --%s", cli_option_at(i)->name);
        fputs("' ;;\n", out);
    }
    fputs("        esac ;;\n    esac\n"
          "    COMPREPLY=($(compgen -W \"$words\" -- \"$current\"))\n"
          "}\ncomplete -o default -F _bitmill bitmill\n",
          out);
}

static void print_zsh_option(FILE *out, const cli_command *command, size_t index) {
    const bitmill_option *option = cli_option_at(index);
    const char *equals = option->value ? "=" : "";
    if (cli_option_letter(index))
        fprintf(out, "        {-%c,--%s%s}'[", cli_option_letter(index), option->name, equals);
    else
        fprintf(out, "        '%s--%s%s[", option->repeatable ? "*" : "", option->name, equals);
    print_quoted(out, cli_option_for(command, index).help, "[]:\\");
    fputc(']', out);
    if (option->value && takes_path(option)) {
        fputs(":path:_files", out);
    } else if (option->value) {
        fputs(":value:(", out);
        print_choices(out, option);
        fputc(')', out);
    }
    fputs("' \\\n", out);
}

void describe_zsh(FILE *out) {
    fputs("#compdef bitmill\nlocal -a bitmill_commands=(\n", out);
    for (size_t c = 0; cli_command_at(c); c++) {
        fprintf(out, "    '%s:", cli_command_at(c)->name);
        print_quoted(out, cli_command_at(c)->summary, "");
        fputs("'\n", out);
    }
    fputs(")\nif (( CURRENT == 2 )); then\n    _describe command bitmill_commands\n    return\nfi\n"
          "shift words\n(( CURRENT-- ))\ncase $words[1] in\n",
          out);
    for (size_t c = 0; cli_command_at(c); c++) {
        fprintf(out, "    %s) _arguments \\\n", cli_command_at(c)->name);
        for (size_t i = 0; cli_option_at(i); i++)
            if (cli_reads_option(cli_command_at(c), i))
                print_zsh_option(out, cli_command_at(c), i);
        fputs("        '*:model:_files' ;;\n", out);
    }
    fputs("esac\n", out);
}

static void print_fish_option(FILE *out, const cli_command *command, size_t index) {
    const bitmill_option *option = cli_option_at(index);
    fprintf(out, "complete -c bitmill -n '__fish_seen_subcommand_from %s' -l %s", command->name, option->name);
    if (cli_option_letter(index))
        fprintf(out, " -s %c", cli_option_letter(index));
    if (option->value && takes_path(option)) {
        fputs(" -r", out);
    } else if (option->value) {
        fputs(" -x -a '", out);
        print_choices(out, option);
        fputc('\'', out);
    }
    fputs(" -d '", out);
    print_quoted(out, cli_option_for(command, index).help, "\\");
    fputs("'\n", out);
}

void describe_fish(FILE *out) {
    for (size_t c = 0; cli_command_at(c); c++) {
        const cli_command *command = cli_command_at(c);
        fprintf(out, "complete -c bitmill -n __fish_use_subcommand -f -a %s -d '", command->name);
        print_quoted(out, command->summary, "\\");
        fputs("'\n", out);
        for (size_t i = 0; cli_option_at(i); i++)
            if (cli_reads_option(command, i))
                print_fish_option(out, command, i);
    }
}
