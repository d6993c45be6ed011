#ifdef __linux__
#define _GNU_SOURCE /* NOLINT: the name is libc's, for sched_getaffinity */
#endif

#include "base/system.h"

#include "base/control_group.h"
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

void bm_advise_huge_pages(void *memory, int64_t bytes) {
    (void)memory, (void)bytes;
}

#else

#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>

enum { LINE_BYTES = 1024 };

/* The number after `label` on the first line of `path` that starts with it, or 0. */
static int64_t read_number(const char *path, const char *label) {
    FILE *file = fopen(path, "re");
    char line[LINE_BYTES];
    bool found = false;
    while (file && !found && fgets(line, LINE_BYTES, file))
        found = strncmp(line, label, strlen(label)) == 0;
    if (file)
        fclose(file);
    return found ? strtoll(line + strlen(label), NULL, 10) : 0;
}

int bm_usable_cores(void) {
    cpu_set_t allowed;
    int64_t cores =
        sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)bm_max(bm_min(cores, bm_group_cores("")), 1);
}

int64_t bm_available_memory(void) {
    int64_t available = read_number("/proc/meminfo", "MemAvailable:") * BM_KIB;
    if (!available)
        available = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return bm_min(available, bm_group_memory(""));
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

/* A smaller block may lie in malloc's heap, where the advice would outlive it and make later blocks take more. */
void bm_advise_huge_pages(void *memory, int64_t bytes) {
    const int64_t page = 2 * BM_MIB, least = 32 * BM_MIB, skipped = (int64_t)(-(uintptr_t)memory % (uintptr_t)page);
    if (bytes >= least)
        madvise((char *)memory + skipped, (size_t)bm_round_down(bytes - skipped, page), MADV_HUGEPAGE);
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
