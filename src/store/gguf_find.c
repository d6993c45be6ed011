/* Which of the GGUF files in a folder or a repository is the model. */
#include "store/gguf.h"

#include "base/pattern.h"
#include "store/hub/repository.h"

#include <stdlib.h>
#include <strings.h>

enum { MOST_NAMED = 30 };

/* Not a vision tower's file, an imatrix, a later split, or the twin that macOS leaves on foreign disks. */
static bool starts_model(const char *path) {
    const char *name = bm_after_last(path, '/');
    return bm_ends_with(name, BM_GGUF_ENDING) && *name != '.' && !strstr(name, "mmproj") &&
           !bm_starts_with(name, "imatrix") && !bm_ends_with(name, ".imatrix" BM_GGUF_ENDING) &&
           (!bm_glob_match(BM_GGUF_SPLIT, name) || bm_glob_match(BM_GGUF_FIRST_SPLIT, name));
}

size_t bm_gguf_stem_length(const char *name) {
    return strlen(name) - (bm_glob_match(BM_GGUF_SPLIT, name)   ? BM_GGUF_SPLIT_TAIL
                           : bm_ends_with(name, BM_GGUF_ENDING) ? strlen(BM_GGUF_ENDING)
                                                                : 0);
}

/* Whether the tag, in either case, is the last word or words of the name: "Q4_K_M" of "Model-Q4_K_M.gguf". */
static bool has_tag(const char *name, const char *tag) {
    size_t stem = bm_gguf_stem_length(name), length = strlen(tag);
    return length <= stem && !strncasecmp(name + stem - length, tag, length) &&
           (length == stem || strchr("-._/", name[stem - length - 1]));
}

static bool list_cached_folder(bm_store *store, const char *folder, bm_names *models, bm_error *err) {
    const char *path = bm_path_join(&store->arena, store->place.folder, folder, err);
    bm_names names = {0};
    bool ok = path && bm_list_folder(&store->arena, path, &names, err);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = !starts_model(names.items[i]) ||
             bm_names_add(models, bm_path_join(&store->arena, folder, names.items[i], err), err);
    free(names.items);
    return ok;
}

/* Publishers give a model that is split a subfolder, so on a hub those count too. */
static bool list_models(bm_store *store, bm_names *models, bm_error *err) {
    const bm_place *place = &store->place;
    bool ok = true;
    for (size_t i = 0; ok && i < (place->folder ? place->names.count : place->repository->files.count); i++) {
        const char *name = place->folder ? place->names.items[i] : place->repository->files.items[i].name;
        ok = !starts_model(name) || bm_names_add(models, name, err);
    }
    for (size_t i = 0; ok && place->folder && place->repository && i < place->folders.count; i++)
        ok = list_cached_folder(store, place->folders.items[i], models, err);
    return ok;
}

bool bm_is_gguf_file(const char *path) {
    bm_error ignored;
    bm_file file = {0};
    char start[4];
    bool is = bm_path_kind_of(path) == BM_PATH_FILE && bm_file_open(&file, path, &ignored) &&
              bm_file_read(&file, 0, start, sizeof start, &ignored) && !memcmp(start, "GGUF", sizeof start);
    bm_file_close(&file);
    return is;
}

bool bm_gguf_detect(const bm_store *store) {
    const bm_place *place = &store->place;
    bool found =
        place->wanted || (place->only && (bm_ends_with(place->only, BM_GGUF_ENDING) || bm_is_gguf_file(store->path)));
    for (size_t i = 0; !place->only && i < place->names.count; i++)
        found |= starts_model(place->names.items[i]);
    for (size_t i = 0; place->repository && i < place->repository->files.count; i++)
        found |= starts_model(place->repository->files.items[i].name);
    return found;
}

static bool fits(const bm_place *place, const char *name) {
    return !place->wanted || has_tag(name, place->wanted) || bm_equal(bm_after_last(name, '/'), place->wanted);
}

static void fail_to_choose(const bm_store *store, const bm_names *models, size_t fitting, bm_error *err) {
    const bm_place *place = &store->place;
    bm_text names = {0};
    for (size_t i = 0, named = 0; i < models->count && named <= MOST_NAMED; i++)
        if (!fitting || fits(place, models->items[i]))
            bm_text_format(&names, "%s%.150s", names.length ? ", " : "",
                           named++ < MOST_NAMED ? models->items[i] : "and more");
    bm_error_set(err, BITMILL_ERROR_INPUT, "%s %s; %s: %s", store->path,
                 fitting         ? "holds several models"
                 : place->folder ? "is not in the Hugging Face cache, and the hub is not reached"
                                 : "is no GGUF file of that repository",
                 place->repository ? "after the repository's name, put a colon and the type or the name of one of these"
                                   : "give the path of one of these",
                 names.length ? names.data : "none");
    bm_text_free(&names);
}

const char *bm_gguf_find_model(bm_store *store, bm_error *err) {
    bm_place *place = &store->place;
    if (place->wanted && bm_ends_with(place->wanted, BM_GGUF_ENDING) && bm_place_has(place, place->wanted))
        place->only = place->wanted;
    if (place->only)
        return place->only;
    bm_names models = {0};
    const char *found = NULL;
    size_t fitting = 0;
    bool ok = list_models(store, &models, err);
    for (size_t i = 0; ok && i < models.count; i++) {
        fitting += fits(place, models.items[i]);
        found = fits(place, models.items[i]) ? models.items[i] : found;
    }
    if (ok && fitting != 1)
        fail_to_choose(store, &models, fitting, err);
    free(models.items);
    return fitting == 1 ? found : NULL;
}
