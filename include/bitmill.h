/* bitmill: turns a model checkpoint into a smaller one that a serving runtime loads.
 *
 *     bitmill_job *job = bitmill_job_new();
 *     bitmill_job_set(job, "format", "mlx");
 *     bitmill_job_set(job, "bits", "4");
 *     if (bitmill_quantize(job, "models/source", "models/small") == BITMILL_OK)
 *         puts(bitmill_job_summary(job));
 *     else
 *         puts(bitmill_job_error(job));
 *     bitmill_job_free(job);
 *
 * Options are named strings and results are JSON, so both can grow without a change to this header. Structs are only
 * ever allocated by the library and only ever gain fields at their end. Enums may gain values.
 *
 * The library never prints, never exits and handles no signal. Its results depend on neither the locale nor the
 * floating-point modes. Text is UTF-8, and paths are the system's bytes. One job serves one thread at a time, and
 * several jobs may run at once. They share what belongs to the process: "memory" counts all that it gains during a
 * call, and the limit on open files is raised if need be. The first forward pass sets the process's OpenBLAS to one
 * thread, and the first tuning may load OpenMP with its threads unbound. Both change the environment for a moment,
 * during which no other thread may use it. */
#ifndef BITMILL_H
#define BITMILL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BITMILL_VERSION "0.1.0"
#define BITMILL_API __attribute__((visibility("default")))

/* The numbers never change. One that you do not know is a failure. */
typedef enum bitmill_status {
    BITMILL_OK = 0,
    BITMILL_ERROR_USAGE = 1,       /* an option or argument is wrong, whatever the model */
    BITMILL_ERROR_INPUT = 2,       /* a model, recipe or text is damaged or does not fit the request */
    BITMILL_ERROR_UNSUPPORTED = 3, /* sound input that bitmill or the target cannot handle */
    BITMILL_ERROR_IO = 4,          /* the system or the network refused a read or a write */
    BITMILL_ERROR_MEMORY = 5,      /* the job does not fit the memory cap, or the machine */
    BITMILL_CANCELLED = 6,
    BITMILL_UNSOUND = 7, /* no failure: a check ran to its end and found an error, which its result describes */
    BITMILL_STATUS_LIMIT = 0x7FFFFFFF /* never returned: it gives the type room for later values */
} bitmill_status;

/* The version of the library that is running, which may be later than BITMILL_VERSION. */
BITMILL_API const char *bitmill_version(void);

/* ---- Jobs: options going in, a result coming out ---- */

typedef struct bitmill_job bitmill_job;

/* NULL when out of memory. */
BITMILL_API bitmill_job *bitmill_job_new(void);
BITMILL_API void bitmill_job_free(bitmill_job *job);

/* Sets an option by its command-line name without the dashes, such as "group-size". The value is checked and copied.
 * A switch takes NULL, "true" or "false". A repeatable option gains a value; any other is replaced.
 *
 * Options stay set from one command to the next, and a command fails on one that is not for it. Once a job has refused
 * an option, all its commands fail with that error, so checking their status is enough. */
BITMILL_API bitmill_status bitmill_job_set(bitmill_job *job, const char *option, const char *value);

/* The outcome of the job's last call. The job owns these strings until its next call; none is ever NULL. */
BITMILL_API const char *bitmill_job_result(const bitmill_job *job);  /* one JSON object: docs/commands.md */
BITMILL_API const char *bitmill_job_summary(const bitmill_job *job); /* the same for people, safe on a terminal */
BITMILL_API const char *bitmill_job_error(const bitmill_job *job);   /* the cause of a failure and what to do */

/* ---- Commands. `model` is a folder, one .safetensors file, or a hub's "owner/model[@revision]". ---- */

/* Describes a model, or a recipe. */
BITMILL_API bitmill_status bitmill_inspect(bitmill_job *job, const char *model);

/* Works out what bitmill_quantize would write. Unless `plan_file` is NULL, saves that as an editable recipe. */
BITMILL_API bitmill_status bitmill_plan(bitmill_job *job, const char *model, const char *plan_file);

/* Writes a checkpoint into the folder `output`. With the "part" option, it is whole once a result says "complete". */
BITMILL_API bitmill_status bitmill_quantize(bitmill_job *job, const char *model, const char *output);

/* Writes a checkpoint for each of the "sizes" option into its own folder within `output`, and scores them:
 * docs/ladder.md. */
BITMILL_API bitmill_status bitmill_ladder(bitmill_job *job, const char *model, const char *output);

/* Repacks a checkpoint into the "format" option without rounding it again, and proves that the values stayed. */
BITMILL_API bitmill_status bitmill_convert(bitmill_job *job, const char *model, const char *output);

/* Audits a checkpoint of any format: docs/check.md. With the "fix" option, writes a mended copy into the folder
 * `output`, which is otherwise NULL. Gives BITMILL_UNSOUND if the model, or else that copy, has an error. */
BITMILL_API bitmill_status bitmill_check(bitmill_job *job, const char *model, const char *output);

/* The command "eval". Scores each of `count` models on the "text" option; with "source", against that model. */
BITMILL_API bitmill_status bitmill_evaluate(bitmill_job *job, const char *const *models, size_t count);

/* Continues the "prompt" option with the model's likeliest tokens, or with "chat" answers it. */
BITMILL_API bitmill_status bitmill_run(bitmill_job *job, const char *model);

/* Saves what each matrix is fed on the "text" option, or else on text that the model writes: docs/statistics.md. */
BITMILL_API bitmill_status bitmill_calibrate(bitmill_job *job, const char *model, const char *statistics_file);

/* ---- Watching a job ---- */

typedef enum bitmill_event_kind {
    BITMILL_EVENT_PROGRESS = 0,
    BITMILL_EVENT_NOTE = 1,
    BITMILL_EVENT_WARNING = 2,
    BITMILL_EVENT_LIMIT = 0x7FFFFFFF /* never sent: it gives the type room for later values */
} bitmill_event_kind;

typedef struct bitmill_event {
    bitmill_event_kind kind; /* ignore kinds that you do not know */
    const char *text;        /* the message, or for progress the stage's name; safe on a terminal */
    const char *unit;        /* progress: what is counted, such as "bytes" or "layers" */
    int64_t done, total;     /* progress: within this stage */
} bitmill_event;

/* Called from any of the job's threads, one call at a time, under the C locale. The event is valid during the call. Of
 * the job's functions, it may call only bitmill_job_cancel. */
typedef void bitmill_listener(const bitmill_event *event, void *user);

BITMILL_API void bitmill_job_listen(bitmill_job *job, bitmill_listener *listener, void *user);

/* Makes the running call, or else the next, return BITMILL_CANCELLED soon, unless its work is already done. The request
 * ends with that call. Safe from any thread or signal handler. */
BITMILL_API void bitmill_job_cancel(bitmill_job *job);

/* ---- The table of options, for help texts and bindings ---- */

typedef struct bitmill_option {
    const char *name;     /* "group-size" */
    const char *value;    /* a placeholder such as "SIZE", or the choices, as in "bf16|f16|f32"; NULL for a switch */
    const char *help;     /* a sentence or two */
    const char *commands; /* those that read it, separated by spaces; "" for all */
    int repeatable;
} bitmill_option;

/* NULL past the last one. */
BITMILL_API const bitmill_option *bitmill_option_at(size_t index);

#ifdef __cplusplus
}
#endif

#endif
