/* A checkpoint's tensors against those that its family's "forward" section derives from its config. */
#include "check/steps.h"

#include "engine/architecture.h"

typedef struct {
    bm_findings *findings;
    bool experts_counted; /* the comparison of experts with their siblings has found a gap already */
} comparison;

static void record(void *context, bm_mismatch kind, const char *tensor, const char *predicate) {
    static const bm_fault_id FAULTS[] = {[BM_TENSOR_MISSING] = BM_PART_MISSING,
                                         [BM_EXPERT_MISSING] = BM_NO_EXPERT,
                                         [BM_TENSOR_MISSHAPEN] = BM_WRONG_SHAPE,
                                         [BM_TENSOR_STRAY] = BM_STRAY_TENSOR,
                                         [BM_PREFIX_UNKNOWN] = BM_FOREIGN_PREFIX};
    const comparison *work = context;
    if (kind != BM_EXPERT_MISSING || !work->experts_counted)
        bm_report(work->findings, FAULTS[kind], BM_ERROR, tensor, "it %s", predicate);
}

bool bm_check_described(bm_audit *audit, bool *done, bm_error *err) {
    comparison work = {&audit->findings, bm_found(&audit->findings, BM_NO_EXPERT) > 0};
    bm_name skipped;
    if (!bm_compare_with_config(audit->model, record, &work, &skipped, err))
        return false;
    *done = !*skipped.text;
    if (!*done)
        bm_report_skipped(&audit->findings, "whether each tensor is as its config implies: T3", skipped.text);
    return true;
}
