/* What a thread takes over from the program that embeds us, and our results must not depend on: the locale, which may
 * have a decimal comma, and the floating-point modes, which may round another way or flush small values to zero. */
#pragma once

#include <fenv.h>
#include <locale.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

typedef struct bm_thread_state {
    locale_t locale;
    fenv_t floats;
} bm_thread_state;

/* Gives this thread the C locale and the default modes, and returns what it had. Each of our threads starts with it. */
bm_thread_state bm_thread_make_plain(void);
void bm_thread_restore(const bm_thread_state *state);
