#include "text/chat.h"

#include "base/sizes.h"
#include "text/calls.h"
#include "text/conversation.h"
#include "text/jinja/jinja.h"

#include <stdio.h>
#include <stdlib.h>

/* A model may keep a second template for conversations with tools. */
enum { DEFAULT, TOOL_USE, TEMPLATES };
static const struct {
    const char *name, *file;
} NAMED[TEMPLATES] = {{"default", "chat_template.jinja"}, {"tool_use", "additional_chat_templates/tool_use.jinja"}};

struct bm_chat {
    const char *model; /* borrowed, for messages */
    bm_text sources[TEMPLATES];
    bm_jinja *templates[TEMPLATES];
    bm_json *tokens;                 /* "bos_token" and its like */
    bool takes_strings, takes_parts; /* as a message's content */
    bool takes_calls[TEMPLATES][BM_CALL_FORMS];
};

/* ---- Finding it ---- */

/* One template, or several by name: as an object, or as a list of {"name", "template"}. */
static const bm_json *template_named(const bm_json *value, int which) {
    for (size_t i = 0; bm_json_type_of(value) == BM_JSON_ARRAY && i < bm_json_count(value); i++)
        if (bm_equal(bm_json_get_string(bm_json_at(value, i), "name"), NAMED[which].name))
            return bm_json_get(bm_json_at(value, i), "template");
    return which == DEFAULT && bm_json_string(value) ? value : bm_json_get(value, NAMED[which].name);
}

/* Leaves a source empty if the model lacks it. Files of their own hide all that the configs hold. */
static bool load_sources(const bm_store *model, bm_text sources[TEMPLATES], bm_error *err) {
    static const char *const CONFIGS[] = {"tokenizer_config.json", "chat_template.json", "processor_config.json"};
    for (int i = 0; i < TEMPLATES; i++)
        if (bm_store_has_file(model, NAMED[i].file) &&
            !bm_store_load_text(model, NAMED[i].file, BM_JINJA_MOST_BYTES, &sources[i], err))
            return false;
    for (size_t c = 0; c < BM_COUNT(CONFIGS) && !sources[DEFAULT].length && !sources[TOOL_USE].length; c++) {
        bm_json *config = NULL;
        if (!bm_store_load_json(model, CONFIGS[c], &config, err))
            return false;
        for (int i = 0; i < TEMPLATES; i++) {
            bm_span source = bm_span_of_json(template_named(bm_json_get(config, "chat_template"), i));
            bm_text_append_bytes(&sources[i], source.data, source.length);
        }
        bm_json_free(config);
    }
    return bm_text_check(&sources[DEFAULT], err) && bm_text_check(&sources[TOOL_USE], err);
}

bool bm_has_chat_template(const bm_store *model) {
    bm_text sources[TEMPLATES] = {0};
    bm_error ignored;
    bool found = load_sources(model, sources, &ignored) && sources[DEFAULT].length;
    for (int i = 0; i < TEMPLATES; i++)
        bm_text_free(&sources[i]);
    return found;
}

static void add_tokens(bm_json *tokens, const bm_json *config) {
    for (bm_json_member m = bm_json_first(config); m.key; m = bm_json_next(m)) {
        const char *text = bm_json_string(m.value) ? bm_json_string(m.value) : bm_json_get_string(m.value, "content");
        if (text && bm_ends_with(m.key, "_token"))
            bm_json_put_string(tokens, m.key, text);
    }
}

/* A tokenizer's class in transformers has defaults for the tokens that its files leave out, which only it knows. */
static bool check_tokens(const bm_chat *chat, const bm_json *config, const char *source, bm_error *err) {
    static const char *const SETTINGS[] = {"set bos_token", "set eos_token"};
    const char *class = bm_json_get_string(config, "tokenizer_class");
    if (!class || bm_has_word("PreTrainedTokenizer PreTrainedTokenizerFast TokenizersBackend", class))
        return true;
    for (size_t i = 0; i < BM_COUNT(SETTINGS); i++) {
        const char *name = bm_after_last(SETTINGS[i], ' ');
        if (strstr(source, name) && !strstr(source, SETTINGS[i]) && !bm_json_has(chat->tokens, name) &&
            !bm_json_has(config, name))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                           "the chat template of %s uses `%s`, which its tokenizer_config.json does not give",
                           chat->model, name);
    }
    return true;
}

