#include "text/conversation.h"

#include "base/json_cursor.h"
#include "base/sizes.h"

#include <stdio.h>
#include <strings.h>

const char *bm_conversation_key(const bm_json *record) {
    static const char *const KEYS[] = {"messages", "conversations", "conversation", "instruction"};
    for (size_t i = 0; i < BM_COUNT(KEYS); i++)
        if (bm_json_get(record, KEYS[i]))
            return KEYS[i];
    for (size_t i = 0; i < BM_COUNT(KEYS); i++) /* so that a null is refused under its name */
        if (bm_json_has(record, KEYS[i]))
            return KEYS[i];
    return NULL;
}

static bm_json *add_message(bm_json *messages, const char *role, const bm_json *content) {
    bm_json *message = bm_json_append(messages, bm_json_new_object());
    bm_json_put_string(message, "role", role);
    bm_json_put_copy(message, "content", content);
    return message;
}

bm_json *bm_question(const char *text) {
    bm_json *conversation = bm_json_new_object(),
            *messages = bm_json_put(conversation, "messages", bm_json_new_array());
    bm_json_put_string(add_message(messages, "user", NULL), "content", text);
    return conversation;
}

static const bm_json *either(const bm_json *object, const char *key, const char *other) {
    return bm_json_get(object, key) ? bm_json_get(object, key) : bm_json_get(object, other);
}

static bool is_empty(const bm_json *list) {
    return !list || (bm_json_type_of(list) == BM_JSON_ARRAY && !bm_json_count(list));
}

/* ---- Lists of turns ---- */

enum { ID_BYTES = 10 }; /* of a call, terminated: Mistral's templates insist on nine characters */

/* NULL for a speaker that ShareGPT does not know. */
static const char *role_of(const char *speaker) {
    static const char *const ROLES[][2] = {{"user", "user"},      {"human", "user"},        {"assistant", "assistant"},
                                           {"gpt", "assistant"},  {"chatgpt", "assistant"}, {"bard", "assistant"},
                                           {"bing", "assistant"}, {"model", "assistant"},   {"system", "system"},
                                           {"tool", "tool"},      {"observation", "tool"}};
    for (size_t i = 0; speaker && i < BM_COUNT(ROLES); i++)
        if (strcasecmp(speaker, ROLES[i][0]) == 0)
            return ROLES[i][1];
    return NULL;
}

/* transformers hands a template the reasoning under both names that templates read. */
static void alias_reasoning(bm_json *message, const bm_json *turn) {
    const bm_json *reasoning = either(turn, "reasoning_content", "thinking");
    reasoning = reasoning ? reasoning : bm_json_get(turn, "reasoning");
    if (reasoning && !bm_json_get(turn, "thinking"))
        bm_json_put_copy(message, "thinking", reasoning);
    if (reasoning)
        bm_json_put_copy(message, "reasoning_content", reasoning);
}

/* ShareGPT's `function_call` is a turn whose value is JSON: a name and its arguments, or a list of those. */
static bool add_calls(bm_json *messages, const bm_json *value, bm_error *err) {
    const bm_span text = bm_span_of_json(value);
    bm_json *parsed = bm_json_parse(text.data, text.length, "`value`", err);
    bm_json *message = add_message(messages, "assistant", NULL);
    bm_json *calls = bm_json_put(message, "tool_calls", bm_json_new_array());
    const bool listed = bm_json_type_of(parsed) == BM_JSON_ARRAY && bm_json_count(parsed);
    bool ok = parsed != NULL;
    for (size_t i = 0; ok && i < (listed ? bm_json_count(parsed) : 1); i++) {
        const bm_json *function = listed ? bm_json_at(parsed, i) : parsed;
        bm_json *call = bm_json_append(calls, bm_json_new_object());
        char id[ID_BYTES];
        snprintf(id, sizeof id, "call%03zu%02zu", bm_json_count(messages) % 1000, i % 100);
        bm_json_put_string(call, "id", id);
        bm_json_put_string(call, "type", "function");
        bm_json_put_copy(call, "function", function);
        ok = (bm_json_get_string(function, "name") && bm_json_get(function, "arguments")) ||
             bm_fail(err, BITMILL_ERROR_INPUT, "a `function_call` needs a `name` and `arguments` in its `value`");
    }
    bm_json_free(parsed);
    return ok;
}

