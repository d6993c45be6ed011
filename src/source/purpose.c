#include "source/purpose.h"

#include "base/sizes.h"

/* How an architecture's name ends. The first match holds, and a name that matches none predicts tokens. */
static const struct {
    const char *suffix;
    bm_purpose purpose;
} SUFFIXES[] = {
    {"ChatModel", BM_PREDICTS_TOKENS},
    {"LMHeadModel", BM_PREDICTS_TOKENS},
    {"Classification", BM_CLASSIFIES},
    {"ClassificationModel", BM_CLASSIFIES},
    {"ForQuestionAnswering", BM_CLASSIFIES},
    {"ForMultipleChoice", BM_CLASSIFIES},
    {"ForRewardModeling", BM_CLASSIFIES},
    {"RewardModel", BM_CLASSIFIES},
    {"ForRanking", BM_CLASSIFIES},
    {"ForTextEncoding", BM_EMBEDS},
    {"ForRetrieval", BM_EMBEDS},
    {"Embedding", BM_EMBEDS},
    {"Model", BM_EMBEDS},
};

bm_purpose bm_source_purpose(const bm_source *source) {
    const char *architecture = bm_json_string(bm_json_at(bm_json_get(source->config, "architectures"), 0));
    for (size_t i = 0; architecture && i < BM_COUNT(SUFFIXES); i++)
        if (bm_ends_with(architecture, SUFFIXES[i].suffix))
            return SUFFIXES[i].purpose;
    /* sentence-transformers loads the bare model under any name, so its embedders often keep "ForCausalLM". */
    return !source->head && bm_store_has_file(source->store, "modules.json") ? BM_EMBEDS : BM_PREDICTS_TOKENS;
}

const char *bm_source_class(const bm_source *source) {
    const char *type = bm_json_get_string(source->config, "model_type");
    return type ? bm_json_get_string(bm_targets_setting(&source->family->targets, "transformers", "classes"), type)
                : NULL;
}

bool bm_source_is_draft(const bm_source *source) {
    static const char *const WORDS[] = {"Eagle", "EAGLE", "Draft", "Medusa", "Speculator", "MTP", "NextN", NULL};
    const char *architecture = bm_json_string(bm_json_at(bm_json_get(source->config, "architectures"), 0));
    return architecture && bm_contains_any(architecture, WORDS);
}
