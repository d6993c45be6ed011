#include "jobs/job.h"

#include "base/cap.h"
#include "base/sizes.h"
#include "base/system.h"
#include "base/thread.h"
#include "jobs/accelerator.h"
#include "jobs/groundwork.h"
#include "jobs/paths.h"
#include "jobs/ranks.h"
#include "kernels/kernels.h"
#include "source/adapter/adapter.h"

#include <stdlib.h>

#define STREAMING_MEMORY (512 * BM_MIB)

struct bitmill_job {
    bm_options options;
    bm_observer observer;
    bm_text result, summary, error;
    bm_error refusal; /* of the first option that could not be set; its status is BITMILL_OK if there is none */
};

const char *bitmill_version(void) {
    return BITMILL_VERSION;
}

bitmill_job *bitmill_job_new(void) {
    bitmill_job *job = calloc(1, sizeof *job);
    if (job)
        bm_observer_init(&job->observer);
    return job;
}

void bitmill_job_free(bitmill_job *job) {
    if (!job)
        return;
    bm_options_free(&job->options);
    bm_observer_free(&job->observer);
    bm_text_free(&job->result);
    bm_text_free(&job->summary);
    bm_text_free(&job->error);
    free(job);
}

static bitmill_status conclude(bitmill_job *job, bool ok, bm_error *err) {
    bm_text_free(&job->error);
    ok = bm_shortage_check(err) && ok;
    if (!ok) {
        bm_text_free(&job->result);
        bm_text_free(&job->summary);
        bm_text_append_printable(&job->error, err->message);
    }
    bm_shortage_set(false);
    return ok ? BITMILL_OK : err->status;
}

bitmill_status bitmill_job_set(bitmill_job *job, const char *option, const char *value) {
    bm_error err;
    bm_thread_state callers = bm_thread_make_plain();
    bool ok = bm_options_set(&job->options, option ? option : "", value, &err);
    bm_thread_restore(&callers);
    if (!ok && job->refusal.status == BITMILL_OK)
        job->refusal = err;
    return conclude(job, ok, &err);
}

const char *bitmill_job_result(const bitmill_job *job) {
    return job->result.length ? job->result.data : "{}";
}

const char *bitmill_job_summary(const bitmill_job *job) {
    return bm_text_string(&job->summary);
}

const char *bitmill_job_error(const bitmill_job *job) {
    return job->error.failed ? "out of memory" : bm_text_string(&job->error);
}

void bitmill_job_listen(bitmill_job *job, bitmill_listener *listener, void *user) {
    job->observer.listener = listener;
    job->observer.user = user;
}

void bitmill_job_cancel(bitmill_job *job) {
    atomic_store(&job->observer.cancelled, true);
}

/* A plan rounds nothing, whatever rounding it is asked about: only its allocator may run the model. */
static bool has_forward_pass(const bm_call *call) {
    const bm_options *options = call->options;
    bool saved = options->measurements && bm_path_kind_of(options->measurements) == BM_PATH_FILE;
    bool calibrates = options->text || bm_equal(options->rounding, "tuned") ||
                      (bm_equal(options->rounding, "weighted") && !options->stats);
    return call->command->forward_pass || (bm_options_ask_measured(options) && !saved) ||
           (call->command->needs_output && calibrates);
}

bool bm_is_hopeless(bm_error *failure) {
    return bm_shortage_check(failure) &&
           (failure->status == BITMILL_ERROR_USAGE || failure->status == BITMILL_ERROR_INPUT ||
            failure->status == BITMILL_ERROR_UNSUPPORTED);
}

int64_t bm_call_forward_memory(const bm_call *call) {
    return call->options->memory ? call->options->memory : bm_available_memory() / 2;
}

bool bm_call_take_up_forward_pass(bm_call *call, bm_store *source, bm_error *err) {
    if (has_forward_pass(call))
        return true;
    call->machine.memory = bm_max(call->machine.memory, bm_call_forward_memory(call));
    bm_cap_raise(call->machine.memory);
    return bm_call_open_accelerator(call, err) && bm_store_download(source, call->machine.memory, err);
}

static bool set_up_machine(bm_call *call, bm_kernels *kernels, bm_error *err) {
    const bm_options *options = call->options;
    bm_machine *machine = &call->machine;
    if (!bm_kernels_select(options->cpu, kernels))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "this CPU has no %s; leave --cpu out to use the best that it has", options->cpu);
    machine->kernels = kernels;
    machine->pool = bm_pool_new(options->threads ? (int)options->threads : bm_usable_cores(), err);
    return machine->pool && (!has_forward_pass(call) || bm_call_open_accelerator(call, err));
}

static bool check_arguments(const bm_call *call, bm_error *err) {
    bool named = call->model_count > 0;
    for (size_t i = 0; i < call->model_count; i++)
        named &= call->models[i] && *call->models[i];
    if (!named)
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s needs a model", call->command->name);
    if (call->output ? !*call->output : call->command->needs_output)
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s needs a path to write to: -o OUT", call->command->name);
    /* As from --output=~/out, or from a program. A folder named ~ is a danger to whoever removes it. */
    if (call->output && bm_starts_with(call->output, "~/"))
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s: " BM_TILDE_ADVICE, call->output);
    return bm_options_check_for(call->options, call->command->name, err);
}

