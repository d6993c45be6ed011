/* fuzzer --target=NAME --fixtures=FOLDER [--script=PATTERN] [libFuzzer's flags] CORPUS... It changes into that
 * folder, so give whole paths. scripts/fuzz runs it. */
#include "fuzz.h"
#include "trees.h"

static const fuzz_target *target;

static const char *flag(int argc, char **argv, const char *prefix) {
    for (int i = 1; i < argc; i++)
        if (bm_starts_with(argv[i], prefix))
            return argv[i] + strlen(prefix);
    return "";
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    REQUIRE((target = find_target(flag(*argc, *argv, "--target="))));
    REQUIRE(chdir(flag(*argc, *argv, "--fixtures=")) == 0);
    verbose = bm_equal(flag(*argc, *argv, "--verbose="), "1");
    setenv("HF_HUB_OFFLINE", "1", 1);
    load_words(flag(*argc, *argv, "-dict="));
    load_script(flag(*argc, *argv, "--script="));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size)
        return 0;
    const fuzz_job *job = &target->jobs[*data % target->job_count];
    bm_shortage_set(false);
    remove_tree("in");
    remove_tree("out");
    if (unpack_archive(data + 1, size - 1) || !job->reads_weights)
        run_job(job);
    return 0;
}
