#include "base/control_group.h"

#include "base/sizes.h"
#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>

enum { LINE_BYTES = 1024, PATH_BYTES = 4 * LINE_BYTES };

/* One of the numbers on a file's first line. 0 where there is none, as for "max", or where it is -1. */
static int64_t number_in(const char *folder, const char *name, int index) {
    char path[PATH_BYTES + 64], line[LINE_BYTES] = "", *rest = line;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    int64_t number = 0;
    for (bool read = file && fgets(line, sizeof line, file); read && index-- >= 0;)
        number = strtoll(rest, &rest, 10);
    if (file)
        fclose(file);
    return bm_max(number, 0);
}

static int64_t memory_in(const char *folder, int version) {
    return number_in(folder, version == 2 ? "memory.max" : "memory.limit_in_bytes", 0);
}

static int64_t cores_in(const char *folder, int version) {
    int64_t quota = number_in(folder, version == 2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    int64_t period = version == 2 ? number_in(folder, "cpu.max", 1) : number_in(folder, "cpu.cfs_period_us", 0);
    return period ? bm_ceil_div(quota, period) : 0;
}

/* Lines read "0::/path" for version 2, whose controller is "", and "3:cpu,cpuacct:/path" for version 1. */
static void find_group(const char *root, const char *controller, char group[LINE_BYTES]) {
    char path[PATH_BYTES], line[LINE_BYTES];
    snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
    FILE *file = fopen(path, "re");
    *group = '\0';
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        for (char *controllers = strsep(&rest, ":"); controllers && rest;)
            if (bm_equal(strsep(&controllers, ","), controller))
                snprintf(group, LINE_BYTES, "%.*s", (int)strcspn(rest, "\n"), rest);
    }
    if (file)
        fclose(file);
}

/* A container may have its own group mounted as the top, so folders that are missing are passed over. */
static int64_t tightest(const char *root, const char *controller, int64_t (*limit_in)(const char *, int)) {
    int64_t least = INT64_MAX;
    for (int version = 1; version <= 2; version++) {
        const char *mount = version == 1 ? controller : "";
        char group[LINE_BYTES], folder[PATH_BYTES];
        find_group(root, mount, group);
        for (char *cut = group + strlen(group); cut; cut = strrchr(group, '/')) {
            *cut = '\0';
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, mount, group);
            int64_t limit = limit_in(folder, version);
            least = limit ? bm_min(least, limit) : least;
        }
    }
    return least;
}

int64_t bm_group_memory(const char *root) {
    return tightest(root, "memory", memory_in);
}

int64_t bm_group_cores(const char *root) {
    return tightest(root, "cpu", cores_in);
}
