/* GGUF's quantized types. A row of such a tensor is a run of blocks, each with its own scales inside it. */
#pragma once

#include <stdint.h>

typedef struct bm_block_type {
    int32_t id;             /* in a GGUF file's tensor table */
    const char *name;       /* as llama.cpp prints it: "Q4_K" */
    int32_t weights, bytes; /* of one block */
} bm_block_type;

/* The ids of the types that bitmill decodes and writes. */
enum {
    BM_Q4_0 = 2,
    BM_Q4_1 = 3,
    BM_Q5_0 = 6,
    BM_Q5_1 = 7,
    BM_Q8_0 = 8,
    BM_Q2_K = 10,
    BM_Q3_K = 11,
    BM_Q4_K = 12,
    BM_Q5_K = 13,
    BM_Q6_K = 14,
    BM_IQ4_NL = 20,
    BM_IQ4_XS = 23,
    BM_GGUF_MXFP4 = 39,
    BM_GGUF_NVFP4 = 40
};

/* Both give NULL for a plain number type, and for one that is unknown. They also know the types that bitmill cannot
 * decode, such as IQ2_XS, so that those can be sized and refused by name. A name may be in either case. */
const bm_block_type *bm_block_type_by_id(int64_t id);
const bm_block_type *bm_block_type_named(const char *name);
