#include "source/label.h"

#include "format/format.h"
#include "store/gguf.h"
#include "store/hub/repository.h"

static bm_name real_folder(const bm_store *store) {
    bm_arena arena = {0};
    bm_error ignored;
    const char *folder = bm_path_resolve(&arena, store->folder, &ignored);
    bm_name copy = bm_name_of("%s", folder ? folder : "model");
    bm_arena_free(&arena);
    return copy;
}

/* Cuts the last name off a path, and gives it. */
static const char *take_last(char *path) {
    char *slash = strrchr(path, '/');
    if (!slash)
        return "";
    *slash = 0;
    return slash + 1;
}

static bm_name revision_of(const bm_store *store) {
    static const char PREFIX[] = "models--";
    const bm_place *place = &store->place;
    if (place->hub_name)
        return bm_name_of("%s@%s", place->hub_name, place->commit);
    bm_name path = real_folder(store), none = {{0}}; /* …/models--OWNER--MODEL/snapshots/COMMIT */
    const char *commit = take_last(path.text), *kind = take_last(path.text), *entry = take_last(path.text);
    if (!bm_equal(kind, "snapshots") || !bm_starts_with(entry, PREFIX) || strchr(entry, '@'))
        return none;
    const char *owner = entry + strlen(PREFIX), *dashes = strstr(owner, "--");
    bm_name name = dashes ? bm_name_of("%.*s/%s@%s", (int)(dashes - owner), owner, dashes + 2, commit) : none;
    return bm_is_hub_name(name.text) ? name : none;
}

/* "Model" of "Model-Q8_0-00001-of-00002.gguf". */
static bm_name file_stem(const bm_store *store) {
    const char *file = bm_after_last(store->files.items->name, '/');
    bm_name stem = bm_name_of("%.*s", (int)bm_gguf_stem_length(file), file);
    for (char *at = stem.text + (*stem.text != 0); *at; at++)
        if (strchr("-.", *at) && bm_preset_find(NULL, at + 1))
            return bm_name_of("%.*s", (int)(at - stem.text), stem.text);
    return stem;
}

bm_name bm_source_revision(const bm_source *source) {
    const bm_store *store = source->store;
    bm_name name = revision_of(store);
    return *name.text && store->container->self_describing ? bm_name_of("%s:%s", name.text, store->files.items->name)
                                                           : name;
}

bm_name bm_source_label(const bm_source *source) {
    return bm_store_label(source->store);
}

bm_name bm_source_stem(const bm_source *source) {
    const bm_store *store = source->store;
    return store->container->self_describing ? file_stem(store)
                                             : bm_name_of("%s", bm_after_last(bm_store_label(store).text, '/'));
}

bm_name bm_store_label(const bm_store *store) {
    bm_name name = revision_of(store);
    name.text[strcspn(name.text, "@")] = 0;
    if (!*name.text && store->container->self_describing)
        return file_stem(store);
    return *name.text ? name : bm_name_of("%s", bm_after_last(real_folder(store).text, '/'));
}
