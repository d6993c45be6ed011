/* tracing_tool WORKERS MODEL OUTPUT [OPTION=VALUE...]: tunes a hollow model until its layers are done, on a pool that
 * claims so many threads and has one. It prints the tasks and their times, for bench/replay.py. The library is linked
 * statically, so it calls the pool and the pread that are defined here.
 *
 * Each line starts with the CPU seconds since the one before. Then: "stage NAME"; "call COUNT" or, for a wave of
 * experts, "wave COUNT"; "task INDEX" within that; and "end". Only a sample of a wave's experts is run. */
#include "base/memory.h"
#include "base/pool.h"
#include "base/sizes.h"
#include "base/text.h"
#include "engine/random.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { SAMPLED = 3, LEAST_WAVE = 8, NOISE_VALUES = 1000003, PROBED_BYTES = 64 };

static char stage[128]; /* as it is printed */

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void trace(const char *event, int64_t number) {
    static double before;
    printf("%.7f %s %lld\n", cpu_seconds() - before, event, (long long)number);
    before = cpu_seconds();
}

/* ---- The pool ---- */

bm_pool *bm_pool_new(int threads, bm_error *err) {
    int *size = bm_allocate(1, sizeof *size, err);
    if (size)
        *size = threads;
    return (bm_pool *)size;
}

void bm_pool_free(bm_pool *pool) {
    free(pool);
}

int bm_pool_size(const bm_pool *pool) {
    return *(const int *)pool;
}

/* A wave's experts come with the most rows first. That one is run, and the middle one of each of equal parts. */
static bool is_sampled(int64_t index, int64_t count) {
    return !index || index % (count / SAMPLED) == count / SAMPLED / 2;
}

static bool run(bool wave, int64_t count, bm_task *task, void *context, bm_error *err) {
    if (count <= 1)
        return !count || task(context, 0, 0, err);
    bool ok = true;
    trace(wave ? "wave" : "call", count);
    for (int64_t index = 0; ok && index < count; index++) {
        if (wave && !is_sampled(index, count))
            continue;
        trace("task", index);
        ok = task(context, index, 0, err);
    }
    trace("end", 0);
    return ok;
}

bool bm_pool_run(bm_pool *pool, int64_t count, bm_task *task, void *context, bm_error *err) {
    (void)pool;
    return run(false, count, task, context, err);
}

/* In a pass, only waves limit their workers. The source's hash does too, and loses nothing by a sample. */
bool bm_pool_run_on(bm_pool *pool, int workers, int64_t count, bm_task *task, void *context, bm_error *err) {
    (void)pool, (void)workers;
    return run(count >= LEAST_WAVE, count, task, context, err);
}

void bm_pool_share(bm_pool *pool, int64_t count, int64_t size, bm_chore *chore, void *context) {
    if (!pool || count <= size) {
        if (count > 0)
            chore(context, 0, count);
        return;
    }
    trace("call", bm_ceil_div(count, size));
    for (int64_t first = 0; first < count; first += size) {
        trace("task", first / size);
        chore(context, first, bm_min(count, first + size));
    }
    trace("end", 0);
}

/* ---- Weights ---- */

static uint16_t noise[NOISE_VALUES];

static void make_noise(void) {
    uint64_t seed = 0;
    for (size_t i = 0; i < NOISE_VALUES; i++) {
        const float value = 0.04F * (float)(bm_random(&seed) + bm_random(&seed) + bm_random(&seed) - 1.5);
        uint32_t bits = 0;
        memcpy(&bits, &value, sizeof bits);
        noise[i] = (uint16_t)(bits >> 16);
    }
}

/* A read of the source that starts in a hole gets BF16 noise. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
ssize_t pread(int descriptor, void *data, size_t bytes, off_t offset) {
    static const char ZEROS[PROBED_BYTES];
    if ((fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY || bytes < PROBED_BYTES ||
        preadv(descriptor, &(struct iovec){data, PROBED_BYTES}, 1, offset) != PROBED_BYTES ||
        memcmp(data, ZEROS, PROBED_BYTES) != 0)
        return preadv(descriptor, &(struct iovec){data, bytes}, 1, offset);
    const int64_t at = offset % (int64_t)sizeof noise, count = bm_min((int64_t)bytes, (int64_t)sizeof noise - at);
    memcpy(data, (const char *)noise + at, (size_t)count);
    return count;
}

/* ---- The job ---- */

static void mark_stage(const bitmill_event *event, void *user) {
    (void)user;
    if (event->kind != BITMILL_EVENT_PROGRESS)
        return;
    if (!bm_equal(stage + strlen("stage "), event->text)) {
        snprintf(stage, sizeof stage, "stage %s", event->text);
        trace(stage, 0);
    }
    if (bm_equal(event->text, "tuning") && event->done == event->total) {
        trace("stage none", 0);
        _exit(fflush(stdout) != 0);
    }
}

int main(int argc, char **argv) {
    bitmill_job *job = argc < 4 ? NULL : bitmill_job_new();
    if (!job)
        return 2;
    make_noise();
    bitmill_job_listen(job, mark_stage, NULL);
    bitmill_job_set(job, "threads", argv[1]);
    for (int i = 4; i < argc; i++) {
        const char *name = strsep(&argv[i], "=");
        bitmill_job_set(job, name, argv[i]);
    }
    bitmill_quantize(job, argv[2], argv[3]);
    fprintf(stderr, "the layers were not tuned: %s\n", bitmill_job_error(job));
    bitmill_job_free(job);
    return 1;
}
