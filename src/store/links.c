#include "store/links.h"

#include "store/file_kinds.h"
#include "store/overlay.h"

/* As the Hugging Face cache, DVC and git-annex name their files. */
static bool is_blob(const char *path) {
    enum { LEAST_DIGITS = 30 };
    const char *name = bm_after_last(path, '/');
    return (strlen(name) >= LEAST_DIGITS && !name[strspn(name, "0123456789abcdef")]) || strstr(path, "/annex/objects/");
}

static bool is_sound(const bm_store *store, const char *name, bm_arena *arena) {
    bm_error unresolved;
    const char *path = bm_path_join(arena, store->place.folder, name, &unresolved);
    const char *target = path ? bm_path_resolve(arena, path, &unresolved) : NULL;
    const char *root = target ? bm_path_resolve(arena, store->place.folder, &unresolved) : NULL;
    if (!root)
        return false;
    if (is_blob(target) || bm_file_kind_of(bm_after_last(target, '/')) >= BM_FILE_ABOUT)
        return true;
    if (bm_path_within(target, root)) {
        const char *inside = target + strlen(root) + (target[strlen(root)] == '/');
        return bm_equal(inside, name) || bm_file_kind_of(inside) != BM_FILE_PRIVATE;
    }
    const char *weights = store->files.count ? bm_path_resolve(arena, store->files.items->path, &unresolved) : NULL;
    const char *home = weights ? bm_path_parent(arena, weights, &unresolved) : NULL;
    return home && bm_equal(target, bm_path_join(arena, home, name, &unresolved));
}

bool bm_store_link_strays(const bm_store *store, const char *name) {
    if (bm_store_place_of(store, name) != &store->place)
        store = store->overlay->adapter;
    bm_arena arena = {0};
    bool strays = store->place.folder && !is_sound(store, name, &arena);
    bm_arena_free(&arena);
    return strays;
}
