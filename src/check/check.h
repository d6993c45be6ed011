/* Auditing a checkpoint of any format. docs/check.md lists the checks. */
#pragma once

#include "base/machine.h"
#include "check/findings.h"
#include "runtime/runtime.h"
#include "source/source.h"

/* What was learnt of one stored module, which a repair goes by. */
typedef struct bm_measured {
    float tensor_scale, input_scale; /* as stored; 0 if there is none */
    float peaks[2];                  /* the largest magnitude among its scales, and among its biases */
    int64_t flushed_scales;          /* its subnormal E4M3 scales */
    int8_t zero_shift;               /* by how much its zero points, read as labelled, are too high: -1, 0 or 1 */
    bool uneven_zeros;               /* it is declared symmetric, and its zero points are not all the same */
    bool damaged;                    /* it holds a value that is not finite, or is not what the source has */
} bm_measured;

/* Set the first group of members and zero the rest. */
typedef struct bm_audit {
    const bm_source *model;    /* opened as tolerant */
    const bm_source *original; /* or NULL */
    const bm_runtime *runtime; /* if one was asked about; the format's usual one then earns only warnings */
    int ranks;                 /* 0 if not asked about */
    const bm_machine *machine;

    bm_findings findings;
    const bm_format *format;         /* NULL if the checkpoint is a release that bitmill does not write */
    const bm_runtime *loader;        /* `runtime`, or else the usual one; NULL if no stock runtime loads the format */
    BM_LIST(bm_entry) entries;       /* the model's matrices, under their stored names */
    BM_LIST(size_t) stored_at;       /* for each entry, its place in model->stored */
    bm_measured *measured;           /* for each of model->stored */
    BM_LIST(const bm_weight *) lost; /* the original's weights that the model lacks */
    bm_metadata amendments;          /* of a self-describing model: the keys that differ, as the original gives them */
    bm_json *working_ranks;          /* the usual tensor-parallel sizes that the loader can cut it for; or NULL */
    bm_json *errors;                 /* from each quantized matrix's name to its relative error against the original */
} bm_audit;

/* Each fails only if it cannot do its work: what it finds goes into `findings`. Headers come first. */
bool bm_audit_headers(bm_audit *audit, bm_error *err);
bool bm_audit_values(bm_audit *audit, bm_error *err);
void bm_audit_free(bm_audit *audit);

/* Refuses, as unsound, a source with an error that its output would inherit or hide, such as a missing layer. With
 * `samples` it reads a few bytes of each matrix too, to find an unfinished download. */
bool bm_refuse_gaps(const bm_source *source, const bm_machine *machine, bool samples, bm_error *err);
