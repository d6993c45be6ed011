/* Runs a job again and again, each time with one other call failing, and prints whatever goes wrong.
 *
 *     failure_tool allocations|writes|reads all|places|TRIALS COMMAND MODEL [OUTPUT] [OPTION=VALUE]...
 *
 * `places` takes the first call from each stack, and a number takes that many of those, by seeded dice. The job must
 * write only within ./made.
 *
 * A trial is a process that is forked from one run of the job, as late as it can be: see call_chooser. */
#include "base/json.h"
#include "calls.h"
#include "failing.h"
#include "made.h"
#include "store/store.h"

#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

enum { SPARED = 20, REFUSED, ENDURED, WRONG, TRIAL_SECONDS = 60, DESCRIPTORS = 64 };

typedef struct {
    bitmill_status status;
    uint64_t result, files;
    uint64_t model; /* of the files but a model card, which is revised once the model is whole */
    size_t warnings;
    bool looks_whole;
    char error[400];
} outcome;

static struct {
    call_kind kind;
    char **words;
    int word_count;
    outcome right;
    long calls;
    uint64_t places[MOST_CALLS]; /* 0 for a call that gets no trial */
} plan;

static long verdicts[WRONG + 1];
static long fatal = -1; /* in a trial, its call */

static uint64_t digest_file(const char *path) {
    bm_text contents = {0};
    bm_error err;
    bm_text_append(&contents, path);
    uint64_t digest = bm_read_file(path, BM_GIB, &contents, &err) ? XXH3_64bits(contents.data, contents.length) : 1;
    bm_text_free(&contents);
    return digest;
}

/* A file that stands alone looks whole, and so does a folder with a config. */
static void look_at(const char *folder, outcome *seen) {
    bm_arena arena = {0};
    bm_names names = {0};
    bm_error err;
    bm_list_folder(&arena, folder, &names, &err);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i], *path = bm_path_join(&arena, folder, name, &err);
        if (bm_path_kind_of(path) == BM_PATH_FOLDER) {
            look_at(path, seen);
        } else if (!bm_ends_with(name, ".partial") && !bm_equal(name, BM_UNFINISHED_FILE)) {
            uint64_t digest = digest_file(path);
            seen->files += digest;
            seen->model += bm_equal(name, "README.md") ? 0 : digest;
            seen->looks_whole |= bm_equal(name, "config.json") || bm_equal(folder, "made");
        }
    }
    free(names.items);
    bm_arena_free(&arena);
}

/* Notes hold estimates of time. */
static void digest_result(const char *result, outcome *seen) {
    static const char *const VARYING[] = {"seconds", "peak_memory", "notes", "resumed"};
    bm_error err;
    bm_text text = {0};
    bm_json *json = bm_json_parse(result, strlen(result), "the result", &err);
    for (size_t i = 0; i < BM_COUNT(VARYING); i++)
        bm_json_remove(json, VARYING[i]);
    seen->warnings = bm_json_count(bm_json_get(json, "warnings"));
    seen->result = bm_json_write(json, (bm_json_style){0}, &text, &err) ? XXH3_64bits(text.data, text.length) : 1;
    bm_text_free(&text);
    bm_json_free(json);
}

static outcome run(uint64_t *places, long *calls) {
    start_counting(plan.kind, places);
    bitmill_job *job = bitmill_job_new();
    outcome seen = {.status = job ? call_words(job, plan.words, plan.word_count) : BITMILL_ERROR_MEMORY};
    *calls = stop_counting();
    snprintf(seen.error, sizeof seen.error, "%s", job ? bitmill_job_error(job) : "no job");
    digest_result(job ? bitmill_job_result(job) : "{}", &seen);
    bitmill_job_free(job);
    look_at("made", &seen);
    return seen;
}

static int open_descriptors(void) {
    int count = 0;
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return count;
}

static const char *fault_of(const outcome *seen) {
    if (seen->status == plan.right.status && seen->model == plan.right.model && seen->warnings > plan.right.warnings)
        return NULL; /* it did without something, and said so */
    if (seen->status == plan.right.status)
        return seen->files != plan.right.files     ? "it succeeds with other files"
               : seen->result != plan.right.result ? "it succeeds with another result"
                                                   : NULL;
    if (seen->looks_whole && seen->model != plan.right.model)
        return "it leaves what looks whole and is not";
    if (seen->status != BITMILL_ERROR_MEMORY && seen->status != BITMILL_ERROR_IO)
        return "it blames something else";
    return *seen->error ? NULL : "it gives no message";
}

/* NOLINTBEGIN(bugprone-signal-handler,cert-sig30-c,cert-msc54-cpp): these calls allocate nothing */
static void report_crash(int signal_number) {
    static const char WORDS[] = "call ?: it crashes or hangs\n";
    (void)signal_number;
    if (write(STDOUT_FILENO, WORDS, sizeof WORDS - 1) > 0)
        backtrace_symbols_fd(last_failure()->frames, last_failure()->depth, STDOUT_FILENO);
    _exit(WRONG);
}
/* NOLINTEND(bugprone-signal-handler,cert-sig30-c,cert-msc54-cpp) */

