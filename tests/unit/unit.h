/* cmocka, after the headers that it needs first. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define assert_contains(text, part)                            \
    do {                                                       \
        if (!strstr(text, part))                               \
            fail_msg("expected '%s' within '%s'", part, text); \
    } while (0)
