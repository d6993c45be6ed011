#include "matrix/library.h"

#include "base/sizes.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Under OMP_PROC_BIND, loading OpenMP would tie the calling thread, and all that it later starts, to one core. */
static const bm_library_setting OPENMP[] = {{"OMP_PROC_BIND", "false"}, {"OMP_DISPLAY_ENV", "false"}};

/* Sets one variable around the rest of the work: each of `settings`, and then `openmp` entries of OPENMP. */
static void *open_under(const char *const *files, const bm_library_setting *settings, size_t count, size_t openmp) {
    void *library = NULL;
    if (!count && openmp)
        return open_under(files, OPENMP, openmp, 0);
    if (!count) {
        for (; *files && !library; files++)
            library = dlopen(*files, RTLD_NOW | RTLD_LOCAL);
        return library;
    }
    const char *value = getenv(settings->name);
    char *before = NULL;
    bool changed = settings->value && (!value || (before = strdup(value)));
    if (changed)
        setenv(settings->name, settings->value, 1);
    library = open_under(files, settings + 1, count - 1, openmp);
    if (before)
        setenv(settings->name, before, 1);
    else if (changed)
        unsetenv(settings->name);
    free(before);
    return library;
}

void *bm_library_open(const char *const *files, const bm_library_setting *settings, size_t count) {
    static pthread_mutex_t environment = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&environment);
    void *library = open_under(files, settings, count, BM_COUNT(OPENMP));
    pthread_mutex_unlock(&environment);
    return library;
}

bool bm_library_find(void *library, const char *symbol, void *function) {
    void *address = dlsym(library, symbol);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}
