/* The steps of a repair. Private to this folder. */
#pragma once

#include "check/steps.h"
#include "output/output.h"

typedef enum bm_treatment {
    BM_COPY_BYTES,
    BM_DECODE,       /* `weight`, which is quantized in the original, into floats */
    BM_RESCALE,      /* E4M3 block scales, times `ratio` */
    BM_MIDDLE_ZEROS, /* every field of `bits` bits becomes `field` */
} bm_treatment;

/* One tensor of the mended checkpoint. */
typedef struct bm_patch {
    bm_tensor tensor; /* `file` counts the model's files */
    bm_treatment treatment;
    const bm_store *store;
    const bm_tensor *from;
    const bm_weight *weight;
    float ratio;
    int bits, field;
    float added_error; /* set when it is written: the largest relative change of a rescaled scale */
} bm_patch;

typedef struct bm_mending {
    const bm_audit *audit;
    BM_LIST(bm_patch) patches; /* at first one for each of the store's tensors, in its order */
    BM_LIST(bm_entry) entries; /* the matrices as they will be */
    bool zeros_less_one;       /* the label of GPTQ's layout, as it will be */
    bool restored_matrices;
    size_t left_out; /* patches that were removed, since their file is copied whole */
    bm_plan plan;    /* only what an output needs */
    bm_json *repairs;
} bm_mending;

void bm_note_repair(bm_mending *mending, bm_fault_id fault, int64_t count, bool exact, const char *format, ...)
    BM_PRINTF(5);

/* Whether the model's file `file` is a tower's that lies in a subfolder, as OptiQ's MTP layer does. */
static inline bool bm_is_in_subfolder(const bm_audit *audit, int32_t file) {
    return audit->model->naming && strchr(audit->model->store->files.items[file].name, '/');
}

/* mend_tensors.c: F2, V1, V3 and T1. */
bool bm_mend_tensors(bm_mending *mending, bm_error *err);

/* mend_files.c: the plan's documents and side files. */
bool bm_mend_files(bm_mending *mending, bm_error *err);
