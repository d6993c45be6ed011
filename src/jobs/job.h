/* What all commands share: setting up the machine, and turning a result or an error into the job's strings. */
#pragma once

#include "base/machine.h"
#include "jobs/options.h"
#include "source/source.h"

/* One call of a command. */
typedef struct bm_call {
    const struct bm_command *command;
    const bm_options *options;
    bm_machine machine;
    struct bm_groundwork *groundwork; /* for the commands that plan; it is cleared when the call ends */
    const char *const *models;
    size_t model_count;
    const char *output;    /* NULL if none was given */
    const char *lone_file; /* the output, if it is one file; `output` is then the folder in which that is made */
    bm_names inputs;       /* the paths of the local files that it reads, if it writes anything */
    bm_names *texts;       /* those of --text that have given windows, for cards to name */
    bm_json *result; /* an object for the command to fill; "seconds", "peak_memory", "notes" and "warnings" follow */
    bool unsound;    /* the command ran to its end, and found a fault in the model */
} bm_call;

typedef struct bm_command {
    const char *name;
    bool needs_output;
    bool writes_model;  /* always; `check` does so with --fix */
    bool forward_pass;  /* whatever its options. Such a job downloads a hub's model, and has a larger default cap */
    bool has_followers; /* where it tunes on several ranks: see ranks.h */
    bool (*run)(bm_call *call, bm_error *err);
    void (*summarise)(const bm_json *result, bm_text *out); /* from src/report/ */
} bm_command;

bitmill_status bm_job_run(bitmill_job *job, const bm_command *command, const char *const *models, size_t model_count,
                          const char *output);

/* Whether the same command would fail in the same way, so that its work is not worth keeping. */
bool bm_is_hopeless(bm_error *failure);

/* The cap of a job with a forward pass: --memory, or half of what is available. */
int64_t bm_call_forward_memory(const bm_call *call);

/* For a job whose plan turns out to need a forward pass that its options did not foretell: gives it that cap, and
 * downloads a hub's model. */
bool bm_call_take_up_forward_pass(bm_call *call, bm_store *source, bm_error *err);

/* Opens a model with the call's --family files, and merges `adapter` into it unless that is NULL. */
bm_source *bm_call_open(const bm_call *call, const char *model, const char *adapter, bm_error *err);

/* Whether a single file may be written there: the source is never written to, and nothing is replaced without --force.
 */
bool bm_call_check_new_file(const bm_call *call, const bm_store *source, const char *path, bm_error *err);