static bool load_tokens(bm_chat *chat, const bm_store *model, const char *source, bm_error *err) {
    bm_json *config = NULL, *older = NULL;
    bool ok = bm_store_load_json(model, "tokenizer_config.json", &config, err) &&
              (bm_json_has(config, "added_tokens_decoder") ||
               bm_store_load_json(model, "special_tokens_map.json", &older, err));
    chat->tokens = bm_json_new_object();
    add_tokens(chat->tokens, config);
    add_tokens(chat->tokens, bm_json_get(config, "extra_special_tokens"));
    add_tokens(chat->tokens, older);
    ok = ok && bm_json_check(chat->tokens, err) && check_tokens(chat, config, source, err);
    bm_json_free(config);
    bm_json_free(older);
    return ok;
}

/* ---- Rendering ---- */

static int template_for(const bm_chat *chat, const bm_json *conversation) {
    return bm_json_get(conversation, "tools") && chat->templates[TOOL_USE] ? TOOL_USE : DEFAULT;
}

static bool render(const bm_chat *chat, const bm_chat_request *request, const bm_json *messages, bm_text *out,
                   bm_error *err) {
    bm_json *variables = bm_json_copy(chat->tokens);
    bm_json_put_null(variables, "tools");
    bm_json_put_null(variables, "documents");
    for (bm_json_member m = bm_json_first(request->conversation); m.key; m = bm_json_next(m))
        bm_json_put_copy(variables, m.key, bm_equal(m.key, "messages") ? messages : m.value);
    bm_json_put_boolean(variables, "add_generation_prompt", request->awaits_answer);
    const int which = template_for(chat, request->conversation);
    bool ok = bm_json_check(variables, err) &&
              (bm_jinja_render(chat->templates[which], variables, &request->today, request->memory, out, err) ||
               bm_fail_within(err, "the chat template of %s", chat->model));
    bm_json_free(variables);
    return ok;
}

static bm_json *parts_of(const bm_json *string) {
    bm_json *parts = bm_json_new_array(), *part = bm_json_append(parts, bm_json_new_object());
    bm_json_put_string(part, "type", "text");
    bm_json_put_copy(part, "text", string);
    return parts;
}

/* Servers put a line end between the parts. */
static bool join_parts(bm_json *message, bm_error *err) {
    const bm_json *parts = bm_json_get(message, "content");
    bm_text joined = {0};
    bool plain = true;
    for (size_t i = 0; i < bm_json_count(parts); i++) {
        bm_span text = bm_span_of_json(bm_json_get(bm_json_at(parts, i), "text"));
        plain &= bm_json_get_string(bm_json_at(parts, i), "text") && strlen(text.data) == text.length;
        bm_text_format(&joined, "%s%s", i ? "\n" : "", text.data);
    }
    bm_json_put(message, "content", joined.failed ? NULL : bm_json_new_string(bm_text_string(&joined)));
    bm_text_free(&joined);
    return plain || bm_fail(err, BITMILL_ERROR_INPUT,
                            "a message has a part that is not text, and the model's chat template takes only text");
}

/* Templates skip a turn whose role they do not know, or print a heading that the model has never seen. */
static bool check_role(const bm_chat *chat, const char *role, bm_error *err) {
    static const char *const USUAL[] = {"system", "user", "assistant", "tool"};
    for (size_t i = 0; i < BM_COUNT(USUAL); i++)
        if (bm_equal(role, USUAL[i]))
            return true;
    char quoted[64];
    for (int i = 0; role && strlen(role) < sizeof quoted - 2 && i < 2 * TEMPLATES; i++) {
        snprintf(quoted, sizeof quoted, i % 2 ? "'%s'" : "\"%s\"", role);
        if (*role && strstr(bm_text_string(&chat->sources[i / 2]), quoted))
            return true;
    }
    return bm_fail(
        err, BITMILL_ERROR_INPUT,
        "the role '%.60s' is not system, user, assistant or tool, and the chat template of %s does not name it",
        role ? role : "", chat->model);
}

static bool adapt_content(const bm_chat *chat, bm_json *message, bm_error *err) {
    const bm_json *content = bm_json_get(message, "content");
    if (bm_json_type_of(content) == BM_JSON_ARRAY)
        return chat->takes_parts || join_parts(message, err);
    if (bm_json_string(content) && !chat->takes_strings)
        bm_json_put(message, "content", parts_of(content));
    return true;
}

bool bm_chat_render(const bm_chat *chat, const bm_chat_request *request, bm_text *out, bm_error *err) {
    const bool *takes_calls = chat->takes_calls[template_for(chat, request->conversation)];
    bm_json *messages = bm_json_copy(bm_json_get(request->conversation, "messages"));
    bool ok = true;
    for (size_t i = 0; ok && i < bm_json_count(messages); i++) {
        bm_json *message = bm_json_at(messages, i);
        ok =
            check_role(chat, bm_json_get_string(message, "role"), err) &&
            (bm_adapt_calls(message, takes_calls, request->memory, err) || bm_fail_within(err, "message %zu", i + 1)) &&
            adapt_content(chat, message, err);
    }
    ok = ok && bm_json_check(messages, err) && render(chat, request, messages, out, err);
    bm_json_free(messages);
    return ok;
}

