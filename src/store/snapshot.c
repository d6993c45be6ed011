#include "store/snapshot.h"

#include "base/pattern.h"
#include "base/sizes.h"
#include "store/file_kinds.h"
#include "store/hub/repository.h"

/* In trees/, after the commit: our list, and huggingface_hub's. Both hold {"files": {NAME: {...}}}. */
static const char *const LIST_ENDINGS[] = {".bitmill.json", ".json"};

static const char *list_path(const bm_repository *repository, size_t list, bm_arena *arena, bm_error *err) {
    return bm_arena_format(arena, err, "%s/trees/%s%s", repository->entry, repository->commit, LIST_ENDINGS[list]);
}

void bm_snapshot_record(const bm_place *place, const bm_names *names) {
    bm_arena arena = {0};
    bm_error ignored;
    bm_text text = {0};
    bm_json *list = bm_json_new_object(), *files = bm_json_put(list, "files", bm_json_new_object());
    for (size_t i = 0; i < names->count; i++)
        bm_json_put(files, names->items[i], bm_json_new_object());
    const char *path = list_path(place->repository, 0, &arena, &ignored);
    const char *folder = path ? bm_path_parent(&arena, path, &ignored) : NULL;
    if (folder && bm_make_folder(folder, &ignored) && bm_json_write(list, (bm_json_style){0}, &text, &ignored))
        bm_replace_file(path, text.data, text.length, &ignored);
    bm_json_free(list);
    bm_text_free(&text);
    bm_arena_free(&arena);
}

/* Whether an output might take the file. The one that would name it may be among the missing, so any code counts for a
 * model that has its own. */
static bool matters(const bm_store *store, const char *name, int64_t size) {
    if (store->container->self_describing)
        return bm_file_kind_of(name) == BM_FILE_ABOUT && !strchr(name, '/');
    if (bm_file_kind_of(name) == BM_FILE_PRIVATE)
        return false;
    if (bm_ends_with(name, ".py") && (!store->config || bm_json_has(store->config, "auto_map")))
        return true;
    if (strchr(name, '/'))
        return bm_starts_with(name, "additional_chat_templates/") || bm_glob_match("[0-9]_*/config.json", name);
    return (bm_is_manifest_file(name) && !bm_ends_with(name, ".index.json")) || bm_is_side_file(name, size);
}

typedef struct gaps {
    bool known;    /* there is a list to tell by */
    bool needed;   /* more is absent than the card and the licence */
    bm_text names; /* with commas between */
} gaps;

static gaps find_gaps(const bm_store *store) {
    bm_arena arena = {0};
    bm_error ignored;
    bm_json *list = NULL;
    gaps found = {0};
    for (size_t i = 0; !list && i < BM_COUNT(LIST_ENDINGS); i++) {
        const char *path = list_path(store->place.repository, i, &arena, &ignored);
        list = path ? bm_json_load(path, &ignored) : NULL;
    }
    const bm_json *files = bm_json_get(list, "files");
    for (bm_json_member m = bm_json_first(files); m.key; m = bm_json_next(m)) {
        if (matters(store, m.key, bm_json_get_integer(m.value, "size", 0)) && !bm_store_has_file(store, m.key)) {
            bm_text_format(&found.names, "%s%s", found.names.length ? ", " : "", m.key);
            found.needed |= bm_file_kind_of(m.key) != BM_FILE_ABOUT;
        }
    }
    found.known = bm_json_count(files) && !found.names.failed;
    bm_json_free(list);
    bm_arena_free(&arena);
    return found;
}

static bool is_snapshot(const bm_store *store) {
    return store->place.repository && !store->place.repository->client;
}

void bm_snapshot_warn(const bm_store *store) {
    const bm_repository *repository = store->place.repository;
    gaps found = find_gaps(store);
    if (found.known && found.names.length)
        bm_warn(repository->observer, "%s: the cache lacks some of its files: %s", repository->name, found.names.data);
    bm_text_free(&found.names);
}

bool bm_snapshot_require_side_files(const bm_store *store, bm_error *err) {
    const bm_repository *repository = store->place.repository;
    if (!is_snapshot(store) || repository->settings.offline)
        return true;
    gaps found = find_gaps(store);
    bool ok = (found.known && !found.names.length) ||
              bm_fail(err, BITMILL_ERROR_IO,
                      "%s: the hub cannot be reached, and the cache %s%.1000s; try again when it can, or set "
                      "HF_HUB_OFFLINE=1 to go on with the files that are cached",
                      repository->name, found.known ? "lacks " : "does not say whether it holds all the model's files",
                      found.known ? found.names.data : "");
    bm_text_free(&found.names);
    return ok;
}

static bool has_any(const bm_store *store, const char *names) {
    for (size_t i = 0; i < store->place.names.count; i++)
        if (bm_has_word(names, store->place.names.items[i]))
            return true;
    return false;
}

/* huggingface_hub leaves a mark for each file that it asked for in vain. */
static bool is_marked_absent(const bm_repository *repository, const char *name) {
    bm_text path = {0};
    bm_text_format(&path, "%s/.no_exist/%s/%s", repository->entry, repository->commit, name);
    bool marked = bm_path_kind_of(bm_text_string(&path)) == BM_PATH_FILE;
    bm_text_free(&path);
    return marked;
}

/* Without a list: what a model needs that the snapshot shows no sign of, or NULL. No loader fetches .gitattributes, so
 * with it, the whole repository was asked for. */
static const char *doubt_about(const bm_store *store) {
    bool has_processor = has_any(store, "preprocessor_config.json processor_config.json");
    if (store->container->self_describing)
        return NULL;
    if (!has_any(store, "tokenizer.json tokenizer.model tiktoken.model spiece.model tekken.json vocab.json vocab.txt"))
        return has_processor && has_any(store, ".gitattributes") ? NULL : "a tokenizer";
    if (has_any(store, ".gitattributes"))
        return NULL;
    if (!has_processor && (bm_json_has(store->config, "vision_config") || bm_json_has(store->config, "audio_config")))
        return "a processor's config";
    bm_json *settings = NULL;
    bm_error ignored;
    bm_store_load_json(store, "tokenizer_config.json", &settings, &ignored);
    bool settled = bm_json_has(settings, "chat_template") || has_any(store, "chat_template.jinja chat_template.json") ||
                   is_marked_absent(store->place.repository, "chat_template.jinja");
    bm_json_free(settings);
    return settled ? NULL : "a chat template";
}

bool bm_snapshot_refuse_gaps(const bm_store *store, bm_observer *observer, bm_error *err) {
    if (!is_snapshot(store))
        return true;
    const char *name = store->place.repository->name;
    gaps found = find_gaps(store);
    const char *doubt = found.known ? NULL : doubt_about(store);
    bool ok = true;
    if (found.needed || doubt)
        ok = bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                        "%s: the cache %slacks %.1000s, and so would the output; with the hub in reach, run "
                        "`hf download %s`",
                        name, doubt ? "does not say whether it holds all the model's files, but " : "",
                        doubt ? doubt : bm_text_string(&found.names), bm_quote("%s", name).text);
    else if (!found.known)
        bm_warn(observer,
                "%s: the cache holds what loaders need, but does not say whether it holds all the model's files; a "
                "card or a licence that was never downloaded is left out",
                name);
    bm_text_free(&found.names);
    return ok;
}
