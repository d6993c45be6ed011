/* A cmocka fixture that runs a test inside a fresh temporary folder. */
#pragma once

#include "trees.h"
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static inline int enter_sandbox(void **state) {
    static char folder[1024];
    const char *parent = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/bitmill-test-XXXXXX", parent ? parent : "/tmp");
    *state = folder;
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static inline int leave_sandbox(void **state) {
    int status = chdir("/");
    remove_tree(*state);
    return status;
}

#define sandboxed_test(test) cmocka_unit_test_setup_teardown(test, enter_sandbox, leave_sandbox)

static inline void put_bytes(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    assert_true(file && fwrite(data, 1, bytes, file) == bytes);
    assert_true(file && fclose(file) == 0);
}

static inline void put_file(const char *path, const char *text) {
    put_bytes(path, text, strlen(text));
}
