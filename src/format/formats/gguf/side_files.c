/* What a checkpoint has beside config.json and tokenizer.json, made from a file's header: for chat, and for an output
 * in another format. */
#include "format/formats/gguf/gguf.h"

#include "base/sizes.h"

static const char TEMPLATE[] = "tokenizer.chat_template";

bm_span bm_gguf_special_token(const bm_metadata *metadata, const char *key) {
    const bm_metadata_list *tokens = bm_metadata_find_list(metadata, BM_GGUF_TOKENIZER "tokens", BM_META_STRING);
    int64_t id = bm_json_get_integer(metadata->values, key, -1);
    if (!tokens || id < 0 || id >= tokens->count)
        return (bm_span){"", 0};
    bm_span rest = bm_span_of(&tokens->bytes), token = bm_metadata_take_string(&rest);
    while (id-- > 0)
        token = bm_metadata_take_string(&rest);
    return token;
}

/* One text, or if there are named ones too, a list of them all. */
static void put_templates(const bm_metadata *metadata, bm_json *config) {
    bm_json *all = bm_json_new_array();
    for (bm_json_member m = bm_json_first(metadata->values); m.key; m = bm_json_next(m)) {
        const char *rest = bm_starts_with(m.key, TEMPLATE) ? m.key + strlen(TEMPLATE) : NULL;
        if (!rest || (*rest && *rest != '.') || !bm_json_string(m.value))
            continue;
        bm_json *named = bm_json_append(all, bm_json_new_object());
        bm_json_put_string(named, "name", *rest ? rest + 1 : "default");
        bm_json_put_copy(named, "template", m.value);
    }
    bool usual = bm_json_count(all) == 1 && bm_json_get_string(metadata->values, TEMPLATE);
    if (bm_json_count(all))
        bm_json_put_copy(config, "chat_template", usual ? bm_json_get(metadata->values, TEMPLATE) : all);
    bm_json_free(all);
}

/* Takes `json`. */
static bool embed(bm_store *store, const char *name, bm_json *json, bm_error *err) {
    bm_text *text = bm_json_check(json, err) ? bm_place_embed(&store->place, name, err) : NULL;
    bool ok = text && bm_json_write(json, (bm_json_style){.indent = 2, .final_newline = true}, text, err);
    bm_json_free(json);
    return ok;
}

bool bm_gguf_make_side_files(bm_store *store, bm_error *err) {
    static const char *const TOKENS[][2] = {{BM_GGUF_TOKENIZER "bos_token_id", "bos_token"},
                                            {BM_GGUF_TOKENIZER "eos_token_id", "eos_token"},
                                            {BM_GGUF_TOKENIZER "unknown_token_id", "unk_token"},
                                            {BM_GGUF_TOKENIZER "padding_token_id", "pad_token"}};
    static const char *const IDS[] = {"bos_token_id", "eos_token_id"};
    bm_json *tokenizer = bm_json_new_object();
    bm_json_put_string(tokenizer, "tokenizer_class", "PreTrainedTokenizerFast");
    bm_json_put_boolean(tokenizer, "clean_up_tokenization_spaces", false);
    for (size_t i = 0; i < BM_COUNT(TOKENS); i++) {
        bm_span token = bm_gguf_special_token(&store->metadata, TOKENS[i][0]);
        if (token.length && token.length < sizeof(bm_name))
            bm_json_put_string(tokenizer, TOKENS[i][1], bm_name_of("%.*s", (int)token.length, token.data).text);
    }
    put_templates(&store->metadata, tokenizer);
    if (!embed(store, "tokenizer_config.json", tokenizer, err))
        return false;
    bm_json *generation = bm_json_new_object();
    for (size_t i = 0; i < BM_COUNT(IDS); i++)
        if (bm_json_get(store->config, IDS[i]))
            bm_json_put_copy(generation, IDS[i], bm_json_get(store->config, IDS[i]));
    return embed(store, "generation_config.json", generation, err);
}
