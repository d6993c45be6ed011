#ifdef __linux__
#define _GNU_SOURCE /* NOLINT: the name is libc's, for sched_getaffinity */
#endif

#include "base/system.h"

#include "base/sizes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__

#include <mach/mach.h>
#include <malloc/malloc.h>

int bm_usable_cores(void) {
    return (int)bm_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

int64_t bm_available_memory(void) {
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    if (host_statistics64(mach_host_self(), HOST_VM_INFO64, (host_info64_t)&pages, &count) != KERN_SUCCESS)
        return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return ((int64_t)pages.free_count + pages.inactive_count) * sysconf(_SC_PAGESIZE);
}

static mach_task_basic_info_data_t task_memory(void) {
    mach_task_basic_info_data_t info = {0};
    mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
    task_info(mach_task_self(), MACH_TASK_BASIC_INFO, (task_info_t)&info, &count);
    return info;
}

int64_t bm_resident_memory(void) {
    return (int64_t)task_memory().resident_size;
}

int64_t bm_peak_memory(void) {
    return (int64_t)task_memory().resident_size_max;
}

void bm_trim_memory(void) {
    malloc_zone_pressure_relief(NULL, 0);
}

#else

#include <malloc.h>
#include <sched.h>

enum { LINE_BYTES = 1024 };

/* Leaves in `line` what follows `label` on the first line of `path` that starts with it. */
static bool read_labelled(const char *path, const char *label, char line[LINE_BYTES]) {
    FILE *file = fopen(path, "re");
    size_t length = strlen(label);
    bool found = false;
    while (file && !found && fgets(line, LINE_BYTES, file))
        found = strncmp(line, label, length) == 0;
    if (file)
        fclose(file);
    if (found) {
        line[strcspn(line, "\n")] = '\0';
        memmove(line, line + length, strlen(line + length) + 1);
    }
    return found;
}

/* 0 when the file, the label or the number is missing, as where a limit reads "max". */
static int64_t read_number(const char *path, const char *label) {
    char line[LINE_BYTES];
    return read_labelled(path, label, line) ? bm_max(strtoll(line, NULL, 10), 0) : 0;
}

static int64_t memory_limit_in(const char *path) {
    return read_number(path, "");
}

/* "150000 100000" is a quota and its period. */
static int64_t core_limit_in(const char *path) {
    char line[LINE_BYTES], *rest = NULL;
    int64_t quota = read_labelled(path, "", line) ? strtoll(line, &rest, 10) : 0;
    int64_t period = quota > 0 ? strtoll(rest, NULL, 10) : 0;
    return period > 0 ? bm_ceil_div(quota, period) : 0;
}

/* The least limit in `file` of our version 2 control group and the groups above it. */
static int64_t tightest_limit(const char *file, int64_t (*limit_in)(const char *), int64_t least) {
    char group[LINE_BYTES], path[2 * LINE_BYTES];
    if (!read_labelled("/proc/self/cgroup", "0::", group))
        group[0] = '\0';
    for (char *cut = group + strlen(group); cut; cut = strrchr(group, '/')) {
        *cut = '\0';
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, file);
        int64_t limit = limit_in(path);
        least = limit ? bm_min(least, limit) : least;
    }
    return least;
}

int bm_usable_cores(void) {
    cpu_set_t allowed;
    int64_t cores =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    int64_t old_quota = read_number("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "");
    int64_t old_period = read_number("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "");
    if (old_quota && old_period)
        cores = bm_min(cores, bm_ceil_div(old_quota, old_period));
    return (int)bm_max(tightest_limit("cpu.max", core_limit_in, cores), 1);
}

int64_t bm_available_memory(void) {
    int64_t available = read_number("/proc/meminfo", "MemAvailable:") * BM_KIB;
    if (!available)
        available = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    int64_t old_limit = memory_limit_in("/sys/fs/cgroup/memory/memory.limit_in_bytes");
    return tightest_limit("memory.max", memory_limit_in, old_limit ? bm_min(available, old_limit) : available);
}

int64_t bm_resident_memory(void) {
    return read_number("/proc/self/status", "VmRSS:") * BM_KIB;
}

/* Not getrusage, whose figure is inherited from the process that started this one. */
int64_t bm_peak_memory(void) {
    return read_number("/proc/self/status", "VmHWM:") * BM_KIB;
}

void bm_trim_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

#endif

void bm_allow_open_files(int64_t count) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= (rlim_t)count)
        return;
    limit.rlim_cur = limit.rlim_max < (rlim_t)count ? limit.rlim_max : (rlim_t)count;
    setrlimit(RLIMIT_NOFILE, &limit);
}

double bm_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
