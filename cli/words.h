/* Words that the user typed, on their way into a message. */
#pragma once

#include <stddef.h>

enum { CLI_LONGEST_WORD = 40 };

/* Finds the known word nearest to a mistyped one: set `typed`, offer each word, read `best` (NULL if none is near). */
typedef struct cli_suggestion {
    const char *typed, *best;
    size_t distance;
} cli_suggestion;

void cli_suggestion_offer(cli_suggestion *suggestion, const char *word);

typedef struct cli_shown {
    char text[256];
} cli_shown;

/* With every byte outside printable ASCII spelled out, so that no terminal obeys it. */
cli_shown cli_printable(const char *word);
