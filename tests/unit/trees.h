#pragma once

#include "base/file.h"

#include <stdlib.h>
#include <unistd.h>

/* Removes a file, or a folder with all that it holds. Links are not followed. */
static inline void remove_tree(const char *path) {
    bm_arena arena = {0};
    bm_names names = {0};
    bm_error err;
    if (unlink(path) != 0 && bm_list_folder(&arena, path, &names, &err)) {
        for (size_t i = 0; i < names.count; i++)
            remove_tree(bm_path_join(&arena, path, names.items[i], &err));
        rmdir(path);
    }
    free(names.items);
    bm_arena_free(&arena);
}
