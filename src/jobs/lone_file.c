#include "jobs/lone_file.h"

#include "base/sizes.h"
#include "jobs/paths.h"
#include "output/documents.h"
#include "output/folder.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

bool bm_lone_file_begin(bm_call *call, bm_planning *planning, bm_arena *arena, bm_error *err) {
    bm_plan_options *plan_options = &planning->plan_options;
    const char *file = call->output;
    if (bm_format_of_file(file) != plan_options->format)
        return true;
    if (plan_options->shard_size || bm_equal(call->options->runtime, "ollama"))
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s is one file, and %s needs several; give -o a folder", file,
                       plan_options->shard_size ? "--shard-size" : "--runtime ollama, with its Modelfile,");
    const char *parent = bm_path_parent(arena, file, err);
    plan_options->lone_file = true;
    call->lone_file = file;
    return parent && bm_call_check_outside(planning->source->store, file, err) && bm_make_folder(parent, err) &&
           bm_call_check_new_file(call, planning->source->store, file, err) &&
           (call->output = bm_arena_format(arena, err, "%s" BM_PARTIAL, file));
}

const char *bm_call_written(const bm_call *call) {
    const char *file = bm_json_get_string(call->result, "file");
    return file ? file : call->output;
}

bool bm_lone_file_finish(const bm_call *call, bm_error *err) {
    static const char *const BESIDE[] = {BM_MODELFILE, BM_CARD_FILE};
    if (!call->lone_file || !bm_json_get_boolean(call->result, "complete", false))
        return true;
    bm_arena arena = {0};
    const char *parent = bm_path_parent(&arena, call->lone_file, err);
    bool ok = parent && (rename(bm_call_written(call), call->lone_file) == 0 ||
                         bm_fail_system(err, errno, "cannot write %s", call->lone_file));
    for (size_t i = 0; ok && i < BM_COUNT(BESIDE); i++) {
        const char *path = bm_path_join(&arena, call->output, BESIDE[i], err);
        ok = path && (unlink(path) == 0 || errno == ENOENT || bm_fail_system(err, errno, "%s: cannot remove", path));
    }
    if (ok)
        rmdir(call->output); /* it stays if the user has put something there */
    ok = ok && bm_sync_folder(parent, err);
    bm_json_put_string(call->result, "file", call->lone_file);
    bm_arena_free(&arena);
    return ok;
}
