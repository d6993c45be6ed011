#include "jobs/lone_file.h"

#include "base/sizes.h"
#include "jobs/paths.h"
#include "output/documents.h"
#include "output/folder.h"
#include "output/output.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* A job that was stopped after its last write has left all its work there, and no journal to say whose it is. */
static bool refuse_finished(const bm_call *call, bm_arena *arena, bm_error *err) {
    const char *index = bm_path_join(arena, call->output, BM_MODELFILE, err);
    return index && (call->options->force || bm_path_kind_of(index) != BM_PATH_FILE ||
                     bm_output_is_unfinished(call->output, NULL) ||
                     bm_fail(err, BITMILL_ERROR_INPUT,
                             "%s holds what an earlier run wrote to the end, and then did not move; check it and move "
                             "it out, or pass --force to start again",
                             call->output));
}

bool bm_lone_file_name(const bm_call *call, bm_plan_options *plan_options, bm_arena *arena, bm_error *err) {
    const char *name = bm_after_last(call->output, '/');
    return bm_format_of_file(call->output) != plan_options->format ||
           (plan_options->lone_file =
                bm_arena_copy_prefix(arena, name, strlen(name) - strlen(plan_options->format->container->ending), err));
}

bool bm_lone_file_begin(bm_call *call, bm_planning *planning, bm_arena *arena, bm_error *err) {
    bm_plan_options *plan_options = &planning->plan_options;
    const char *file = call->output, *name = bm_after_last(file, '/');
    if (bm_format_of_file(file) != plan_options->format)
        return true;
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < ' ')
            return bm_fail(err, BITMILL_ERROR_USAGE, "%s: a Modelfile cannot name this file; choose another name",
                           file);
    const char *parent = bm_path_parent(arena, file, err);
    call->lone_file = file;
    return parent && bm_lone_file_name(call, plan_options, arena, err) &&
           bm_call_check_outside(planning->source->store, file, err) && bm_make_folder(parent, err) &&
           bm_call_check_new_file(call, planning->source->store, file, err) &&
           (call->output = bm_arena_format(arena, err, "%s" BM_PARTIAL, file)) && refuse_finished(call, arena, err);
}

/* The path beside the lone file, spelt as that is. */
static const char *beside(const bm_call *call, const char *name, bm_arena *arena, bm_error *err) {
    const char *file = call->lone_file;
    return bm_arena_format(arena, err, "%.*s%s", (int)(bm_after_last(file, '/') - file), file, name);
}

static bool keeps_index(const bm_call *call) {
    bm_error ignored;
    return call->options->runtime && bm_runtime_needs_index(bm_runtime_find(call->options->runtime, &ignored));
}

static const char *index_path(const bm_call *call, bm_arena *arena, bm_error *err) {
    const char *file = call->lone_file;
    return bm_arena_format(arena, err, "%.*s" BM_MODELFILE, (int)(bm_after_last(file, '.') - file), file);
}

bool bm_lone_file_check(const bm_call *call, const bm_plan *plan, bm_error *err) {
    bm_arena arena = {0};
    bool ok = true;
    for (size_t i = 0; ok && call->lone_file && i < plan->files.count + keeps_index(call); i++) {
        const char *path = i < plan->files.count ? beside(call, plan->files.items[i].name, &arena, err)
                                                 : index_path(call, &arena, err);
        ok = path && bm_call_check_new_file(call, plan->source->store, path, err) &&
             bm_call_check_no_input(call, path, err);
    }
    bm_arena_free(&arena);
    return ok;
}

const char *bm_call_written(const bm_call *call) {
    const char *file = bm_json_get_string(call->result, "file");
    return file ? file : call->output;
}

/* `to` is NULL to remove it. */
static bool move(const bm_call *call, const char *name, const char *to, bm_arena *arena, bm_error *err) {
    const char *path = bm_path_join(arena, call->output, name, err);
    return path && (to ? rename(path, to) == 0 || bm_fail_system(err, errno, "cannot write %s", to)
                       : unlink(path) == 0 || errno == ENOENT || bm_fail_system(err, errno, "%s: cannot remove", path));
}

/* Loaders open the first split, so an older one goes before any other is replaced, and the new one comes last. */
static bool move_later_splits(const bm_call *call, const char *first, const char *target, bm_arena *arena,
                              bm_error *err) {
    bm_names names = {0};
    bool ok = bm_list_folder(arena, call->output, &names, err);
    for (size_t i = 0; ok && i < names.count; i++) {
        const char *name = names.items[i], *to = NULL;
        if (!bm_format_of_file(name) || bm_equal(name, first))
            continue;
        unlink(target);
        ok = (to = beside(call, name, arena, err)) && move(call, name, to, arena, err);
    }
    free(names.items);
    return ok;
}

bool bm_lone_file_finish(const bm_call *call, bm_error *err) {
    if (!call->lone_file || !bm_json_get_boolean(call->result, "complete", false))
        return true;
    bm_arena arena = {0};
    const char *first = bm_after_last(bm_call_written(call), '/'), *index = NULL;
    const char *parent = bm_path_parent(&arena, call->lone_file, err),
               *target = parent ? beside(call, first, &arena, err) : NULL;
    bool ok = target && (!keeps_index(call) || (index = index_path(call, &arena, err))) &&
              move_later_splits(call, first, target, &arena, err) && move(call, first, target, &arena, err) &&
              move(call, BM_CARD_FILE, NULL, &arena, err) && move(call, BM_MODELFILE, index, &arena, err);
    if (ok)
        rmdir(call->output); /* it stays if the user has put something there */
    ok = ok && bm_sync_folder(parent, err);
    bm_json_put_string(call->result, "file", target);
    bm_arena_free(&arena);
    return ok;
}