/* An observation is the result of the call before it. */
static void add_shared_turn(bm_json *messages, const char *role, const bm_json *content) {
    const bm_json *call = bm_json_at(bm_json_get(bm_json_at(messages, bm_json_count(messages) - 1), "tool_calls"), 0);
    bm_json *message = add_message(messages, role, content);
    if (!call || !bm_equal(role, "tool"))
        return;
    bm_json_put_copy(message, "tool_call_id", bm_json_get(call, "id"));
    bm_json_put_copy(message, "name", bm_json_get(bm_json_get(call, "function"), "name"));
}

static bool add_turn(bm_json *messages, const bm_json *turn, bm_error *err) {
    const char *role = bm_json_get_string(turn, "role"), *speaker = role ? role : bm_json_get_string(turn, "from");
    const bm_json *content = either(turn, "content", "value");
    if (!speaker)
        return bm_fail(err, BITMILL_ERROR_INPUT, "expected `role` and `content`, or `from` and `value`");
    if (!role && bm_equal(speaker, "function_call") && bm_json_string(content))
        return add_calls(messages, content, err);
    if (!role && !role_of(speaker))
        return bm_fail(err, BITMILL_ERROR_INPUT, "`from` is '%.40s'; expected human, gpt, system or tool", speaker);
    if (!bm_json_string(content) && bm_json_type_of(content) != BM_JSON_ARRAY &&
        (content || is_empty(bm_json_get(turn, "tool_calls"))))
        return bm_fail(err, BITMILL_ERROR_INPUT, "its `%s` must be a string", role ? "content" : "value");
    if (!role) {
        add_shared_turn(messages, role_of(speaker), content);
        return true;
    }
    bm_json *message = bm_json_append(messages, bm_json_copy(turn));
    /* A table gives every message the keys of all, and templates ask whether a key is there. */
    for (bm_json_member m = bm_json_first(message); m.key; m = bm_json_next(m))
        if (bm_equal(m.key, "tool_calls") ? is_empty(m.value) : !m.value && !bm_equal(m.key, "content"))
            bm_json_remove(message, m.key);
    bm_json_put_string(message, "role", role_of(role) ? role_of(role) : role);
    if (content)
        bm_json_put_copy(message, "content", content);
    alias_reasoning(message, turn);
    return true;
}

static bool add_turns(bm_json *messages, const bm_json *turns, const char *key, bm_error *err) {
    if (bm_json_type_of(turns) != BM_JSON_ARRAY || !bm_json_count(turns))
        return bm_fail(err, BITMILL_ERROR_INPUT, "`%.60s` must be a list of one message or more", key);
    for (size_t i = 0; i < bm_json_count(turns); i++)
        if (!add_turn(messages, bm_json_at(turns, i), err))
            return bm_fail_within(err, "message %zu of `%.60s`", i + 1, key);
    return true;
}

/* ---- Alpaca ---- */

