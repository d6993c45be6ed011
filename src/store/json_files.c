#include "store/json_files.h"

#include "base/sizes.h"
#include "store/links.h"
#include "store/overlay.h"

static const char *const LOADED_JSON[] = {"tokenizer.json",
                                          "tokenizer_config.json",
                                          "vocab.json",
                                          "tekken.json",
                                          "special_tokens_map.json",
                                          "added_tokens.json",
                                          "generation_config.json",
                                          "preprocessor_config.json",
                                          "processor_config.json",
                                          "chat_template.json"};

/* Whether the file's outermost bracket is closed. Parsing a tokenizer would take ten times its size in memory. */
static bool scan_brackets(const bm_input *input, bool *closed, bm_error *err) {
    char piece[16 * 1024];
    int64_t depth = 0;
    bool quoted = false, escaped = false;
    for (int64_t at = 0; at < input->size && !*closed; at += (int64_t)sizeof piece) {
        int64_t bytes = bm_min(sizeof piece, input->size - at);
        if (!bm_input_read(input, at, piece, bytes, err))
            return false;
        for (int64_t i = 0; i < bytes; i++) {
            char c = piece[i];
            quoted ^= c == '"' && !escaped;
            escaped = c ? c == '\\' && !escaped : escaped; /* UTF-16 has a zero byte after the backslash */
            depth += !quoted && (c == '{' || c == '[');
            *closed |= !quoted && (c == '}' || c == ']') && --depth == 0;
        }
    }
    return true;
}

bool bm_store_find_cut_json(const bm_store *store, const char **name, bm_error *err) {
    bool ok = true;
    *name = NULL;
    for (size_t i = 0; ok && store->place.folder && store->config && !*name && i < BM_COUNT(LOADED_JSON); i++) {
        if (!bm_store_has_file(store, LOADED_JSON[i]) || bm_store_link_strays(store, LOADED_JSON[i]))
            continue;
        bm_input input = {0};
        bool closed = false;
        ok = bm_input_open(&input, bm_store_place_of(store, LOADED_JSON[i]), LOADED_JSON[i], err) &&
             bm_input_refuse_pointer(&input, err) && scan_brackets(&input, &closed, err);
        *name = closed ? NULL : LOADED_JSON[i];
        bm_input_close(&input);
    }
    return ok;
}
