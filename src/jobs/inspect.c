#include "report/inspect.h"
#include "jobs/job.h"
#include "plan/options.h"

#include <stdlib.h>

/* A download of a model's small files, and not one whose weights are damaged or unfinished. */
static bool holds_no_weights(const char *path) {
    bm_arena arena = {0};
    bm_names names = {0};
    bm_error ignored;
    bool none = bm_list_folder(&arena, path, &names, &ignored);
    for (size_t i = 0; none && i < names.count; i++)
        none = bm_ends_with(names.items[i], ".json") ||
               !(bm_is_checkpoint_file(names.items[i]) || bm_equal(names.items[i], BM_UNFINISHED_FILE));
    free(names.items);
    bm_arena_free(&arena);
    return none;
}

static bool inspect_recipe(bm_call *call, bm_error *err) {
    if (call->options->adapter)
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s is a recipe, and --adapter needs a model", call->models[0]);
    bm_plan_options recipe = {0};
    bool ok = bm_plan_options_read_recipe(&recipe, call->models[0], NULL, err);
    if (ok)
        bm_report_recipe(&recipe, call->result);
    bm_plan_options_free(&recipe);
    return ok;
}

static bool run(bm_call *call, bm_error *err) {
    const char *path = call->models[0];
    if (bm_is_recipe_file(path))
        return inspect_recipe(call, err);
    bm_source *source = bm_call_open(call, path, call->options->adapter, err);
    bm_error ignored;
    if (!source && holds_no_weights(path) && inspect_recipe(call, &ignored)) {
        bm_warn(call->machine.observer, "%s holds no weights, so it is read as a recipe", path);
        return true;
    }
    bool ok = source && bm_report_source(source, call->result, err);
    bm_source_close(source);
    return ok;
}

bitmill_status bitmill_inspect(bitmill_job *job, const char *model) {
    static const bm_command INSPECT = {.name = "inspect", .run = run, .summarise = bm_summarise_inspection};
    return bm_job_run(job, &INSPECT, &model, 1, NULL);
}
