#include "output/older.h"

#include "base/pattern.h"
#include "base/sizes.h"
#include "output/folder.h"
#include "store/file_kinds.h"
#include "store/index.h"
#include "store/safetensors.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* config.json has the second name while the rest of its model is removed. */
static const char CONFIG[] = "config.json", RETIRED_CONFIG[] = "config.json" BM_PARTIAL;

/* Loaders look into these folders whatever the config says. */
static const char *const SEARCHED_FOLDERS[] = {"optiq", "additional_chat_templates"};

/* In the order of removal. The card and the weights go last, since they vouch for the side files, as a Modelfile does
 * for the weights. */
typedef enum role { MANIFEST, SIDE_FILE, CARD, WEIGHTS, MODELFILE, ROLE_COUNT, NO_ROLE = ROLE_COUNT } role;

typedef struct survey {
    const bm_intent *intent;
    bm_arena *arena;
    const char *folder; /* resolved */
    bm_names names;     /* of the entries that matter, whether or not they are there */
    bm_map listed;      /* the same */
    bm_map copied;      /* from a name to its place in the intent's list */
    bm_map inputs;      /* each input, and each link on the way to it */
    bm_index index;     /* the older model's; empty if there is none */
    bm_text modelfile;  /* the one that bitmill wrote there, which names the older model's files; or empty */
    bool has_model, has_our_card, aligned;
    /* bitmill writes side files after its weights and before config.json. In nanoseconds; without a bound, INT64_MAX.
     */
    int64_t weights_time, config_time;
} survey;

static const char *path_of(const survey *s, const char *name, bm_error *err) {
    return bm_path_join(s->arena, s->folder, name, err);
}

static int64_t time_of(const survey *s, const char *name) {
    static const int64_t MOST_SECONDS = INT64_C(1) << 33; /* so that no date overflows */
    bm_error ignored;
    const char *path = path_of(s, name, &ignored);
    struct stat status;
    return path && stat(path, &status) == 0
               ? (int64_t)status.st_mtim.tv_sec % MOST_SECONDS * 1000000000 + status.st_mtim.tv_nsec
               : INT64_MAX;
}

/* ---- What is there ---- */

static bool holds(const survey *s, const char *name) {
    return bm_map_get(&s->listed, name) >= 0;
}

static bool list_name(survey *s, const char *name, bm_error *err) {
    return name && (holds(s, name) || (bm_map_put(&s->listed, name, 0, err) && bm_names_add(&s->names, name, err)));
}

static bool list_folder(survey *s, const char *subfolder, bm_error *err) {
    const char *path = path_of(s, subfolder, err);
    struct stat status;
    bm_names names = {0};
    bool ok =
        path && (lstat(path, &status) != 0 || !S_ISDIR(status.st_mode) || bm_list_folder(s->arena, path, &names, err));
    for (size_t i = 0; ok && i < names.count; i++)
        ok = list_name(s, *subfolder ? bm_path_join(s->arena, subfolder, names.items[i], err) : names.items[i], err);
    free(names.items);
    return ok;
}

static bool is_planned(const survey *s, const char *name) {
    for (size_t i = 0; s->intent->named && i < s->intent->named->count; i++)
        if (bm_equal(s->intent->named->items[i].name, name))
            return true;
    return false;
}

static bool is_weights(const survey *s, const char *name) {
    if (bm_format_of_file(name)) /* a journal shows that the job has cleared its way */
        return strstr(bm_text_string(&s->modelfile), bm_name_of("\nFROM ./%s\n", name).text) ||
               (s->intent->resumes && is_planned(s, name));
    return (bm_is_output_weights(name) && (s->aligned || !bm_equal(name, "weights.bin"))) ||
           (bm_ends_with(name, ".safetensors") && bm_map_get(&s->index.first_tensor, name) >= 0);
}

/* Whether the file's first bytes hold the mark. */
static bool bears(const survey *s, const char *name, const char *mark) {
    bm_error ignored;
    bm_file file = {0};
    const char *path = path_of(s, name, &ignored);
    if (!path || !bm_file_open(&file, path, &ignored))
        return false;
    int64_t bytes = bm_min(file.size, 2 * BM_MIB);
    char *text = bm_allocate_zeroed(bytes + 1, 1, &ignored);
    bool found = text && bm_file_read(&file, 0, text, bytes, &ignored) && strstr(text, mark);
    bm_file_close(&file);
    free(text);
    return found;
}

