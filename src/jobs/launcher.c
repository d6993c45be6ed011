#include "jobs/launcher.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "output/journal.h"

#include <stdlib.h>

/* An mpirun inside a Slurm allocation has both sets of variables, and its own are the right ones. SLURM_NTASKS is no
 * count of ranks: a batch script has it, and SLURM_PROCID=0, though it is one process. */
static const struct {
    const char *index, *count;
} LAUNCHERS[] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                 {"PMI_RANK", "PMI_SIZE"},
                 {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};

/* Leaves `*value` alone if the variable is not set. */
static bool read_variable(const char *name, int64_t least, int64_t most, int64_t *value, bm_error *err) {
    const char *text = getenv(name);
    return !text || bm_parse_integer(text, least, most, value, err) || bm_fail_within(err, "--part auto: %s", name);
}

/* The count stays 0 if no launcher started this process. */
static bool read_process(bm_rank *process, bm_error *err) {
    for (size_t i = 0; i < BM_COUNT(LAUNCHERS); i++)
        if (getenv(LAUNCHERS[i].index) && getenv(LAUNCHERS[i].count))
            return read_variable(LAUNCHERS[i].count, 1, BM_MOST_PARTS, &process->count, err) &&
                   read_variable(LAUNCHERS[i].index, 0, process->count - 1, &process->index, err);
    return true;
}

/* The count stays 0 outside a job array. No variable lists an array's ids, so they must be evenly spaced. */
static bool read_array_task(bm_rank *task, bm_error *err) {
    if (!getenv("SLURM_ARRAY_TASK_ID") || !getenv("SLURM_ARRAY_TASK_COUNT"))
        return true;
    int64_t id = 0, first = 0, step = 1;
    if (!read_variable("SLURM_ARRAY_TASK_COUNT", 1, BM_MOST_PARTS, &task->count, err) ||
        !read_variable("SLURM_ARRAY_TASK_MIN", 0, INT32_MAX, &first, err) ||
        !read_variable("SLURM_ARRAY_TASK_STEP", 1, INT32_MAX, &step, err) ||
        !read_variable("SLURM_ARRAY_TASK_ID", first, INT32_MAX, &id, err))
        return false;
    int64_t even_last = first + (task->count - 1) * step, last = even_last;
    if (!read_variable("SLURM_ARRAY_TASK_MAX", first, INT32_MAX, &last, err))
        return false;
    task->index = (id - first) / step;
    return (last >= even_last && last < even_last + step && id <= even_last && (id - first) % step == 0) ||
           bm_fail(err, BITMILL_ERROR_USAGE,
                   "--part auto: the ids of this job array are not evenly spaced, so a task cannot tell its place; "
                   "use a range such as --array=1-%lld, or give --part I/N",
                   (long long)task->count);
}

bool bm_launcher_rank(bm_rank *rank, bm_error *err) {
    bm_rank process = {0}, task = {0};
    if (!read_process(&process, err) || !read_array_task(&task, err))
        return false;
    if (!process.count && !task.count && !bm_equal(getenv("SLURM_NTASKS"), "1"))
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "--part auto: this process was not started by srun, mpirun or a job array; start it with one "
                       "of them, or give --part I/N");
    int64_t ranks = bm_max(process.count, 1);
    *rank = (bm_rank){task.index * ranks + process.index, bm_max(task.count, 1) * ranks, task.count > 1};
    return rank->count <= BM_MOST_PARTS ||
           bm_fail(err, BITMILL_ERROR_USAGE, "--part auto: %lld tasks of %lld ranks are more than the %d parts allowed",
                   (long long)task.count, (long long)ranks, BM_MOST_PARTS);
}
