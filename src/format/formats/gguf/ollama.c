/* Ollama 0.24 does not run a file's Jinja template, but the most similar of its own, or none. So the Modelfile gets the
 * model's in Go's syntax. It is not translated but learnt: conversations of marks are rendered, and what stands between
 * the marks is what the template puts between such turns. A longer conversation then tests that. */
#include "format/formats/gguf/gguf.h"

#include "base/sizes.h"
#include "text/chat.h"

enum { RENDER_MEMORY = 4 << 20, LONGEST_JOINT = 64 * 1024, LONGEST_DATE = 32 };

/* The texts around a conversation's contents. */
typedef enum joint {
    PLAIN_OPENING, /* before the first question, where there is no system message */
    SYSTEM_OPENING,
    AFTER_SYSTEM,
    AFTER_QUESTION,
    AFTER_ANSWER,
    PROMPT, /* after the last question */
    JOINTS
} joint;

/* Between the joints stand a text and nothing else, so the template cannot end or add to the Modelfile. */
static const char *const FRAME[JOINTS + 1] = {
    [PLAIN_OPENING] = "TEMPLATE \"\"\"{{- if not .System }}",
    [SYSTEM_OPENING] = "\n{{- else }}",
    [AFTER_SYSTEM] = "{{ .System }}",
    [AFTER_QUESTION] = "{{ end }}\n{{- $last := \"none\" }}{{ range .Messages }}{{ if ne .Role \"system\" }}\n"
                       "{{- if and (eq .Role \"assistant\") (ne $last \"none\") }}",
    [AFTER_ANSWER] = "\n{{- else if eq $last \"assistant\" }}",
    [PROMPT] = "\n{{- else if ne $last \"none\" }}{{ \"\\n\\n\" }}{{ end }}{{ .Content }}{{ $last = .Role }}{{ end }}"
               "{{ end }}\n{{- if ne $last \"assistant\" }}",
    [JOINTS] = "{{ end }}\"\"\"\n"};

/* Renders turns whose roles are given by their first letters, and cuts the text at their contents. */
static bool probe(const bm_chat *chat, struct tm day, const char *roles, bm_text *pieces[]) {
    bm_json *conversation = bm_json_new_object(),
            *messages = bm_json_put(conversation, "messages", bm_json_new_array());
    for (int i = 0; roles[i]; i++) {
        bm_json *message = bm_json_append(messages, bm_json_new_object());
        bm_json_put_string(message, "role", roles[i] == 's' ? "system" : roles[i] == 'u' ? "user" : "assistant");
        bm_json_put_string(message, "content", bm_name_of("Mark27182818%dx", i).text);
    }
    bm_text text = {0};
    bm_error unfit;
    bool ok = bm_chat_render(chat, &(bm_chat_request){conversation, true, day, RENDER_MEMORY}, &text, &unfit) &&
              strlen(bm_text_string(&text)) == text.length && text.length <= LONGEST_JOINT;
    const char *rest = bm_text_string(&text);
    for (int i = 0; ok && i <= (int)strlen(roles); i++) {
        bm_name mark = bm_name_of("Mark27182818%dx", i);
        const char *end = roles[i] ? strstr(rest, mark.text) : rest + strlen(rest);
        if (!end || (pieces[i]->data && !bm_span_equal(bm_span_of(pieces[i]), (bm_span){rest, (size_t)(end - rest)}))) {
            ok = false;
            break;
        }
        bm_text_clear(pieces[i]);
        bm_text_format(pieces[i], "%.*s", (int)(end - rest), rest);
        ok = !pieces[i]->failed && !strstr(bm_text_string(pieces[i]), "Mark27182818");
        rest = end + (roles[i] ? strlen(mark.text) : 0);
    }
    bm_text_free(&text);
    bm_json_free(conversation);
    return ok;
}

/* A joint that is met again must be the same. A template that has no place for a system message gets it before the
 * first question. */
