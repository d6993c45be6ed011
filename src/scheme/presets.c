#include "scheme/presets.h"

#include "base/sizes.h"
#include "base/text.h"

#include <strings.h>

typedef struct {
    const char *name, *scheme;
} preset;

static const preset PRESETS[] = {
    {"W2A16", "int2-g128"},  {"W3A16", "int3-g128"},          {"W4A16", "int4-g128"},
    {"W5A16", "int5-g128"},  {"W6A16", "int6-g128"},          {"W7A16", "int7-g128"},
    {"W8A16", "int8-g128"},  {"W4A16_ASYM", "uint4-g128"},    {"W8A8", "int8-channel:dynamic"},
    {"FP8", "fp8"},          {"FP8_DYNAMIC", "fp8-channel"},  {"FP8_BLOCK", "fp8-block"},
    {"NVFP4A16", "nvfp4"},   {"MXFP4A16", "mxfp4"},           {"MXFP8A16", "mxfp8"},
    {"UNQUANTIZED", "keep"}, {"INT8", "int8-channel:dynamic"}};

static const preset HOMONYMS[] = {{"NVFP4", "nvfp4-a4"}, {"MXFP4", "mxfp4:dynamic"}, {"MXFP8", "mxfp8:dynamic"}};

/* Each with the nearest that can be written. */
static const preset UNWRITTEN[] = {
    {"W2A4", "W2A16"},         {"W2A8", "W2A16"},     {"W3A4", "W3A16"},   {"W3A8", "W3A16"}, {"W4A4", "W4A16"},
    {"W4A8", "W4A16"},         {"W4AFP8", "W4A16"},   {"W5A8", "W5A16"},   {"W6A8", "W6A16"}, {"W7A8", "W7A16"},
    {"MXFP4xFP8", "MXFP4A16"}, {"MXFP6A16", "W6A16"}, {"MXFP6A8", "W6A16"}};

bool bm_compressor_preset(const char *name, const char **scheme, bm_error *err) {
    *scheme = NULL;
    for (const preset *p = PRESETS; p < PRESETS + BM_COUNT(PRESETS); p++)
        *scheme = strcasecmp(name, p->name) ? *scheme : p->scheme;
    for (const preset *p = UNWRITTEN; p < UNWRITTEN + BM_COUNT(UNWRITTEN); p++)
        if (!strcasecmp(name, p->name))
            return bm_fail(
                err, BITMILL_ERROR_UNSUPPORTED,
                "bitmill does not write llm-compressor's preset %s; the nearest that it does are %s and W8A8", p->name,
                p->scheme);
    return true;
}

const char *bm_compressor_homonym(const char *name) {
    for (const preset *p = HOMONYMS; p < HOMONYMS + BM_COUNT(HOMONYMS); p++)
        if (bm_equal(name, p->name))
            return p->scheme;
    return NULL;
}
