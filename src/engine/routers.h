/* A model's routers: the tensors that know its experts by number, and the rules that their count must obey. */
#pragma once

#include "source/source.h"

enum { BM_ROUTER_TENSORS = 4 };

typedef struct bm_router {
    int32_t layer;
    const bm_weight *by_expert[BM_ROUTER_TENSORS]; /* the matrix, then others with an entry for each expert, or NULL */
    const bm_weight *table;                        /* [vocabulary][chosen] numbers of experts; or NULL */
    int64_t experts, chosen, capacity;
    int64_t groups, kept_groups, group_scores, idle; /* as in bm_router_settings */
} bm_router;

typedef BM_LIST(bm_router) bm_routers;

/* Appends them in the order of the layers. It fails where bm_network_build would. */
bool bm_list_routers(const bm_source *source, bm_routers *routers, bm_error *err);