static bool learn(const bm_chat *chat, struct tm day, bm_text j[JOINTS]) {
    bm_text *q = &j[AFTER_QUESTION], *a = &j[AFTER_ANSWER];
    if (!probe(chat, day, "uauau", (bm_text *[]){&j[PLAIN_OPENING], q, a, q, a, &j[PROMPT]}) ||
        !probe(chat, day, "u", (bm_text *[]){&j[PLAIN_OPENING], &j[PROMPT]}))
        return false;
    if (probe(chat, day, "su", (bm_text *[]){&j[SYSTEM_OPENING], &j[AFTER_SYSTEM], &j[PROMPT]}))
        return probe(chat, day, "suau", (bm_text *[]){&j[SYSTEM_OPENING], &j[AFTER_SYSTEM], q, a, &j[PROMPT]});
    if (j[SYSTEM_OPENING].data)
        return false;
    bm_text_append(&j[SYSTEM_OPENING], bm_text_string(&j[PLAIN_OPENING]));
    bm_text_append(&j[AFTER_SYSTEM], "\n\n");
    return true;
}

static void put_literal(bm_span text, bm_text *out) {
    bm_text_append(out, text.length ? "{{ \"" : "");
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        if (byte == '\n')
            bm_text_append(out, "\\n");
        else if (byte < ' ' || byte > '~' || byte == '"' || byte == '\\')
            bm_text_format(out, "\\x%02x", byte);
        else
            bm_text_append_bytes(out, &byte, 1);
    }
    bm_text_append(out, text.length ? "\" }}" : "");
}

/* Where the text differs from that of another day, it has the date. False if that is more, such as two dates. */
static bool put_joint(bm_span text, bm_span other, bm_text *out) {
    size_t shorter = (size_t)bm_min((int64_t)text.length, (int64_t)other.length), before = 0, after = 0;
    while (before < shorter && text.data[before] == other.data[before])
        before++;
    while (before + after < shorter && text.data[text.length - 1 - after] == other.data[other.length - 1 - after])
        after++;
    put_literal(bm_span_between(text, 0, before), out);
    bm_text_append(out, bm_span_equal(text, other) ? "" : "{{ currentDate }}");
    put_literal(bm_span_from(text, text.length - after), out);
    return text.length - before - after <= LONGEST_DATE;
}

/* The first token, if llama.cpp puts that before a prompt by itself. */
static bm_span added_start(const bm_metadata *metadata) {
    const bm_metadata *keys = bm_json_has(metadata->values, BM_GGUF_TOKENIZER "model") ? metadata : metadata->inherited;
    bool usual = bm_equal(bm_json_get_string(keys->values, BM_GGUF_TOKENIZER "model"), "llama") ||
                 bm_equal(bm_json_get_string(keys->values, BM_GGUF_TOKENIZER "pre"), "llama-bpe");
    return bm_json_get_boolean(keys->values, BM_GGUF_TOKENIZER "add_bos_token", usual)
               ? bm_gguf_special_token(keys, BM_GGUF_TOKENIZER "bos_token_id")
               : (bm_span){"", 0};
}

static bm_span without_start(const bm_text *text, bm_span start) {
    bool has = text->length >= start.length && !memcmp(bm_text_string(text), start.data, start.length);
    return bm_span_from((bm_span){bm_text_string(text), text->length}, has ? start.length : 0);
}

bool bm_gguf_write_chat(const bm_store *store, const bm_metadata *metadata, bm_text *out) {
    /* Every field of its date differs from the fixed day's in its first and its last character. */
    static const struct tm OTHER_DAY = {.tm_year = 98, .tm_mon = 11, .tm_mday = 28, .tm_wday = 1};
    if (!bm_has_chat_template(store))
        return true;
    bm_error unfit;
    bm_chat *chat = bm_chat_load(store, &unfit);
    bm_text joints[2][JOINTS] = {0}, written = {0};
    bool learnt = chat && learn(chat, BM_FIXED_DAY, joints[0]) && learn(chat, OTHER_DAY, joints[1]);
    for (int i = 0; i < JOINTS; i++) {
        bm_span start = learnt && i <= SYSTEM_OPENING ? added_start(metadata) : (bm_span){"", 0};
        if (learnt) {
            bm_text_append(&written, FRAME[i]);
            learnt = put_joint(without_start(&joints[0][i], start), without_start(&joints[1][i], start), &written);
        }
        bm_text_free(&joints[0][i]);
        bm_text_free(&joints[1][i]);
    }
    if (learnt)
        bm_text_format(out, "%s%s", bm_text_string(&written), FRAME[JOINTS]);
    out->failed |= written.failed;
    bm_text_free(&written);
    bm_chat_free(chat);
    return learnt;
}
