/* Running any command of the public API from words: COMMAND MODEL [OUTPUT] [OPTION=VALUE]... */
#pragma once

#include "base/sizes.h"
#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>

static inline bitmill_status call_inspect(bitmill_job *job, const char *model, const char *output) {
    (void)output;
    return bitmill_inspect(job, model);
}

static inline bitmill_status call_eval(bitmill_job *job, const char *model, const char *output) {
    (void)output;
    return bitmill_evaluate(job, &model, 1);
}

static inline bitmill_status call_run(bitmill_job *job, const char *model, const char *output) {
    (void)output;
    return bitmill_run(job, model);
}

/* Allocates nothing itself. */
static inline bitmill_status call_words(bitmill_job *job, char *const *words, int count) {
    static const struct {
        const char *name;
        bitmill_status (*call)(bitmill_job *, const char *, const char *);
    } COMMANDS[] = {{"inspect", call_inspect},
                    {"plan", bitmill_plan},
                    {"quantize", bitmill_quantize},
                    {"convert", bitmill_convert},
                    {"check", bitmill_check},
                    {"eval", call_eval},
                    {"run", call_run},
                    {"calibrate", bitmill_calibrate}};
    const char *output = count > 2 && !strchr(words[2], '=') ? words[2] : NULL;
    for (int i = output ? 3 : 2; i < count; i++) {
        char name[32];
        int length = (int)strcspn(words[i], "=");
        snprintf(name, sizeof name, "%.*s", length, words[i]);
        bitmill_status status = bitmill_job_set(job, name, words[i][length] ? words[i] + length + 1 : NULL);
        if (status != BITMILL_OK)
            return status;
    }
    for (size_t i = 0; count > 1 && i < BM_COUNT(COMMANDS); i++)
        if (bm_equal(words[0], COMMANDS[i].name))
            return COMMANDS[i].call(job, words[1], output);
    abort();
}
