/* Opening the libraries of arithmetic. They start threads and pick kernels as they are loaded, and only the environment
 * can tell them otherwise, so they are opened at run time and not linked. Linked, OpenBLAS 0.3.21 would start a thread
 * for each further core in every command, and on two cores add 2.5 ms and 3 MiB. Only this folder includes it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct bm_library_setting {
    const char *name, *value; /* a NULL value leaves the variable as it is */
} bm_library_setting;

/* Opens the first of `files`, which ends with NULL, under these environment variables and those that keep OpenMP from
 * binding threads, and then restores them. Where it gives NULL, dlerror says why. */
void *bm_library_open(const char *const *files, const bm_library_setting *settings, size_t count);

/* `function` is the address of a function pointer, to which ISO C cannot convert what dlsym gives. */
bool bm_library_find(void *library, const char *symbol, void *function);