static bool add_instruction(bm_json *messages, const bm_json *record, bm_error *err) {
    const bm_json *history = bm_json_get(record, "history"), *answer = either(record, "output", "response");
    const bm_json *input = either(record, "input", "context");
    bm_span instruction = bm_span_of_json(bm_json_get(record, "instruction")), more = bm_span_of_json(input);
    if (!bm_json_get_string(record, "instruction"))
        return bm_fail(err, BITMILL_ERROR_INPUT, "`instruction` must be a string");
    bool sound = !history || bm_json_type_of(history) == BM_JSON_ARRAY;
    for (size_t i = 0; sound && i < bm_json_count(history); i++) {
        const bm_json *pair = bm_json_at(history, i);
        sound = bm_json_count(pair) == 2 && bm_json_string(bm_json_at(pair, 0)) && bm_json_string(bm_json_at(pair, 1));
        add_message(messages, "user", bm_json_at(pair, 0));
        add_message(messages, "assistant", bm_json_at(pair, 1));
    }
    if (!sound)
        return bm_fail(err, BITMILL_ERROR_INPUT, "`history` must be a list of pairs, each a question and its answer");
    if (!bm_json_string(answer) || (input && !bm_json_string(input)))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "a record with `instruction` needs a string under `output`, and may have one under `input`; or "
                       "name the key to read with --column");
    if (strlen(instruction.data) < instruction.length || strlen(more.data) < more.length)
        return bm_fail(err, BITMILL_ERROR_INPUT, "`instruction` or `input` holds the character U+0000");
    bm_text question = {0};
    bm_text_format(&question, "%s%s%s", instruction.data, instruction.length && more.length ? "\n\n" : "", more.data);
    bm_json_put_string(add_message(messages, "user", NULL), "content", bm_text_string(&question));
    add_message(messages, "assistant", answer);
    bool ok = bm_text_check(&question, err);
    bm_text_free(&question);
    return ok;
}

/* ---- Any record ---- */

/* ShareGPT lists bare functions, where templates expect each within a tool. */
static void wrap_functions(bm_json *conversation) {
    const bm_json *listed = bm_json_get(conversation, "tools");
    bm_json *tools = bm_json_new_array();
    for (size_t i = 0; i < bm_json_count(listed); i++) {
        const bm_json *item = bm_json_at(listed, i);
        const bool bare = bm_json_get(item, "name") && !bm_json_has(item, "function");
        bm_json *tool = bm_json_append(tools, bare || !item ? bm_json_new_object() : bm_json_copy(item));
        if (!bare)
            continue;
        bm_json_put_string(tool, "type", "function");
        bm_json_put_copy(tool, "function", item);
    }
    bm_json_put(conversation, "tools", tools);
}

/* Data sets often keep the list as a string of JSON, since its schemas differ from row to row. */
static bool add_tools(bm_json *conversation, const bm_json *tools, bm_error *err) {
    bm_span text = bm_span_of_json(tools);
    bm_json *parsed = text.length ? bm_json_parse(text.data, text.length, "`tools`", err) : NULL;
    if (!tools || (bm_json_string(tools) && !parsed))
        return !text.length;
    bool listed = bm_json_type_of(parsed ? parsed : tools) == BM_JSON_ARRAY;
    if (!is_empty(parsed ? parsed : tools))
        bm_json_put_copy(conversation, "tools", parsed ? parsed : tools);
    bm_json_free(parsed);
    return listed || bm_fail(err, BITMILL_ERROR_INPUT, "`tools` must be a list");
}

bm_json *bm_conversation_of(const bm_json *record, const char *key, bm_error *err) {
    const bm_json *turns = bm_json_get(record, key), *system = either(record, "system", "system_prompt");
    bm_json *conversation = bm_json_new_object();
    for (bm_json_member m = bm_json_first(bm_json_get(record, "chat_template_kwargs")); m.key; m = bm_json_next(m))
        bm_json_put_copy(conversation, m.key, m.value);
    if (bm_json_type_of(bm_json_get(record, "documents")) == BM_JSON_ARRAY)
        bm_json_put_copy(conversation, "documents", bm_json_get(record, "documents"));
    bm_json *messages = bm_json_put(conversation, "messages", bm_json_new_array());
    const char *first = role_of(bm_json_string(either(bm_json_at(turns, 0), "role", "from")));
    if (bm_json_string_length(system) && !bm_equal(first, "system"))
        add_message(messages, "system", system);
    bool ok = bm_equal(key, "instruction") && bm_json_type_of(turns) != BM_JSON_ARRAY
                  ? add_instruction(messages, record, err)
                  : add_turns(messages, turns, key, err);
    ok = ok && add_tools(conversation, bm_json_get(record, "tools"), err);
    if (ok && bm_json_get(bm_json_at(turns, 0), "from") && bm_json_get(conversation, "tools"))
        wrap_functions(conversation);
    if (ok && bm_json_check(conversation, err))
        return conversation;
    bm_json_free(conversation);
    return NULL;
}