/* `memory` and `descriptors` were in use before the job. */
static int verdict_on(outcome seen, long memory, int descriptors) {
    long calls = 0;
    failure call = *last_failure();
    const char *fault = fault_of(&seen);
    if (!fault && memory_in_use() != memory && !call.may_leak)
        fault = "it leaks memory";
    if (!fault && open_descriptors() != descriptors)
        fault = "it leaks a descriptor";
    if (!fault && plan.kind == WRITES && !seen.looks_whole && seen.status != plan.right.status) {
        outcome again = run(NULL, &calls);
        fault = again.status != plan.right.status || fault_of(&again) ? "the same command does not go on" : NULL;
    }
    if (!fault)
        return !call.happened ? SPARED : seen.status == plan.right.status ? ENDURED : REFUSED;
    dprintf(STDOUT_FILENO, "call %ld: %s (status %d: %s)\n", fatal, fault, seen.status, seen.error);
    backtrace_symbols_fd(call.frames, call.depth, STDOUT_FILENO);
    return WRONG;
}

/* True in the trial, and false in the caller once that has ended. The two share their files' offsets. */
static bool fork_trial(long call) {
    off_t offsets[DESCRIPTORS];
    for (int descriptor = STDERR_FILENO + 1; descriptor < DESCRIPTORS; descriptor++)
        offsets[descriptor] = lseek(descriptor, 0, SEEK_CUR);
    if (files_have_changed())
        remember_made();
    const pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, report_crash);
        signal(SIGABRT, report_crash);
        signal(SIGALRM, report_crash);
        alarm(TRIAL_SECONDS);
        fatal = call;
        return true;
    }
    int status = -1;
    waitpid(child, &status, 0);
    const bool judged = WIFEXITED(status) && WEXITSTATUS(status) >= SPARED && WEXITSTATUS(status) <= WRONG;
    if (!judged)
        dprintf(STDOUT_FILENO, "call %ld: it crashes or hangs (wait status %d)\n", call, status);
    verdicts[judged ? WEXITSTATUS(status) : WRONG]++;
    restore_made();
    for (int descriptor = STDERR_FILENO + 1; descriptor < DESCRIPTORS; descriptor++)
        if (offsets[descriptor] >= 0)
            lseek(descriptor, offsets[descriptor], SEEK_SET);
    return false;
}

static long fork_trials(long next, bool last) {
    for (long call = next; call < plan.calls && (last || call == next || came_in_listing(call)); call++)
        if (plan.places[call] && fork_trial(call))
            return call;
    return -1;
}

/* Zeroes each place after its first appearance, and gives how many are left. */
static long keep_firsts(uint64_t *places, long count) {
    static uint64_t seen[2 * MOST_CALLS];
    long kept = 0;
    for (long i = 0; i < count; i++) {
        size_t slot = places[i] % BM_COUNT(seen);
        while (seen[slot] && seen[slot] != places[i])
            slot = (slot + 1) % BM_COUNT(seen);
        kept += !seen[slot];
        if (seen[slot])
            places[i] = 0;
        else
            seen[slot] = places[i];
    }
    return kept;
}

/* Zeroes the places that get no trial, and gives how many are left. */
static long choose_trials(const char *trials) {
    long left = bm_equal(trials, "all") ? plan.calls : keep_firsts(plan.places, plan.calls), chosen = 0;
    const long wanted = strtol(trials, NULL, 10) > 0 ? strtol(trials, NULL, 10) : left;
    unsigned dice = 1;
    for (long call = 0; call < plan.calls; call++)
        if (plan.places[call] && rand_r(&dice) % left-- < wanted - chosen)
            chosen++;
        else
            plan.places[call] = 0;
    return chosen;
}

int main(int argc, char **argv) {
    static const char *const KINDS[] = {[ALLOCATIONS] = "allocations", [WRITES] = "writes", [READS] = "reads"};
    bm_error err;
    int kind = argc < 5 ? -1 : bm_choose("kind", argv[1], KINDS, BM_COUNT(KINDS), &err);
    if (kind < 0)
        return 2;
    plan.kind = (call_kind)kind;
    plan.words = argv + 3;
    plan.word_count = argc - 3;
    for (int round = 0; round < 2; round++) { /* the first also loads libraries */
        clear_made();
        plan.right = run(round ? plan.places : NULL, &plan.calls);
    }
    if (*plan.right.error || plan.calls > MOST_CALLS)
        return fprintf(stderr, "the job makes %ld calls, and says: %s\n", plan.calls, plan.right.error) != 0;
    long untried = choose_trials(argv[2]), calls = 0;
    clear_made();
    set_chooser(fork_trials);
    const long memory = memory_in_use();
    const int descriptors = open_descriptors();
    const outcome seen = run(NULL, &calls);
    if (fatal >= 0) {
        const int verdict = verdict_on(seen, memory, descriptors);
        clear_made();
        _exit(verdict);
    }
    for (int verdict = SPARED; verdict <= WRONG; verdict++)
        untried -= verdicts[verdict];
    const char *fault = untried                            ? "it makes fewer calls"
                        : seen.status != plan.right.status ? seen.error
                                                           : fault_of(&seen);
    if (fault)
        return fprintf(stderr, "the job that the trials were forked from went wrong: %s\n", fault) != 0;
    printf("%ld calls: %ld refused, %ld endured, %ld spared, %ld wrong\n", plan.calls, verdicts[REFUSED],
           verdicts[ENDURED], verdicts[SPARED], verdicts[WRONG]);
    return verdicts[WRONG] > 0;
}
