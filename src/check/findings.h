/* The faults that a checkpoint can have, and the findings of one check. Repeats of a fault are counted, not listed. */
#pragma once

#include "base/json.h"

typedef enum bm_severity { BM_ERROR, BM_WARNING, BM_NOTE, BM_SEVERITY_COUNT } bm_severity;

typedef enum bm_fault_id {
    BM_UNDECODABLE,
    BM_UNDECLARED,
    BM_FOREIGN_LAYOUT,
    BM_OTHER_SCHEME,
    BM_COPIES_DIFFER,
    BM_STRAY_FIELD,
    BM_WRONG_WIDTH,
    BM_WRONG_SHAPE_RECORD,
    BM_UNDECLARED_ORDER,
    BM_FLOAT_NOT_EXCLUDED,
    BM_PACKED_EXCLUDED,
    BM_TARGETS_MISLEAD,
    BM_IDLE_ENTRY,
    BM_DRAFT_BY_PARTS,
    BM_OVERRIDE_WRONG,
    BM_UNREAD_COPY_DIFFERS,
    BM_ROPE_UNREAD,
    BM_EXPERT_NAMES,
    BM_UNIT_SCHEMES,
    BM_UNIT_TENSOR_SCALES,
    BM_UNIT_INPUT_SCALES,
    BM_NO_INPUT_SCALE,
    BM_NO_EXPERT,
    BM_BAD_SCALE,
    BM_BAD_WEIGHT,
    BM_INFINITE_PARAMETER,
    BM_ALL_SCALES_ZERO,
    BM_ABSURD_WEIGHTS,
    BM_ABSURD_INPUT_SCALE,
    BM_BLANK_MATRIX,
    BM_FLUSHED_SCALES,
    BM_BAD_GROUP_INDEX,
    BM_ERASED_GROUP,
    BM_ZEROS_OFF_BY_ONE,
    BM_ZEROS_NOT_MIDDLE,
    BM_PACKED_ROUTER,
    BM_NARROW_END,
    BM_PART_MISSING,
    BM_NO_MTP,
    BM_TENSOR_LOST,
    BM_TENSOR_ALTERED,
    BM_NORMS_TRAINED,
    BM_CONFIG_DRIFT,
    BM_TYPE_CHANGED,
    BM_WRONG_SHAPE,
    BM_STRAY_TENSOR,
    BM_FOREIGN_PREFIX,
    BM_BAD_GROUP,
    BM_CANNOT_CUT,
    BM_NO_KERNEL,
    BM_STALE_CONFIG,
    BM_SOURCE_MISREAD,
    BM_CONVENTION_LOST,
    BM_MOVED_FAR,
    BM_NORMS_SHIFTED,
    BM_MTP_SHIFTS_NORMS,
    BM_FILE_MISSING,
    BM_FILE_UNFINISHED,
    BM_NAMED_FILE_MISSING,
    BM_INDEX_WRONG,
    BM_SIDE_FILE_LOST,
    BM_SIDE_FILE_CHANGED,
    BM_TOKENIZER_CUTS,
    BM_TEMPLATES_DIFFER,
    BM_FAULT_COUNT
} bm_fault_id;

enum { BM_NAMED_TENSORS = 8 };

typedef struct bm_finding {
    int64_t count;
    bm_text message;                   /* about the first: what was found, and what was expected */
    bm_text tensors[BM_NAMED_TENSORS]; /* the first few tensors or files */
} bm_finding;

/* Zero-initialise. For one thread at a time. */
typedef struct bm_findings {
    bm_finding found[BM_FAULT_COUNT][BM_SEVERITY_COUNT];
    bm_json *skipped; /* a list of {"check", "reason"} */
    bool header_only; /* --fix mends only what bm_is_header_fault says */
} bm_findings;

/* The faults that --fix mends in a self-describing file. */
static inline bool bm_is_header_fault(bm_fault_id fault) {
    return fault == BM_CONFIG_DRIFT || fault == BM_SIDE_FILE_CHANGED || fault == BM_NO_KERNEL;
}

void bm_report(bm_findings *findings, bm_fault_id fault, bm_severity severity, const char *tensor, const char *format,
               ...) BM_PRINTF(5);

/* A check that did not run, or not on everything. */
void bm_report_skipped(bm_findings *findings, const char *check, const char *reason);

/* How many tensors have the fault, as an error or a warning. */
static inline int64_t bm_found(const bm_findings *findings, bm_fault_id fault) {
    return findings->found[fault][BM_ERROR].count + findings->found[fault][BM_WARNING].count;
}

/* How many different findings have this severity. */
int bm_findings_count(const bm_findings *findings, bm_severity severity);

/* The name of the fault's kind in docs/check.md: "C2". */
const char *bm_fault_kind(bm_fault_id fault);

/* Adds "findings", the gravest first, "errors" and "skipped". */
bool bm_findings_write(const bm_findings *findings, bm_json *result, bm_error *err);
void bm_findings_free(bm_findings *findings);