/* Only if there are weights that their names do not account for, since an index can be large. */
static void load_index(survey *s) {
    bool wanted = false;
    for (size_t i = 0; i < s->names.count; i++)
        wanted |= bm_ends_with(s->names.items[i], ".safetensors") && !bm_is_output_weights(s->names.items[i]);
    bm_error unreadable; /* such an index names nothing */
    if (wanted && holds(s, BM_SAFETENSORS_INDEX))
        bm_index_load(&s->index, &(bm_place){.label = s->folder, .folder = s->folder}, BM_SAFETENSORS_INDEX,
                      &unreadable);
}

static bool look(survey *s, bm_error *err) {
    bool ok = list_folder(s, "", err);
    for (size_t i = 0; ok && i < BM_COUNT(SEARCHED_FOLDERS); i++)
        ok = list_folder(s, SEARCHED_FOLDERS[i], err);
    load_index(s);
    bm_error unreadable; /* such a file names nothing */
    const char *modelfile = bears(s, BM_MODELFILE, BM_MODELFILE_MARK) ? path_of(s, BM_MODELFILE, &unreadable) : NULL;
    if (modelfile && !bm_read_file(modelfile, 2 * BM_MIB, &s->modelfile, &unreadable))
        bm_text_clear(&s->modelfile);
    bool retired = holds(s, RETIRED_CONFIG);
    s->aligned = (s->intent->resumes && s->intent->aligned) || bears(s, "manifest.json", "\"quantizedLinears\"");
    s->has_model = s->intent->begun || retired || s->modelfile.length || holds(s, BM_SAFETENSORS_INDEX);
    s->has_our_card = bears(s, BM_CARD_FILE, BM_CARD_OPENING);
    /* A job that was completing the folder when it stopped may have written its card again, after its config. */
    s->config_time = s->intent->begun ? INT64_MAX
                                      : time_of(s, holds(s, CONFIG)      ? CONFIG
                                                   : s->modelfile.length ? BM_MODELFILE
                                                                         : RETIRED_CONFIG);
    s->weights_time = INT64_MAX;
    for (size_t i = 0; i < s->names.count; i++) {
        if (is_weights(s, s->names.items[i])) {
            s->has_model = true;
            s->weights_time = bm_min(s->weights_time, time_of(s, s->names.items[i]));
        }
    }
    for (size_t i = 0; ok && i < s->intent->copied->count; i++) {
        const char *name = s->intent->copied->items[i].name;
        ok = bm_map_put(&s->copied, name, (int64_t)i, err) && list_name(s, name, err);
    }
    return ok && list_name(s, "optiq/metadata.json", err);
}

/* ---- The job's inputs ---- */

static bool add_input(survey *s, const char *path, bm_error *err) {
    enum { MOST_LINKS = 40 };
    char target[4096];
    for (int links = 0; path && links < MOST_LINKS; links++) {
        bm_error unresolved; /* whoever reads the path reports that */
        const char *parent = bm_path_parent(s->arena, path, &unresolved);
        parent = parent ? bm_path_resolve(s->arena, parent, &unresolved) : NULL;
        if (!parent)
            return true;
        const char *entry = bm_path_join(s->arena, parent, bm_after_last(path, '/'), err);
        if (!entry || !bm_map_put(&s->inputs, entry, 0, err))
            return false;
        ssize_t length = readlink(entry, target, sizeof target - 1);
        if (length < 0)
            return true;
        target[length] = '\0';
        path = *target == '/' ? bm_arena_copy(s->arena, target, err) : bm_path_join(s->arena, parent, target, err);
    }
    return path != NULL;
}

