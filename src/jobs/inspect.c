#include "report/inspect.h"
#include "jobs/job.h"
#include "plan/wishes.h"

static bool run(bm_call *call, bm_error *err) {
    const char *path = call->models[0];
    if (bm_is_recipe_file(path)) {
        bm_wishes recipe = {0};
        bool ok = bm_wishes_read_recipe(&recipe, path, NULL, err);
        if (ok)
            bm_report_recipe(&recipe, call->result);
        bm_wishes_free(&recipe);
        return ok;
    }
    bm_source *source = bm_call_open(call, path, err);
    bool ok = source && bm_report_source(source, call->result, err);
    bm_source_close(source);
    return ok;
}

bitmill_status bitmill_inspect(bitmill_job *job, const char *model) {
    static const bm_command INSPECT = {.name = "inspect", .run = run, .summarise = bm_summarise_inspection};
    return bm_job_run(job, &INSPECT, &model, 1, NULL);
}
