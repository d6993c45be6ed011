#include "matrix/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void *open_under(const char *const *files, const bm_library_setting settings[BM_LIBRARY_SETTINGS]) {
    char *before[BM_LIBRARY_SETTINGS] = {0};
    bool changed[BM_LIBRARY_SETTINGS];
    for (int i = 0; i < BM_LIBRARY_SETTINGS; i++) {
        const char *value = getenv(settings[i].name);
        changed[i] = settings[i].value && (!value || (before[i] = strdup(value)));
        if (changed[i])
            setenv(settings[i].name, settings[i].value, 1);
    }
    void *library = NULL;
    for (; *files && !library; files++)
        library = dlopen(*files, RTLD_NOW | RTLD_LOCAL);
    for (int i = 0; i < BM_LIBRARY_SETTINGS; i++) {
        if (before[i])
            setenv(settings[i].name, before[i], 1);
        else if (changed[i])
            unsetenv(settings[i].name);
        free(before[i]);
    }
    return library;
}

void *bm_library_open(const char *const *files, const bm_library_setting settings[BM_LIBRARY_SETTINGS]) {
    static pthread_mutex_t environment = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&environment);
    void *library = open_under(files, settings);
    pthread_mutex_unlock(&environment);
    return library;
}

bool bm_library_find(void *library, const char *symbol, void *function) {
    void *address = dlsym(library, symbol);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}