static bool add_inputs(survey *s, bm_error *err) {
    const bm_intent *intent = s->intent;
    bool ok = true;
    for (size_t i = 0; ok && intent->inputs && i < intent->inputs->count; i++)
        ok = add_input(s, intent->inputs->items[i], err);
    for (size_t i = 0; ok && i < intent->copied->count; i++) {
        const bm_side_file *file = &intent->copied->items[i];
        ok = !file->place->folder || add_input(s, bm_path_join(s->arena, file->place->folder, file->name, err), err);
    }
    return ok;
}

/* ---- Whose each file is ---- */

/* The role that its name alone gives a file in a model's folder. */
static role role_by_name(const survey *s, const char *name) {
    if (is_weights(s, name))
        return WEIGHTS;
    if (bm_equal(name, BM_MODELFILE))
        return s->modelfile.length ? MODELFILE : NO_ROLE;
    if (bm_equal(name, "manifest.json"))
        return s->aligned ? MANIFEST : NO_ROLE;
    if (bm_is_manifest_file(name))
        return !bm_ends_with(name, ".index.json") || bm_equal(name, BM_SAFETENSORS_INDEX) ? MANIFEST : NO_ROLE;
    bool loaded = strchr(name, '/') ? bm_glob_match("additional_chat_templates/*.jinja", name)
                                    : bm_file_kind_of(name) == BM_FILE_LOADED;
    return loaded ? SIDE_FILE : NO_ROLE;
}

/* Whether the output may have a file of this name. */
static bool is_taken(const survey *s, const char *name) {
    return bm_map_get(&s->copied, name) >= 0 || bm_equal(name, BM_CARD_FILE) || bm_is_output_weights(name) ||
           is_planned(s, name) || (s->intent->named && bm_equal(name, BM_MODELFILE)) ||
           (bm_equal(name, "manifest.json") && s->intent->aligned) || role_by_name(s, name) == MANIFEST;
}

static bool is_draft(const survey *s, const char *name) {
    bm_name stem = bm_name_of("%.*s", (int)(strlen(name) - strlen(BM_PARTIAL)), name);
    return bm_ends_with(name, BM_PARTIAL) &&
           (is_taken(s, stem.text) || role_by_name(s, stem.text) != NO_ROLE ||
            (s->intent->begun && (bm_equal(stem.text, "manifest.json") || bm_format_of_file(stem.text))));
}

/* A file that could be anyone's is the older model's if bitmill wrote it there, and nobody has changed it since. */
static bool was_written_with_model(const survey *s, const char *name) {
    int64_t time = time_of(s, name);
    bool completed = s->config_time != INT64_MAX;
    if (!s->has_model || !s->has_our_card || time > s->config_time)
        return false;
    return bm_equal(name, BM_CARD_FILE) ||
           (completed && time >= s->weights_time &&
            (bm_map_get(&s->copied, name) >= 0 || bm_file_kind_of(name) >= BM_FILE_ABOUT));
}

static bool equals_its_copy(const survey *s, const char *name, bool *equal, bm_error *err) {
    int64_t place = bm_map_get(&s->copied, name);
    bm_input there = {0}, copy = {0};
    bm_error unreadable;
    bool ok = place < 0 ||
              !bm_input_open(&there, &(bm_place){.label = s->folder, .folder = s->folder}, name, &unreadable) ||
              (bm_input_open(&copy, s->intent->copied->items[place].place, name, err) &&
               bm_inputs_compare(&there, &copy, equal, err));
    bm_input_close(&there);
    bm_input_close(&copy);
    return ok;
}

static bool refuse(const survey *s, const char *name, const char *cause, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s holds %s, which %s; move it away, or choose another folder",
                   s->intent->folder, name, cause);
}

/* Gives NO_ROLE for a file that stays. */
static bool judge(const survey *s, const char *name, role *found, bm_error *err) {
    role named = role_by_name(s, name);
    bool equal = false, spared = s->intent->resumes && named == SIDE_FILE;
    *found = is_draft(s, name)                             ? SIDE_FILE
             : s->has_model && named != NO_ROLE && !spared ? named
             : !was_written_with_model(s, name)            ? NO_ROLE
             : bm_equal(name, BM_CARD_FILE)                ? CARD
                                                           : SIDE_FILE;
    if (*found != NO_ROLE)
        return true;
    if (bm_glob_match("model*.safetensors", name) || bm_equal(name, "adapter_config.json"))
        return refuse(s, name, "is no part of an older model, and which loaders would take for part of this one", err);
    if (!is_taken(s, name) || (bm_equal(name, "weights.bin") && !s->intent->aligned))
        return true;
    *found = SIDE_FILE;
    return equals_its_copy(s, name, &equal, err) &&
           (equal ||
            refuse(s, name, "the output would replace, and which is not known to be an older model's, unchanged", err));
}

