#include "base/thread.h"

#include <pthread.h>

static locale_t c_locale; /* never freed */

static void make_c_locale(void) {
    c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

bm_thread_state bm_thread_make_plain(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_c_locale);
    bm_thread_state before = {.locale = uselocale(c_locale)};
    fegetenv(&before.floats);
    fesetenv(FE_DFL_ENV);
    return before;
}

void bm_thread_restore(const bm_thread_state *state) {
    fesetenv(&state->floats);
    uselocale(state->locale);
}
