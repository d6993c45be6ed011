#include "jobs/calibrate_output.h"
#include "jobs/calibrate_parts.h"
#include "jobs/paths.h"
#include "jobs/writing.h"
#include "measure/imatrix_write.h"
#include "report/forward.h"

#include <unistd.h>

/* Statistics and weights have one suffix, so even --force replaces only statistics. */
static bool check_output(const bm_call *call, const bm_store *source, bm_arena *arena, bm_error *err) {
    bm_path_kind kind = bm_path_kind_of(call->output);
    const char *parent = bm_path_parent(arena, call->output, err);
    if (kind == BM_PATH_ABSENT)
        return parent && bm_call_check_outside(source, call->output, err) && bm_make_folder(parent, err) &&
               bm_call_check_new_file(call, source, call->output, err);
    if (kind != BM_PATH_FILE)
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s is not a file; give -o a name such as statistics.safetensors",
                       call->output);
    if (call->options->force && !bm_is_statistics_file(call->output))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s is no statistics file, so --force does not replace it; remove it "
                       "or choose another name",
                       call->output);
    return bm_call_check_new_file(call, source, call->output, err);
}

/* Writes beside the output and renames, so that a file of that name is always whole. */
static bool write_whole(const bm_call *call, const bm_network *network, const bm_batch *batch, bm_expert_use *use,
                        bm_arena *arena, bm_error *err) {
    const char *partial = bm_arena_format(arena, err, "%s.%ld.partial", call->output, (long)getpid());
    if (!partial)
        return false;
    bool ok = bm_calibrate(network, &call->machine, batch, partial, use, err) &&
              bm_publish_statistics(call, network->source, batch, partial, err);
    if (!ok)
        unlink(partial);
    return ok;
}

static bool write_statistics(bm_call *call, const bm_network *network, const bm_batch *batch, bm_calibration_part *part,
                             bm_arena *arena, bm_error *err) {
    part->complete = part->parts == 1;
    if (!(part->complete ? write_whole(call, network, batch, &part->use, arena, err)
                         : bm_calibrate_part(call, network, batch, part, err)))
        return false;
    bm_json_put_string(call->result, "output", call->output);
    bm_json_put_string(call->result, "text", call->options->text);
    bm_json_put_integer(call->result, "windows", batch->windows);
    bm_json_put_integer(call->result, "window", batch->length);
    bm_json_put_integer(call->result, "tokens", batch->windows * batch->length);
    bm_json_put_integer(call->result, "part", part->part + 1);
    bm_json_put_integer(call->result, "parts", part->parts);
    bm_json_put_boolean(call->result, "complete", part->complete);
    bm_report_expert_use(&part->use, call->machine.observer, call->result);
    return true;
}

static bool calibrate(bm_call *call, bm_error *err) {
    bm_calibration_part part = {0};
    if (!bm_call_part(call, &part.part, &part.parts, err))
        return false;
    if (part.parts > 1 && !call->options->text)
        return bm_fail(err, BITMILL_ERROR_USAGE, "--part needs --text: a model's own text differs between machines");
    bm_runnable model;
    bm_batch batch = {0};
    bm_arena arena = {0};
    bool ok = bm_runnable_open(&model, call, call->models[0], call->options->adapter, err) &&
              check_output(call, model.source->store, &arena, err) &&
              (!bm_call_wants_imatrix(call) || bm_imatrix_suits(model.source, err)) &&
              bm_text_to_gather_on(call, model.network, &batch, err) &&
              write_statistics(call, model.network, &batch, &part, &arena, err);
    bm_arena_free(&arena);
    bm_batch_free(&batch);
    bm_runnable_close(&model);
    return ok;
}

bitmill_status bitmill_calibrate(bitmill_job *job, const char *model, const char *statistics_file) {
    static const bm_command COMMAND = {.name = "calibrate",
                                       .needs_output = true,
                                       .forward_pass = true,
                                       .run = calibrate,
                                       .summarise = bm_report_calibration};
    return bm_job_run(job, &COMMAND, &model, 1, statistics_file);
}