/* Whatever a command's own summary lets through, nothing but a line's end reaches the terminal as a control. */
static bool summarise(const bm_call *call, bm_text *summary, bm_error *err) {
    bm_text draft = {0};
    call->command->summarise(call->result, &draft);
    bool ok = bm_text_check(&draft, err);
    for (char *rest = ok ? draft.data : NULL; rest;) {
        bm_text_append_printable(summary, strsep(&rest, "\n"));
        bm_text_append(summary, rest ? "\n" : "");
    }
    bm_text_free(&draft);
    return ok && bm_text_check(summary, err);
}

static bool run_and_report(bitmill_job *job, bm_call *call, bm_error *err) {
    static const bm_json_style STYLE = {.indent = 2, .broken_levels = 2, .ascii = true, .finite = true};
    double started = bm_seconds();
    bm_kernels kernels;
    bm_arena arena = {0};
    bm_groundwork groundwork = {0};
    call->groundwork = &groundwork;
    bm_names texts = {0};
    call->texts = &texts;
    bm_team team;
    bool ok = bm_call_join_ranks(call, &team, err);
    const bool follows = bm_team_follows(call->machine.team);
    ok = ok && bm_json_check(call->result, err) && check_arguments(call, err) &&
         (follows || bm_call_check_paths(call, &arena, err)) && bm_progress_add(&job->observer, 0, err) &&
         set_up_machine(call, &kernels, err) && (follows ? bm_call_follow : call->command->run)(call, err);
    ok = bm_call_leave_ranks(call, ok, err);
    bm_groundwork_clear(&groundwork);
    call->groundwork = NULL;
    free(texts.items);
    call->texts = NULL;
    bm_call_close_accelerator(call, ok);
    free(call->inputs.items);
    bm_arena_free(&arena);
    bm_pool_free(call->machine.pool);
    call->machine = (bm_machine){0};
    bm_json_put_real(call->result, "seconds", bm_seconds() - started);
    bm_json_put_integer(call->result, "peak_memory", bm_peak_memory());
    bm_observer_collect(&job->observer, call->result);
    if (!ok || !bm_json_write(call->result, STYLE, &job->result, err))
        return false;
    return follows || summarise(call, &job->summary, err);
}

/* Everything from the first header to the result's text is held under the job's memory cap. */
static bool run_under_cap(bitmill_job *job, bm_call *call, bm_error *err) {
    int64_t available = bm_available_memory();
    int64_t usual = has_forward_pass(call) ? available / 2 : bm_min(STREAMING_MEMORY, available);
    bm_cap cap;
    bm_cap_open(&cap, call->options->memory ? call->options->memory : usual, bm_min(STREAMING_MEMORY, available));
    call->machine.memory = cap.bytes;
    call->machine.memory_borrowed = cap.borrowed;
    bm_cap *callers = bm_cap_set_current(&cap);
    bool ok = run_and_report(job, call, err) && bm_cap_check(&cap, err);
    ok = bm_shortage_check(err) && !bm_cap_explain(err) && ok; /* while the cap can still say why */
    bm_shortage_set(false);
    bm_cap_set_current(callers);
    bm_cap_close(&cap);
    return ok;
}

bitmill_status bm_job_run(bitmill_job *job, const bm_command *command, const char *const *models, size_t model_count,
                          const char *output) {
    if (job->refusal.status != BITMILL_OK)
        return conclude(job, false, &job->refusal);
    bm_thread_state callers = bm_thread_make_plain();
    bm_call call = {.command = command,
                    .options = &job->options,
                    .machine = {.observer = &job->observer},
                    .models = models,
                    .model_count = model_count,
                    .output = output,
                    .result = bm_json_new_object()};
    bm_error err;
    bm_text_clear(&job->result);
    bm_text_clear(&job->summary);
    job->observer.refuses_unsound = (command->writes_model || job->options.fix) && !job->options.allow_unsound;
    bool ok = run_under_cap(job, &call, &err);
    bm_json_free(call.result);
    atomic_store(&job->observer.cancelled, false);
    bm_thread_restore(&callers);
    bitmill_status status = conclude(job, ok, &err);
    return status == BITMILL_OK && call.unsound ? BITMILL_UNSOUND : status;
}

bm_source *bm_call_open(const bm_call *call, const char *model, const char *adapter, bm_error *err) {
    const bm_names *families = &call->options->families;
    const bm_store_options opening = {.download = has_forward_pass(call), .memory = call->machine.memory};
    bm_source *source = bm_source_open_with(model, families, opening, call->machine.observer, err);
    if (!source || !adapter || bm_source_merge(source, adapter, families, &call->machine, err))
        return source;
    bm_source_close(source);
    return NULL;
}
