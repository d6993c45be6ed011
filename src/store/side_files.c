/* Which files travel with a model unchanged: those named as a model's are, and whatever these name in turn. */
#include "store/store.h"

#include "base/pattern.h"
#include "base/sizes.h"
#include "store/file_kinds.h"
#include "store/hub/repository.h"
#include "store/links.h"
#include "store/overlay.h"
#include "store/snapshot.h"

#include <stdlib.h>

/* transformers looks into the first three by itself. The last holds licences, under the REUSE convention. */
static const char *const KNOWN_FOLDERS[] = {"additional_chat_templates", "custom_generate", "*_tokenizer", "LICENSES"};
static const char UNMISSED_FOLDERS[] = "optiq __pycache__ .git .cache";

/* A runtime reads these, so a Git LFS pointer in place of one would break the output. */
static const char NEEDED_EXTENSIONS[] = "json jinja model tiktoken txt py";
static const char PICTURE_EXTENSIONS[] = "png jpg jpeg gif svg webp";

/* Arguments of from_pretrained, which some versions of transformers save among a model's settings. */
static const char TOKEN_KEYS[] = "token use_auth_token auth_token hf_token hub_token";

static const char IDENTIFIER[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";

static const int64_t LARGEST_VOICES = 16 * BM_MIB, LARGEST_SEARCHED = 4 * BM_MIB;

typedef struct gathering {
    const bm_store *store;
    bm_names found;  /* in turn, each is searched for the names of more */
    bm_names strays; /* wanted, but links that are not followed */
    bm_names passed; /* in a folder that travels, but not wanted */
    bm_map top;      /* the top-level files and folders, so that few strings cost a look at the disk */
    bm_map seen;     /* files and folders that were dealt with, or are the store's own */
    const char *token_file, *token_key; /* where a hub token was met; NULL if nowhere */
    bm_arena arena;
} gathering;

bool bm_is_side_file(const char *name, int64_t size) {
    return bm_file_kind_of(name) >= BM_FILE_ABOUT && !(bm_starts_with(name, "voices.") && size > LARGEST_VOICES);
}

static bool may_exist(const gathering *g, const char *name) {
    return bm_map_get_prefix(&g->top, name, strcspn(name, "/")) >= 0 && bm_map_get(&g->seen, name) < 0 &&
           bm_path_is_contained(name) && !bm_is_hidden(name) && !strstr(name, "//") && !bm_ends_with(name, "/");
}

/* Gives a copy of the name. */
static const char *mark_seen(gathering *g, const char *name, bm_error *err) {
    const char *copy = bm_arena_copy(&g->arena, name, err);
    return copy && bm_map_put(&g->seen, copy, 0, err) ? copy : NULL;
}

/* Passes over a name that is no file's. `by_kind` says that nothing but its name speaks for it. */
static bool add(gathering *g, const char *name, bool by_kind, bm_error *err) {
    if (!may_exist(g, name) || !bm_store_has_file(g->store, name))
        return true;
    bm_input input = {0};
    bool ok = bm_input_open(&input, bm_store_place_of(g->store, name), name, err) &&
              (!bm_has_word(NEEDED_EXTENSIONS, bm_after_last(name, '.')) || bm_input_refuse_pointer(&input, err));
    if (ok && (!by_kind || bm_is_side_file(name, input.size)))
        ok = bm_names_add(bm_store_link_strays(g->store, name) ? &g->strays : &g->found, mark_seen(g, name, err), err);
    bm_input_close(&input);
    return ok;
}

/* ---- Folders ---- */

/* Appends the paths of the files that lie directly in a subfolder, if there is such a folder. */
static bool list_subfolder(gathering *g, const char *folder, bm_names *names, bm_error *err) {
    const bm_place *place = &g->store->place;
    for (size_t i = 0; !place->folder && i < place->repository->files.count; i++) {
        const char *name = place->repository->files.items[i].name;
        if (bm_path_within(name, folder) && strrchr(name, '/') == name + strlen(folder) &&
            !bm_names_add(names, name, err))
            return false;
    }
    const char *path = place->folder ? bm_path_join(&g->arena, place->folder, folder, err) : "";
    bool ok = path && (bm_path_kind_of(path) != BM_PATH_FOLDER || bm_list_folder(&g->arena, path, names, err));
    for (size_t i = 0; ok && place->folder && i < names->count; i++)
        ok = (names->items[i] = bm_path_join(&g->arena, folder, names->items[i], err)) != NULL;
    return ok;
}

static bool belongs_to_component(const char *name) {
    bm_file_kind kind = bm_file_kind_of(name);
    return kind == BM_FILE_UNKNOWN ? bm_has_word(NEEDED_EXTENSIONS, bm_after_last(name, '.')) : kind != BM_FILE_PRIVATE;
}

/* A folder that holds a component, such as a pooling layer or a second tokenizer. A name that may be one only by chance
 * is not `certain`, and its folder must then hold a config or a tokenizer. */
static bool add_folder(gathering *g, const char *folder, bool certain, bm_error *err) {
    if (!may_exist(g, folder) || bm_file_kind_of(folder) == BM_FILE_PRIVATE || bm_store_has_file(g->store, folder))
        return true;
    bm_names names = {0};
    bool ok = list_subfolder(g, folder, &names, err);
    for (size_t i = 0; ok && i < names.count; i++)
        certain |= bm_ends_with(names.items[i], "/config.json") || bm_file_kind_of(names.items[i]) == BM_FILE_LOADED;
    ok = ok && (!certain || mark_seen(g, folder, err));
    for (size_t i = 0; ok && certain && i < names.count; i++)
        ok = belongs_to_component(names.items[i]) ? add(g, names.items[i], false, err)
                                                  : bm_names_add(&g->passed, names.items[i], err);
    free(names.items);
    return ok;
}

/* ---- What files name ---- */

/* The output has its own file of such a name, or the name is that of the same weights in another form. */
static bool is_replaced(const char *name) {
    return !strchr(name, '/') &&
           (bm_is_manifest_file(name) || bm_is_output_weights(name) ||
            (bm_is_checkpoint_file(name) && (bm_starts_with(name, "model") || bm_starts_with(name, "pytorch_model") ||
                                             bm_starts_with(name, "consolidated"))));
}

static const char *without_dot(const char *name) {
    return bm_starts_with(name, "./") ? name + strlen("./") : name;
}

static bool add_named(gathering *g, const char *name, bm_error *err) {
    return !may_exist(g, name) || bm_file_kind_of(name) == BM_FILE_PRIVATE || is_replaced(name) || !strchr(name, '.') ||
           add(g, name, false, err);
}

/* `module` is as Python spells it in the file `from`. With no dot before it, it may as well be a library's, unless it
 * is `certain` to be the model's. */
static bool add_module(gathering *g, const char *from, const char *module, size_t length, bool certain, bm_error *err) {
    size_t dots = strspn(module, "."), folder = dots ? strlen(from) + 1 : 0;
    for (size_t up = 0; up < dots && folder; up++)
        for (folder--; folder && from[folder - 1] != '/';)
            folder--;
    bm_text path = {0};
    bm_text_append_bytes(&path, from, folder);
    for (const char *at = module + dots; at < module + length; at++)
        bm_text_append_bytes(&path, *at == '.' ? "/" : at, 1);
    size_t stem = path.length;
    static const char *const ENDINGS[] = {".py", "/__init__.py"};
    bool ok = true;
    for (size_t i = 0; ok && i < BM_COUNT(ENDINGS); i++) {
        path.length = stem;
        bm_text_append(&path, ENDINGS[i]);
        ok = bm_text_check(&path, err) &&
             (certain || dots ? add(g, path.data, false, err) : add_named(g, path.data, err));
    }
    bm_text_free(&path);
    return ok;
}

/* "import a, b.c" or "from .a import b, c", where b and c may be modules too. The line is cut up. */
static bool add_imports(gathering *g, const char *from, char *line, bm_error *err) {
    line += strspn(line, " \t");
    bool has_package = bm_starts_with(line, "from "), ok = true;
    if (!has_package && !bm_starts_with(line, "import "))
        return true;
    line[strcspn(line, "#")] = '\0';
    const char *package = "";
    bm_text module = {0};
    for (char *word = strchr(line, ' '); ok && *(word += strcspn(word, IDENTIFIER));) {
        char *end = word + strspn(word, IDENTIFIER), *next = end + (*end != '\0');
        *end = '\0';
        const char *joint = *package && !bm_ends_with(package, ".") ? "." : "";
        bm_text_clear(&module);
        bm_text_format(&module, "%s%s%s", package, joint, word);
        ok = bm_text_check(&module, err) && add_module(g, from, module.data, module.length, false, err);
        package = has_package && !*package ? word : package;
        word = next;
    }
    bm_text_free(&module);
    return ok;
}

/* Code names modules, and files in quotes. A card names pictures. */
static bool search_text(gathering *g, const char *name, char *text, bm_error *err) {
    bool is_code = bm_ends_with(name, ".py"), ok = true;
    for (char *line; ok && (line = strsep(&text, "\n"));) {
        char *rest = line, *piece = strsep(&rest, is_code ? "\"'" : "\"'() ");
        ok = !is_code || add_imports(g, name, piece, err);
        while (ok && (piece = strsep(&rest, is_code ? "\"'" : "\"'() ")))
            if (is_code || bm_has_word(PICTURE_EXTENSIONS, bm_after_last(piece, '.')))
                ok = add_named(g, without_dot(piece), err);
    }
    return ok;
}

/* `text` is the string under `key`. In "auto_map" it is "module.Class", or "owner/name--module.Class" for code that is
 * in another repository, and so is not found. */
static bool follow_string(gathering *g, const char *file, const char *key, const char *text, bm_error *err) {
    const char *dot = strrchr(text, '.'), *name = without_dot(text);
    if (bm_starts_with(text, "hf_") && bm_has_word(TOKEN_KEYS, key)) {
        g->token_file = file;
        return (g->token_key = bm_arena_copy(&g->arena, key, err)) != NULL;
    }
    if (bm_equal(key, "auto_map"))
        return !dot || strchr(text, '/') || add_module(g, "", text, (size_t)(dot - text), true, err);
    if (bm_ends_with(key, "_name_or_path")) /* where the model once came from */
        return true;
    return add_folder(g, name, bm_equal(file, "modules.json") && bm_equal(key, "path"), err) &&
           ((bm_is_checkpoint_file(name) && !strchr(name, '/')) || add_named(g, name, err));
}

static bool search_json(gathering *g, const char *file, const char *key, const bm_json *value, bm_error *err) {
    if (bm_json_string(value))
        return follow_string(g, file, key, bm_json_string(value), err);
    bool ok = true, keys_are_folders = bm_equal(file, "router_config.json") && bm_equal(key, "types");
    for (size_t i = 0; ok && bm_json_type_of(value) == BM_JSON_ARRAY && i < bm_json_count(value); i++)
        ok = search_json(g, file, key, bm_json_at(value, i), err);
    for (bm_json_member m = bm_json_first(value); ok && m.key; m = bm_json_next(m))
        ok = keys_are_folders ? add_folder(g, m.key, true, err)
                              : search_json(g, file, bm_equal(key, "auto_map") ? key : m.key, m.value, err);
    return ok;
}

/* These files are copied as bytes, so one that does not decode or parse only names nothing. */
static bool search(gathering *g, const char *name, bm_error *err) {
    bool is_json = !strchr(name, '/') && (bm_ends_with(name, "_config.json") || bm_equal(name, "modules.json"));
    if (!is_json && !bm_ends_with(name, ".py") && !bm_equal(name, "README.md"))
        return true;
    bm_text text = {0};
    bm_json *json = NULL;
    bool read = bm_store_load_text(g->store, name, is_json ? BM_JSON_MAX_BYTES : LARGEST_SEARCHED, &text, err) &&
                (!is_json || (json = bm_json_parse(bm_text_string(&text), text.length, name, err)));
    bool ok = !read     ? err->status == BITMILL_ERROR_INPUT
              : is_json ? search_json(g, name, "", json, err)
                        : search_text(g, name, text.data, err);
    bm_json_free(json);
    bm_text_free(&text);
    return ok;
}

/* ---- The whole ---- */

static bool index_names(bm_map *map, const bm_names *names, bm_error *err) {
    for (size_t i = 0; i < names->count; i++)
        if (!bm_map_put(map, names->items[i], 0, err))
            return false;
    return true;
}

static bool gather(gathering *g, bm_error *err) {
    const bm_store *store = g->store;
    const bm_place *place = &store->place;
    if (place->only && !store->config)
        return true;
    bm_names names = {0};
    bool ok = bm_store_list_files(store, &names, err) && index_names(&g->top, &names, err) &&
              index_names(&g->top, &place->folders, err) &&
              (!store->container->manifest || mark_seen(g, store->container->manifest, err));
    for (size_t i = 0; ok && i < store->files.count; i++)
        ok = mark_seen(g, store->files.items[i].name, err) != NULL;
    for (size_t i = 0; ok && i < names.count; i++)
        ok = !bm_is_side_file(names.items[i], 0) || add(g, names.items[i], true, err);
    free(names.items);
    for (size_t i = 0; i < place->folders.count; i++)
        for (size_t k = 0; ok && k < BM_COUNT(KNOWN_FOLDERS); k++)
            ok = !bm_glob_match(KNOWN_FOLDERS[k], place->folders.items[i]) ||
                 add_folder(g, place->folders.items[i], true, err);
    ok = ok && search_json(g, "config.json", "", store->config, err);
    for (size_t i = 0; ok && i < g->found.count; i++)
        ok = search(g, g->found.items[i], err);
    return ok;
}

static void release(gathering *g) {
    free(g->found.items);
    free(g->strays.items);
    free(g->passed.items);
    bm_map_free(&g->top);
    bm_map_free(&g->seen);
    bm_arena_free(&g->arena);
}

bool bm_store_side_files(const bm_store *store, bm_arena *arena, bm_names *names, bm_error *err) {
    gathering g = {.store = store};
    bool ok = bm_snapshot_require_side_files(store, err) && gather(&g, err);
    for (size_t i = 0; ok && i < g.found.count; i++)
        ok = bm_names_add(names, bm_arena_copy(arena, g.found.items[i], err), err);
    release(&g);
    return ok;
}

typedef struct listing {
    bm_text text;
    size_t unnamed;
} listing;

static void mention(listing *list, const char *name, const char *suffix) {
    enum { LONGEST = 1500 };
    if (list->text.length < LONGEST)
        bm_text_format(&list->text, "%s%s%s", list->text.length ? ", " : "", name, suffix);
    else
        list->unnamed++;
}

static bool list_left_behind(gathering *g, listing *list, bm_error *err) {
    const bm_place *place = &g->store->place;
    for (size_t i = 0; i < g->found.count; i++) {
        const char *name = g->found.items[i];
        const char *folder = bm_arena_copy_prefix(&g->arena, name, strcspn(name, "/"), err);
        if (!folder || !bm_map_put(&g->seen, folder, 0, err))
            return false;
    }
    for (size_t i = 0; i < place->folders.count; i++)
        if (bm_map_get(&g->seen, place->folders.items[i]) < 0 &&
            !bm_has_word(UNMISSED_FOLDERS, place->folders.items[i]))
            mention(list, place->folders.items[i], "/");
    for (size_t i = 0; i < place->names.count; i++)
        if (bm_map_get(&g->seen, place->names.items[i]) < 0 && !bm_is_manifest_file(place->names.items[i]))
            mention(list, place->names.items[i], "");
    for (size_t i = 0; i < g->passed.count; i++)
        mention(list, g->passed.items[i], "");
    for (size_t i = 0; i < g->strays.count; i++)
        mention(list, g->strays.items[i], " (a link that leads out of the model)");
    if (list->unnamed)
        bm_text_format(&list->text, " and %zu more", list->unnamed);
    return bm_text_check(&list->text, err);
}

static bool refuse_strays(const gathering *g, bm_observer *observer, bm_error *err) {
    static const char ADVICE[] = "is a link to a file that is not plainly a model's, and could be private; if it is "
                                 "meant for the output, put a copy in the link's place";
    const bm_store *store = g->store;
    if (store->config && !bm_json_has(store->config, "model_type") && !bm_json_has(store->config, "architectures") &&
        bm_store_link_strays(store, "config.json"))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: config.json %s", store->place.label, ADVICE);
    for (size_t i = 0; i < g->strays.count; i++) {
        const char *name = g->strays.items[i];
        bool needed =
            bm_file_kind_of(name) != BM_FILE_ABOUT && !bm_has_word(PICTURE_EXTENSIONS, bm_after_last(name, '.'));
        if (needed && !bm_unsound(observer, err, BITMILL_ERROR_INPUT, "%s: the output would lack %s, which %s",
                                  store->place.label, name, ADVICE))
            return false;
    }
    return true;
}

static bool refuse_token(const gathering *g, bm_error *err) {
    return !g->token_file ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: %s holds a hub token under \"%s\", which the output would publish; remove that key, in a copy "
                   "of the model if need be",
                   g->store->place.label, g->token_file, g->token_key);
}

static bool add_supplied(gathering *g, const bm_names *supplied, bm_error *err) {
    size_t kept = 0;
    for (size_t i = 0; i < g->strays.count; i++)
        if (!bm_names_has(supplied, g->strays.items[i]))
            g->strays.items[kept++] = g->strays.items[i];
    g->strays.count = kept;
    for (size_t i = 0; i < supplied->count; i++)
        if (!bm_names_add(&g->found, mark_seen(g, supplied->items[i], err), err))
            return false;
    return true;
}

bool bm_store_note_left_behind(const bm_store *store, const bm_names *supplied, bm_observer *observer, bm_error *err) {
    gathering g = {.store = store};
    listing left = {0};
    bool ok = bm_snapshot_require_side_files(store, err) && bm_snapshot_refuse_gaps(store, observer, err) &&
              gather(&g, err) && (!supplied || add_supplied(&g, supplied, err)) && refuse_token(&g, err) &&
              refuse_strays(&g, observer, err) && (!g.top.count || list_left_behind(&g, &left, err));
    if (ok && left.text.length)
        bm_note(observer, "not copied, since the model is not known to need them: %s", left.text.data);
    bm_text_free(&left.text);
    release(&g);
    return ok;
}
