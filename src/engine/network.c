#include "engine/network.h"

#include <stdlib.h>

void bm_stage_mark_last_readers(bm_stage *stage) {
    bm_step *steps = stage->steps.items;
    for (size_t at = 0; at < stage->steps.count; at++)
        for (unsigned i = 0; i < BM_STEP_INPUTS; i++) {
            bool wanted = !steps[at].in[i].id;
            for (unsigned j = 0; j < i; j++)
                wanted |= steps[at].in[j].id == steps[at].in[i].id;
            for (size_t later = at + 1; later < stage->steps.count && !wanted; later++)
                for (int j = 0; j < BM_STEP_INPUTS; j++)
                    wanted |= steps[later].in[j].id == steps[at].in[i].id;
            steps[at].last_reader |= wanted ? 0 : 1U << i;
        }
}

void bm_network_free(bm_network *network) {
    if (!network)
        return;
    for (int32_t i = 0; i < network->stage_count; i++)
        free(network->stages[i].steps.items);
    bm_arena_free(&network->arena);
    free(network);
}
