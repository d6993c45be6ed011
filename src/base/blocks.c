#include "base/blocks.h"

#include "base/sizes.h"

#include <stddef.h>
#include <strings.h>

static const bm_block_type TYPES[] = {
    {BM_Q4_0, "Q4_0", 32, 18},
    {BM_Q4_1, "Q4_1", 32, 20},
    {BM_Q5_0, "Q5_0", 32, 22},
    {BM_Q5_1, "Q5_1", 32, 24},
    {BM_Q8_0, "Q8_0", 32, 34},
    {BM_Q2_K, "Q2_K", 256, 84},
    {BM_Q3_K, "Q3_K", 256, 110},
    {BM_Q4_K, "Q4_K", 256, 144},
    {BM_Q5_K, "Q5_K", 256, 176},
    {BM_Q6_K, "Q6_K", 256, 210},
    {BM_IQ4_NL, "IQ4_NL", 32, 18},
    {BM_IQ4_XS, "IQ4_XS", 256, 136},
    {BM_GGUF_MXFP4, "MXFP4", 32, 17},
    {BM_GGUF_NVFP4, "NVFP4", 64, 36},
    /* Codebooks, ternary and binary weights, which have no scheme. */
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {29, "IQ1_M", 256, 56},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {41, "Q1_0", 128, 18},
    {42, "Q2_0", 64, 18},
};

const bm_block_type *bm_block_type_by_id(int64_t id) {
    for (size_t i = 0; i < BM_COUNT(TYPES); i++)
        if (TYPES[i].id == id)
            return &TYPES[i];
    return NULL;
}

const bm_block_type *bm_block_type_named(const char *name) {
    for (size_t i = 0; i < BM_COUNT(TYPES); i++)
        if (strcasecmp(TYPES[i].name, name) == 0)
            return &TYPES[i];
    return NULL;
}