/* A write into a subfolder must not follow a link to somewhere else. */
static bool check_subfolder(const survey *s, const char *name, const char *path, bm_error *err) {
    const char *parent = bm_path_parent(s->arena, path, err);
    bm_error unresolved;
    if (!parent)
        return false;
    bool plain =
        bm_equal(parent, bm_path_resolve(s->arena, parent, &unresolved)) && bm_path_kind_of(parent) != BM_PATH_FILE;
    return plain || refuse(s, bm_name_of("%.*s", (int)(bm_after_last(name, '/') - name - 1), name).text,
                           "is a link or a file, where the output may need a folder", err);
}

static bool sort_out(const survey *s, const char *name, bm_names by_role[ROLE_COUNT], int64_t *bytes, bm_error *err) {
    const char *path = path_of(s, name, err);
    struct stat status;
    role found = NO_ROLE;
    if (!path || (strchr(name, '/') && is_taken(s, name) && !check_subfolder(s, name, path, err)))
        return false;
    if (lstat(path, &status) != 0)
        return true;
    if (S_ISDIR(status.st_mode))
        return !is_taken(s, name) || refuse(s, name, "is a folder, where the output needs a file", err);
    if (!judge(s, name, &found, err))
        return false;
    if (found == NO_ROLE)
        return true;
    if (bm_map_get(&s->inputs, path) >= 0)
        return refuse(s, name, "this command reads, and would replace", err);
    *bytes += status.st_nlink == 1 ? (int64_t)status.st_blocks * 512 : 0;
    return bm_equal(name, CONFIG) || bm_equal(name, RETIRED_CONFIG) || bm_names_add(&by_role[found], path, err);
}

bool bm_older_find(bm_older *older, const bm_intent *intent, bm_error *err) {
    survey s = {intent, &older->arena, .folder = bm_path_resolve(&older->arena, intent->folder, err)};
    bm_names by_role[ROLE_COUNT] = {{0}};
    bool ok = s.folder && look(&s, err) && add_inputs(&s, err);
    for (size_t i = 0; ok && i < s.names.count; i++)
        ok = sort_out(&s, s.names.items[i], by_role, &older->bytes, err);
    for (bm_names *paths = by_role; paths < by_role + ROLE_COUNT; paths++) {
        for (size_t i = 0; ok && i < paths->count; i++)
            ok = bm_names_add(&older->paths, paths->items[i], err);
        free(paths->items);
    }
    free(s.names.items);
    bm_map_free(&s.listed);
    bm_map_free(&s.copied);
    bm_map_free(&s.inputs);
    bm_index_free(&s.index);
    bm_text_free(&s.modelfile);
    return ok && bm_shortage_check(err);
}

static bool remove_file(const char *path, bm_error *err) {
    return unlink(path) == 0 || errno == ENOENT || bm_fail_system(err, errno, "%s: cannot remove", path);
}

bool bm_older_remove(bm_older *older, const char *folder, bm_error *err) {
    const char *config = bm_path_join(&older->arena, folder, CONFIG, err);
    const char *retired = config ? bm_path_join(&older->arena, folder, RETIRED_CONFIG, err) : NULL;
    struct stat status;
    bool ok = retired && (lstat(config, &status) != 0 || rename(config, retired) == 0 ||
                          bm_fail_system(err, errno, "%s: cannot remove", config));
    for (size_t i = 0; ok && i < older->paths.count; i++)
        ok = remove_file(older->paths.items[i], err);
    return ok && remove_file(retired, err);
}

void bm_older_free(bm_older *older) {
    free(older->paths.items);
    bm_arena_free(&older->arena);
}
