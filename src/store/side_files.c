/* Which files travel with a model unchanged. */
#include "store/store.h"

#include "base/sizes.h"
#include "store/manifests.h"
#include "store/snapshot.h"

#include <stdlib.h>

static const char UNMISSED_FOLDERS[] = "optiq __pycache__";

static const char WEIGHT_EXTENSIONS[] = "safetensors gguf ggml h5 msgpack onnx onnx_data ot tflite mlmodel ckpt nemo "
                                        "keras pdparams llamafile";

/* These hold weights, but also small things that a model needs, such as a table of voices. */
static const char AMBIGUOUS_EXTENSIONS[] = "bin pt pth npz pkl data";
static const char *const WEIGHT_WORDS[] = {"model", "weights", "consolidated", "checkpoint", "optimizer"};
static const int64_t LARGEST_AMBIGUOUS = 16 * BM_MIB;

/* A runtime reads these, so a Git LFS pointer in place of one would break the output. */
static const char NEEDED_EXTENSIONS[] = "json jinja model tiktoken txt py";

static const char *const CODE_CONFIGS[] = {"config.json", "tokenizer_config.json", "preprocessor_config.json",
                                           "processor_config.json"};

bool bm_is_checkpoint_file(const char *name) {
    const char *extension = bm_after_last(name, '.');
    for (size_t i = 0; i < BM_COUNT(WEIGHT_WORDS); i++)
        if (bm_has_word(AMBIGUOUS_EXTENSIONS, extension) && strstr(name, WEIGHT_WORDS[i]))
            return true;
    for (const bm_manifest_file *file = BM_MANIFEST_FILES; file->name; file++)
        if (bm_equal(name, file->name))
            return true;
    return bm_has_word(WEIGHT_EXTENSIONS, extension) || bm_ends_with(name, ".index.json") ||
           bm_equal(name, "config.json");
}

static bool is_own_file(const bm_store *store, const char *name) {
    for (size_t i = 0; i < store->files.count; i++)
        if (bm_equal(store->files.items[i].name, name))
            return true;
    return bm_equal(name, BM_UNFINISHED_FILE) || (store->container == BM_ALIGNED && bm_equal(name, "manifest.json"));
}

/* What a download, a backup or a killed run leaves beside weights. The output's own drafts are named so too. */
static bool is_leftover(const char *name) {
    return strstr(name, ".safetensors.") || bm_ends_with(name, ".partial");
}

static bool may_travel(const char *name) {
    return !bm_is_checkpoint_file(name) && !is_leftover(name);
}

static bool is_too_large(const char *name, int64_t size) {
    return size > LARGEST_AMBIGUOUS && bm_has_word(AMBIGUOUS_EXTENSIONS, bm_after_last(name, '.'));
}

bool bm_is_side_file(const char *name, int64_t size) {
    return may_travel(name) && !is_too_large(name, size);
}

static bool add(const bm_store *store, const char *name, bm_arena *arena, bm_names *names, bm_error *err) {
    if (bm_names_has(names, name))
        return true;
    const char *extension = bm_after_last(name, '.');
    bm_input input = {0};
    bool ok = bm_input_open(&input, &store->place, name, err) &&
              (!bm_has_word(NEEDED_EXTENSIONS, extension) || bm_input_refuse_pointer(&input, err));
    ok = ok && (is_too_large(name, input.size) || bm_names_add(names, bm_arena_copy(arena, name, err), err));
    bm_input_close(&input);
    return ok;
}

/* `reference` is "module.Class", "folder.module.Class", or a list of those. "owner/name--module.Class" is code in
 * another repository, and like anything else that is not here, is passed over. */
static bool add_code(const bm_store *store, const bm_json *reference, bm_arena *arena, bm_names *names, bm_error *err) {
    for (size_t i = 0; bm_json_type_of(reference) == BM_JSON_ARRAY && i < bm_json_count(reference); i++)
        if (!add_code(store, bm_json_at(reference, i), arena, names, err))
            return false;
    const char *text = bm_json_string(reference), *dot = text ? strrchr(text, '.') : NULL;
    if (!dot || dot - text > BM_MAX_NAME_BYTES)
        return true;
    char *name = bm_arena_format(arena, err, "%.*s.py", (int)(dot - text), text);
    for (ptrdiff_t i = 0; name && i < dot - text; i++)
        if (name[i] == '.')
            name[i] = '/';
    return name && (!bm_store_has_file(store, name) || add(store, name, arena, names, err));
}

static bool add_mapped_code(const bm_store *store, const char *config, bm_arena *arena, bm_names *names,
                            bm_error *err) {
    bm_json *json = NULL;
    /* These files are copied as bytes, so one that does not parse only names no code. */
    bool ok = bm_store_load_json(store, config, &json, err) || err->status == BITMILL_ERROR_INPUT;
    const bm_json *map = bm_json_get(json, "auto_map");
    ok = ok && add_code(store, map, arena, names, err);
    for (bm_json_member m = bm_json_first(map); ok && m.key; m = bm_json_next(m))
        ok = add_code(store, m.value, arena, names, err);
    bm_json_free(json);
    return ok;
}

static bool list(const bm_store *store, bm_arena *arena, bm_names *names, bm_error *err) {
    const bm_place *place = &store->place;
    if (place->only && !store->config)
        return true;
    for (size_t i = 0; i < place->names.count; i++) {
        const char *name = place->names.items[i];
        if (may_travel(name) && !is_own_file(store, name) && !add(store, name, arena, names, err))
            return false;
    }
    for (size_t i = 0; i < BM_COUNT(CODE_CONFIGS); i++)
        if (!add_mapped_code(store, CODE_CONFIGS[i], arena, names, err))
            return false;
    return true;
}

bool bm_store_side_files(const bm_store *store, bm_arena *arena, bm_names *names, bm_error *err) {
    return bm_snapshot_require_side_files(store, err) && list(store, arena, names, err);
}

static bool is_missed_folder(const char *folder, const bm_names *side_files) {
    for (size_t i = 0; i < side_files->count; i++)
        if (bm_path_within(side_files->items[i], folder))
            return false;
    return *folder != '.' && !bm_has_word(UNMISSED_FOLDERS, folder);
}

bool bm_store_note_left_behind(const bm_store *store, bm_observer *observer, bm_error *err) {
    const bm_place *place = &store->place;
    if (place->only && !store->config)
        return true;
    bm_arena arena = {0};
    bm_names side_files = {0};
    bm_text left = {0};
    bool ok = list(store, &arena, &side_files, err);
    for (size_t i = 0; i < place->folders.count; i++)
        if (is_missed_folder(place->folders.items[i], &side_files))
            bm_text_format(&left, ", %s/", place->folders.items[i]);
    for (size_t i = 0; i < place->names.count; i++) {
        const char *name = place->names.items[i];
        if (may_travel(name) && !is_own_file(store, name) && !bm_names_has(&side_files, name))
            bm_text_format(&left, ", %s", name);
    }
    ok = ok && bm_text_check(&left, err);
    if (ok && left.length)
        bm_note(observer, "not copied, so copy them yourself if the model needs them: %s", left.data + strlen(", "));
    bm_text_free(&left);
    free(side_files.items);
    bm_arena_free(&arena);
    return ok;
}
