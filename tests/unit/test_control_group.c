/* Limits are read from copies of /proc and /sys as Slurm, Docker and systemd lay them out. */
#include "base/control_group.h"
#include "base/file.h"
#include "sandbox.h"

static void put_in(const char *folder, const char *name, const char *text) {
    bm_error err;
    char path[512];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    assert_true(bm_make_folder(folder, &err));
    put_file(path, text);
}

static void a_job_below_the_top_in_version_1(void **state) {
    (void)state;
    put_in("a/proc/self", "cgroup",
           "9:cpuset:/other\n7:memory:/slurm/job_5/step_0\n3:cpu,cpuacct:/slurm/job_5\n0::/\n");
    put_in("a/sys/fs/cgroup/memory", "memory.limit_in_bytes", "9223372036854771712\n");
    put_in("a/sys/fs/cgroup/memory/slurm/job_5", "memory.limit_in_bytes", "4294967296\n");
    put_in("a/sys/fs/cgroup/memory/slurm/job_5/step_0", "memory.limit_in_bytes", "9223372036854771712\n");
    put_in("a/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "-1\n");
    put_in("a/sys/fs/cgroup/cpu", "cpu.cfs_period_us", "100000\n");
    put_in("a/sys/fs/cgroup/cpu/slurm/job_5", "cpu.cfs_quota_us", "250000\n");
    put_in("a/sys/fs/cgroup/cpu/slurm/job_5", "cpu.cfs_period_us", "100000\n");
    assert_int_equal(bm_group_memory("a"), 4294967296);
    assert_int_equal(bm_group_cores("a"), 3);
}

static void a_container_whose_group_is_the_top(void **state) {
    (void)state;
    put_in("b/proc/self", "cgroup", "7:memory:/docker/0123\n");
    put_in("b/sys/fs/cgroup/memory", "memory.limit_in_bytes", "1000\n");
    assert_int_equal(bm_group_memory("b"), 1000);
    assert_int_equal(bm_group_cores("b"), INT64_MAX);
}

static void version_2(void **state) {
    (void)state;
    put_in("c/proc/self", "cgroup", "0::/user.slice/job\n");
    put_in("c/sys/fs/cgroup/user.slice", "memory.max", "2000\n");
    put_in("c/sys/fs/cgroup/user.slice", "cpu.max", "max 100000\n");
    put_in("c/sys/fs/cgroup/user.slice/job", "memory.max", "max\n");
    put_in("c/sys/fs/cgroup/user.slice/job", "cpu.max", "150000 100000\n");
    assert_int_equal(bm_group_memory("c"), 2000);
    assert_int_equal(bm_group_cores("c"), 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_below_the_top_in_version_1),
        cmocka_unit_test(a_container_whose_group_is_the_top),
        cmocka_unit_test(version_2),
    };
    return cmocka_run_group_tests(tests, enter_sandbox, leave_sandbox);
}
