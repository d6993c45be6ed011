#include "text/calls.h"

#include "base/json_cursor.h"
#include "text/jinja/jinja.h"

#define KEY "place"
#define MARK "3141592653"
#define ARGUMENTS "{\"" KEY "\": \"" MARK "\"}"

static const char TRIAL[] =
    "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"find\", \"description\": \"Finds.\","
    "  \"parameters\": {\"type\": \"object\", \"required\": [\"" KEY "\"],"
    "   \"properties\": {\"" KEY "\": {\"type\": \"string\", \"description\": \"Where.\"}}}}}],"
    " \"messages\": [{\"role\": \"user\", \"content\": \"Where?\"},"
    "  {\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"id\": \"call00001\", \"type\": \"function\","
    "   \"function\": {\"name\": \"find\", \"arguments\": " ARGUMENTS "}}]},"
    "  {\"role\": \"tool\", \"tool_call_id\": \"call00001\", \"name\": \"find\", \"content\": \"Here.\"},"
    "  {\"role\": \"assistant\", \"content\": \"There.\"}]}";

/* What has the call's name and arguments. */
static bm_json *function_of(const bm_json *message, size_t index) {
    bm_json *call = bm_json_at(bm_json_get(message, "tool_calls"), index);
    return bm_json_get(call, "function") ? bm_json_get(call, "function") : call;
}

bm_json *bm_call_trial(int form, bool with_tools) {
    bm_error ignored;
    bm_json *trial = bm_json_parse(TRIAL, strlen(TRIAL), "", &ignored);
    bm_json *message = bm_json_at(bm_json_get(trial, "messages"), 1);
    if (!with_tools)
        bm_json_remove(trial, "tools");
    if (form & BM_CALL_NULL_CONTENT)
        bm_json_put_null(message, "content");
    if (form & BM_CALL_QUOTED)
        bm_json_put_string(function_of(message, 0), "arguments", ARGUMENTS);
    return trial;
}

static int count_nones(const char *text) {
    int count = 0;
    for (; (text = strstr(text, "None")); text++)
        count++;
    return count;
}

bool bm_call_trial_passed(const char *rendered, const char *plain) {
    return strstr(rendered, MARK) && !strstr(rendered, "\\\"" MARK) && !strstr(rendered, "{'" KEY "': '" MARK) &&
           count_nones(rendered) <= (plain ? count_nones(plain) : 0);
}

static int nearest_taken(int form, const bool taken[BM_CALL_FORMS]) {
    for (int change = 0; change < BM_CALL_FORMS; change++)
        if (taken[form ^ change])
            return form ^ change;
    return form;
}

static bool unquote(bm_json *function, bm_error *err) {
    const bm_span text = bm_span_of_json(bm_json_get(function, "arguments"));
    bm_json *arguments = text.length ? bm_json_parse(text.data, text.length, "`arguments`", err) : bm_json_new_object();
    if (text.length && !arguments)
        return false;
    bm_json_put(function, "arguments", arguments);
    return true;
}

/* With the spaces that a template's own `tojson` would write. */
static bool quote(bm_json *function, int64_t memory, bm_error *err) {
    static const char PRINT[] = "{{ arguments | tojson }}";
    bm_jinja *printer = bm_jinja_parse((bm_span){PRINT, strlen(PRINT)}, err);
    bm_text text = {0};
    const bool ok = printer && bm_jinja_render(printer, function, NULL, memory, &text, err);
    if (ok)
        bm_json_put_string(function, "arguments", bm_text_string(&text));
    bm_text_free(&text);
    bm_jinja_free(printer);
    return ok;
}

bool bm_adapt_calls(bm_json *message, const bool taken[BM_CALL_FORMS], int64_t memory, bm_error *err) {
    const bm_json *content = bm_json_get(message, "content");
    const bool silent = !bm_json_string_length(content) && !bm_json_count(content);
    for (size_t i = 0; function_of(message, i); i++) {
        bm_json *function = function_of(message, i);
        const bm_json *arguments = bm_json_get(function, "arguments");
        const int given = (bm_json_get(message, "content") ? 0 : BM_CALL_NULL_CONTENT) |
                          (bm_json_string(arguments) ? BM_CALL_QUOTED : 0);
        const int form = nearest_taken(given, taken);
        if (silent) /* a template that shows no calls reads the content as any other */
            bm_json_put_string(message, "content", form & BM_CALL_NULL_CONTENT && taken[form] ? NULL : "");
        if (arguments && (form ^ given) & BM_CALL_QUOTED &&
            !(form & BM_CALL_QUOTED ? quote(function, memory, err) : unquote(function, err)))
            return bm_fail_within(err, "tool call %zu", i + 1);
    }
    return true;
}
