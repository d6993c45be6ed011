/* What the tools that run a model on a file of token ids share. */
#pragma once

#include "base/sizes.h"
#include "engine/pass.h"

#include <stdio.h>

/* `words` are the tool's own arguments, those after LENGTH. */
typedef bool pass_work(const bm_network *network, const bm_machine *machine, bm_pass pass, char **words, bm_error *err);

/* For a command line that starts MODEL IDS LENGTH. Gives the exit status. */
static inline int run_pass_tool(char **argv, int64_t length, pass_work *work) {
    bm_error err;
    bm_kernels kernels;
    bm_kernels_select(NULL, &kernels);
    bm_machine machine = {.kernels = &kernels, .pool = bm_pool_new(2, &err), .memory = 8 * BM_GIB};
    bm_text ids = {0};
    bm_source *source =
        machine.pool && bm_read_file(argv[2], BM_GIB, &ids, &err) ? bm_source_open(argv[1], NULL, NULL, &err) : NULL;
    bm_network *network = source ? bm_network_build(source, &err) : NULL;
    bm_pass pass = {.ids = (const int32_t *)ids.data, .sequences = (int64_t)ids.length / 4 / length, .length = length};
    bool ok = network && work(network, &machine, pass, argv + 4, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    bm_network_free(network);
    bm_source_close(source);
    bm_text_free(&ids);
    bm_pool_free(machine.pool);
    return !ok;
}
