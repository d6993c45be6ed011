#include "words.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Insertions, deletions, substitutions and swaps of neighbours. The library has these 14 lines too, but the command
 * sees only bitmill.h, where spelling has no place. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    size_t cost[CLI_LONGEST_WORD + 1][CLI_LONGEST_WORD + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            size_t best = i + j;
            if (i && j)
                best = least(least(cost[i - 1][j], cost[i][j - 1]) + 1, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = least(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[a_length][b_length];
}

void cli_suggestion_offer(cli_suggestion *suggestion, const char *word) {
    const char *typed = suggestion->typed;
    size_t typed_length = strlen(typed), length = strlen(word);
    if (typed_length > CLI_LONGEST_WORD || length > CLI_LONGEST_WORD)
        return;
    size_t distance = edit_distance(typed, typed_length, word, length);
    bool part = least(typed_length, length) >= 3 && (strstr(word, typed) || strstr(typed, word));
    bool near = part || (distance <= 1 + length / 4 && distance < typed_length);
    if (near && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = word;
        suggestion->distance = distance;
    }
}

cli_shown cli_printable(const char *word) {
    cli_shown shown = {""};
    for (size_t used = 0; *word && used + sizeof "\\xff" <= sizeof shown.text; word++) {
        unsigned char byte = (unsigned char)*word;
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used,
                                 byte >= ' ' && byte <= '~' ? "%c" : "\\x%02x", byte);
    }
    return shown;
}
