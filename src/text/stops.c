#include "text/stops.h"

/* `eos_token_id` is one number or a list. */
static bool add_stops(bm_tokens *stops, const bm_json *config, bm_error *err) {
    const bm_json *ids = bm_json_get(config, "eos_token_id");
    bool listed = bm_json_type_of(ids) == BM_JSON_ARRAY;
    for (size_t i = 0; i < (listed ? bm_json_count(ids) : 1); i++) {
        int64_t id = bm_json_integer(listed ? bm_json_at(ids, i) : ids, -1);
        if (id >= 0 && id <= INT32_MAX && !bm_tokens_append(stops, (int32_t)id, err))
            return false;
    }
    return true;
}

bool bm_add_stops(const bm_store *model, const bm_json *text_config, bm_tokens *stops, bm_error *err) {
    bm_json *generation = NULL;
    bool ok = bm_store_load_json(model, "generation_config.json", &generation, err) &&
              add_stops(stops, generation, err) && add_stops(stops, text_config, err) &&
              add_stops(stops, model->config, err);
    bm_json_free(generation);
    return ok;
}

/* The tokenizer's end token closes a turn, though the config of a tuned model may still name only its base's. */
bool bm_add_end_of_turn(const bm_chat *chat, bm_tokenizer *tokenizer, bm_tokens *stops, bm_error *err) {
    const char *text = bm_chat_end_token(chat);
    size_t before = stops->count;
    bool ok = !text || bm_tokenizer_encode(tokenizer, text, strlen(text), stops, err);
    if (stops->count > before + 1)
        stops->count = before;
    return ok;
}
