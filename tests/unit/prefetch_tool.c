/* Tells the prefetcher that a pass has come to the third layer's first matrix, under a cap of 64 MiB, and prints the
 * offset and size of each read that it makes of the first 16 MiB. The library is linked statically, so it calls the
 * function defined here.
 *
 *     prefetch_tool MODEL IDS LENGTH forward|backward */
#include "pass_tool.h"

#include "base/sizes.h"

#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t was_read = PTHREAD_COND_INITIALIZER;
static int64_t wanted;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
ssize_t pread(int descriptor, void *data, size_t bytes, off_t offset) {
    pthread_mutex_lock(&lock);
    if (wanted > 0)
        printf("%lld %zu\n", (long long)offset, bytes);
    wanted -= (int64_t)bytes;
    pthread_cond_signal(&was_read);
    pthread_mutex_unlock(&lock);
    return preadv(descriptor, &(struct iovec){data, bytes}, 1, offset);
}

static bool run(const bm_network *network, const bm_machine *machine, bm_pass pass, char **words, bm_error *err) {
    (void)pass;
    bm_machine small = *machine;
    small.memory = 64 * BM_MIB;
    const bm_step *step = network->stages[3].steps.items;
    while (!step->linears)
        step++;
    bm_prefetch *prefetch = NULL;
    if (!bm_prefetch_start(&prefetch, network, &small, err))
        return false;
    pthread_mutex_lock(&lock);
    wanted = 16 * BM_MIB;
    bm_prefetch_follow(prefetch, step->linears->matrix, bm_equal(words[0], "backward"));
    while (prefetch && wanted > 0)
        pthread_cond_wait(&was_read, &lock);
    pthread_mutex_unlock(&lock);
    bm_prefetch_stop(prefetch);
    return true;
}

int main(int argc, char **argv) {
    return argc == 5 ? run_pass_tool(argv, strtol(argv[3], NULL, 10), run) : 2;
}
