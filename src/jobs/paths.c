#include "jobs/paths.h"

#include "base/sizes.h"
#include "store/file_kinds.h"
#include "store/overlay.h"
#include "text/files.h"

#include <stdlib.h>
#include <sys/stat.h>

/* A folder stands for its files, and a lone weight file for those of a model beside it too. */
static bool add_model(bm_names *inputs, const char *path, bm_arena *arena, bm_error *err) {
    bm_path_kind kind = path ? bm_path_kind_of(path) : BM_PATH_ABSENT;
    if (kind == BM_PATH_ABSENT)
        return true;
    const char *folder = kind == BM_PATH_FOLDER ? path : bm_path_parent(arena, path, err);
    const char *config = folder ? bm_path_join(arena, folder, "config.json", err) : NULL;
    bool ok = config && bm_names_add(inputs, path, err);
    bm_names names = {0};
    bm_error unreadable; /* opening the model reports that */
    if (ok &&
        (kind == BM_PATH_FOLDER || (bm_ends_with(path, ".safetensors") && bm_path_kind_of(config) == BM_PATH_FILE)))
        bm_list_folder(arena, folder, &names, &unreadable);
    for (size_t i = 0; ok && i < names.count; i++)
        if (kind == BM_PATH_FOLDER || bm_is_manifest_file(names.items[i]) ||
            bm_file_kind_of(names.items[i]) >= BM_FILE_ABOUT)
            ok = bm_names_add(inputs, bm_path_join(arena, folder, names.items[i], err), err);
    free(names.items);
    return ok;
}

/* Its config and tokenizer are read too, even if only its weights were named. */
static bool add_adapter(bm_names *inputs, const char *path, bm_arena *arena, bm_error *err) {
    if (path && bm_path_kind_of(path) == BM_PATH_FILE && !(path = bm_path_parent(arena, path, err)))
        return false;
    return add_model(inputs, path, arena, err);
}

static bool list_inputs(bm_call *call, bm_arena *arena, bm_error *err) {
    const bm_options *options = call->options;
    const char *files[] = {options->stats, options->measurements};
    bool ok = add_model(&call->inputs, options->source, arena, err) &&
              add_model(&call->inputs, options->recipe, arena, err) &&
              add_adapter(&call->inputs, options->adapter, arena, err);
    for (size_t i = 0; ok && i < call->model_count; i++)
        ok = add_model(&call->inputs, call->models[i], arena, err);
    for (size_t i = 0; ok && i < BM_COUNT(files); i++)
        ok = !files[i] || bm_names_add(&call->inputs, files[i], err);
    ok = ok && (!options->text || bm_list_text_files(options->text, arena, &call->inputs, err));
    for (size_t i = 0; ok && i < options->more_text.count; i++)
        ok = bm_list_text_files(options->more_text.items[i], arena, &call->inputs, err);
    for (size_t i = 0; ok && i < options->families.count; i++)
        ok = bm_names_add(&call->inputs, options->families.items[i], err);
    return ok;
}

/* Either may be yet to come. */
static bool is_same_file(const char *a, const char *b, bm_arena *arena) {
    struct stat first, second;
    bool exists = stat(a, &first) == 0;
    if (exists != (stat(b, &second) == 0))
        return false;
    bm_error unresolved; /* whoever opens the path reports that */
    return exists ? first.st_dev == second.st_dev && first.st_ino == second.st_ino
                  : bm_equal(bm_path_resolve(arena, a, &unresolved), bm_path_resolve(arena, b, &unresolved));
}

static bool check_apart(const char *option, const char *path, const char *other, bool is_input, bm_arena *arena,
                        bm_error *err) {
    return !path || !other || !is_same_file(path, other, arena) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s is also another file of this command, %s%s; choose another path for %s", path, other,
                   is_input ? ", which is an input and is never written to" : "", option);
}

bool bm_call_check_paths(bm_call *call, bm_arena *arena, bm_error *err) {
    const bm_options *options = call->options;
    if (!call->output && !options->report)
        return true;
    bool writes_folder = call->command->writes_model || options->fix;
    bool ok = list_inputs(call, arena, err) &&
              check_apart("--report", options->report, call->output, false, arena, err) &&
              check_apart("--measurements", options->measurements, call->output, false, arena, err);
    for (size_t i = 0; ok && i < call->inputs.count; i++)
        ok = check_apart("--report", options->report, call->inputs.items[i], true, arena, err) &&
             (writes_folder || check_apart("-o", call->output, call->inputs.items[i], true, arena, err));
    return ok;
}

bool bm_call_check_no_input(const bm_call *call, const char *path, bm_error *err) {
    bm_arena arena = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < call->inputs.count; i++)
        ok = check_apart("-o", path, call->inputs.items[i], true, &arena, err);
    bm_arena_free(&arena);
    return ok;
}

bool bm_call_check_outside(const bm_store *source, const char *path, bm_error *err) {
    if (source->overlay && !bm_call_check_outside(source->overlay->adapter, path, err))
        return false;
    const char *home = bm_place_home(&source->place);
    if (!home)
        return true;
    bm_arena arena = {0};
    const char *file = bm_path_resolve(&arena, path, err), *folder = file ? bm_path_resolve(&arena, home, err) : NULL;
    bool inside = folder && bm_path_within(file, folder) &&
                  (!source->place.only || source->place.repository ||
                   (!source->container->self_describing && bm_is_checkpoint_file(bm_after_last(file, '/'))));
    bm_names names = {0};
    bm_error unlisted; /* a job that copies them reports that */
    if (folder && !inside && source->place.folder && bm_path_kind_of(file) == BM_PATH_FILE)
        bm_store_side_files(source, &arena, &names, &unlisted);
    for (size_t i = 0; i < names.count; i++) {
        const char *side_file = bm_path_join(&arena, source->place.folder, names.items[i], &unlisted);
        inside |= side_file && is_same_file(file, side_file, &arena);
    }
    for (size_t i = 0; folder && source->place.folder && i < source->files.count; i++)
        inside |= is_same_file(file, source->files.items[i].path, &arena);
    free(names.items);
    bm_arena_free(&arena);
    return folder && (!inside || bm_fail(err, BITMILL_ERROR_INPUT,
                                         "%s lies in the source %s, which is never written to; choose another path",
                                         path, source->path));
}

bool bm_call_check_new_file(const bm_call *call, const bm_store *source, const char *path, bm_error *err) {
    if (!bm_call_check_outside(source, path, err))
        return false;
    bm_arena arena = {0};
    const char *file = bm_path_resolve(&arena, path, err), *parent = file ? bm_path_parent(&arena, file, err) : NULL;
    bool resolved = parent != NULL, housed = resolved && bm_path_kind_of(parent) == BM_PATH_FOLDER;
    bm_arena_free(&arena);
    if (!resolved)
        return false;
    bm_path_kind kind = bm_path_kind_of(path);
    if (!housed || (kind != BM_PATH_ABSENT && kind != BM_PATH_FILE))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s is not a regular file in a folder that exists; choose another path", path);
    return kind == BM_PATH_ABSENT || call->options->force ||
           bm_fail(err, BITMILL_ERROR_INPUT, "%s exists; pass --force to replace it", path);
}
