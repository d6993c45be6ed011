#include "plan/methods.h"

#include "plan/optiq.h"
#include "rounding/nearest.h"
#include "rounding/search.h"

const bm_allocator_traits BM_ALLOCATORS[BM_ALLOCATOR_COUNT] = {
    [BM_ALLOCATOR_OPTIQ] = {"optiq", "mlx", "4,8", 5.0, bm_optiq_vet, bm_optiq_allocate},
    [BM_ALLOCATOR_RULES] = {.name = "rules"},
    [BM_ALLOCATOR_MEASURED] = {.name = "measured"},
};

const bm_method_traits BM_METHODS[BM_METHOD_COUNT] = {
    [BM_NEAREST] = {"nearest", bm_round_nearest, NULL},
    [BM_OPTIQ_SEARCH] = {"optiq", bm_round_optiq, bm_optiq_covers},
    [BM_SEARCH] = {.name = "search"},
    [BM_WEIGHTED] = {.name = "weighted"},
    [BM_TUNED] = {.name = "tuned"},
};

bm_allocator bm_allocator_named(const char *name) {
    for (int i = 0; name && i < BM_ALLOCATOR_COUNT; i++)
        if (bm_equal(name, BM_ALLOCATORS[i].name))
            return (bm_allocator)i;
    return BM_NO_ALLOCATOR;
}