/* ---- Which forms it takes ---- */

enum { TRIAL_MEMORY = 16 << 20 };

/* Whether a question comes through. Given the wrong form of content, many templates drop it or print Python's list. */
static bool shows_question(const bm_chat *chat, bool as_parts, bool *rendered) {
    bm_json *conversation = bm_question("2718281828"), *messages = bm_json_get(conversation, "messages");
    bm_json *message = bm_json_at(messages, 0);
    if (as_parts)
        bm_json_put(message, "content", parts_of(bm_json_get(message, "content")));
    bm_text text = {0};
    bm_error ignored;
    *rendered =
        render(chat, &(bm_chat_request){conversation, true, BM_FIXED_DAY, TRIAL_MEMORY}, messages, &text, &ignored);
    bool shown = *rendered && strstr(bm_text_string(&text), "2718281828") &&
                 !(as_parts && (strstr(text.data, "'2718281828'") || strstr(text.data, "\"2718281828\"")));
    bm_text_free(&text);
    bm_json_free(conversation);
    return shown;
}

static bool learn_content(bm_chat *chat, bm_error *err) {
    bool rendered = false;
    chat->takes_parts = shows_question(chat, true, &rendered);
    chat->takes_strings = shows_question(chat, false, &rendered);
    if (chat->takes_parts || chat->takes_strings)
        return true;
    chat->takes_strings = true; /* it may want more than a question, or else a real conversation shows its fault */
    return !rendered || bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "the chat template of %s leaves out what the user says",
                                chat->model);
}

static void learn_calls(bm_chat *chat, int which) {
    bm_text texts[BM_CALL_FORMS] = {0};
    bool rendered[BM_CALL_FORMS], *taken = chat->takes_calls[which];
    for (int form = 0; form < BM_CALL_FORMS; form++) {
        const int plain = form & ~BM_CALL_NULL_CONTENT;
        bm_json *trial = bm_call_trial(form, which == TOOL_USE || !chat->templates[TOOL_USE]);
        bm_json *messages = bm_json_get(trial, "messages");
        const bm_chat_request request = {trial, false, BM_FIXED_DAY, TRIAL_MEMORY};
        bm_error ignored;
        for (size_t i = 0; i < bm_json_count(messages); i++)
            adapt_content(chat, bm_json_at(messages, i), &ignored);
        rendered[form] = trial && render(chat, &request, messages, &texts[form], &ignored);
        taken[form] = rendered[form] && bm_call_trial_passed(bm_text_string(&texts[form]),
                                                             rendered[plain] ? bm_text_string(&texts[plain]) : NULL);
        bm_json_free(trial);
    }
    for (int form = 0; form < BM_CALL_FORMS; form++)
        bm_text_free(&texts[form]);
}

bm_chat *bm_chat_load(const bm_store *model, bm_error *err) {
    bm_chat *chat = bm_allocate_zeroed(1, sizeof *chat, err);
    if (!chat)
        return NULL;
    chat->model = model->path;
    bm_text *sources = chat->sources;
    bool ok = load_sources(model, sources, err) &&
              (sources[DEFAULT].length ||
               bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s has no chat template, in chat_template.jinja or tokenizer_config.json, so it takes only "
                       "plain text; is it a base model?",
                       model->path)) &&
              load_tokens(chat, model, sources[DEFAULT].data, err);
    for (int i = 0; ok && i < TEMPLATES; i++)
        if (sources[i].length && !(chat->templates[i] = bm_jinja_parse(bm_span_of(&sources[i]), err)))
            ok = bm_fail_within(err, "the chat template of %s", model->path);
    ok = ok && learn_content(chat, err);
    for (int i = 0; ok && i < TEMPLATES; i++)
        if (chat->templates[i])
            learn_calls(chat, i);
    if (ok)
        return chat;
    bm_chat_free(chat);
    return NULL;
}

const char *bm_chat_end_token(const bm_chat *chat) {
    return bm_json_get_string(chat->tokens, "eos_token");
}

void bm_chat_free(bm_chat *chat) {
    if (!chat)
        return;
    for (int i = 0; i < TEMPLATES; i++) {
        bm_jinja_free(chat->templates[i]);
        bm_text_free(&chat->sources[i]);
    }
    bm_json_free(chat->tokens);
    free(chat);
}
