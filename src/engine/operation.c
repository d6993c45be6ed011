#include "engine/operation.h"

#include <stddef.h>

const bm_op *const BM_OPS[] = {&BM_OP_NORM,
                               &BM_OP_COPY_RUNS,
                               &BM_OP_JOIN,
                               &BM_OP_SUM,
                               &BM_OP_PRODUCT,
                               &BM_OP_SCALE,
                               &BM_OP_GATE,
                               &BM_OP_GLU,
                               &BM_OP_ROTATE,
                               &BM_OP_ATTEND,
                               &BM_OP_POOL_TOKENS,
                               &BM_OP_PICK_POOLS,
                               &BM_OP_CONVOLVE,
                               &BM_OP_DELTA_RULE,
                               &BM_OP_SCAN,
                               &BM_OP_SCORE_EXPERTS,
                               &BM_OP_CHOOSE_EXPERTS,
                               &BM_OP_CHOOSE_BY_BLOCK,
                               &BM_OP_LOOK_UP_EXPERTS,
                               &BM_OP_SHARE_EXPERTS,
                               &BM_OP_WEIGH_STREAMS,
                               &BM_OP_READ_STREAMS,
                               &BM_OP_WRITE_STREAMS,
                               &BM_OP_TANH,
                               &BM_OP_XIELU,
                               &BM_OP_SPARSIFY,
                               &BM_OP_MATCH_SIZE,
                               &BM_OP_MIX,
                               &BM_OP_CHANNEL_SCAN,
                               &BM_OP_FIND_RIVALS,
                               &BM_OP_SHARE_AMONG_RIVALS,
                               &BM_OP_SUM_IDLE_SHARES,
                               NULL};

void bm_soft_cap(bm_view logits, float cap) {
    for (int64_t row = 0; cap != 0 && row < logits.rows; row++) {
        float *x = bm_view_at(logits, row, 0);
        for (int64_t i = 0; i < logits.cols; i++)
            x[i] = cap - 2 * cap / (1 + bm_exponential(2 / cap * x[i]));
    }
}
