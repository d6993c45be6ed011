/* Opening the libraries of arithmetic. They start threads and pick kernels as they are loaded, and only the environment
 * can tell them otherwise, so they are opened at run time and not linked. Only this folder includes it. */
#pragma once

#include <stdbool.h>

enum { BM_LIBRARY_SETTINGS = 2 };

typedef struct bm_library_setting {
    const char *name, *value; /* a NULL value leaves the variable as it is */
} bm_library_setting;

/* Opens the first of `files`, which ends with NULL, under these environment variables, and then restores them. Where it
 * gives NULL, dlerror says why. */
void *bm_library_open(const char *const *files, const bm_library_setting settings[BM_LIBRARY_SETTINGS]);

/* `function` is the address of a function pointer, to which ISO C cannot convert what dlsym gives. */
bool bm_library_find(void *library, const char *symbol, void *function);
