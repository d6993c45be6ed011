/* Opens the tokenizer and the corpus to the Python tests. The answer is JSON on standard output.
 *
 *   tokenize_tool ask MODEL QUESTIONS    QUESTIONS is a JSON file: {"encode": [text...], "decode": [[id...]...]}
 *   tokenize_tool corpus MODEL FILE VOCABULARY MEMORY [WINDOWS LENGTH [HELD]]
 *
 * With HELD the windows are spread; without, they are the first. */
#include "format/format.h"
#include "text/corpus.h"

#include <stdio.h>
#include <stdlib.h>

static void print_ids(const int32_t *ids, int64_t count) {
    putchar('[');
    for (int64_t i = 0; i < count; i++)
        printf(i ? ",%d" : "%d", ids[i]);
    putchar(']');
}

static bool print_encoded(bm_tokenizer *tokenizer, const bm_json *question, bm_error *err) {
    bm_tokens tokens = {0};
    bm_span text = bm_span_of_json(question);
    bool ok = bm_tokenizer_encode(tokenizer, text.data, text.length, &tokens, err);
    print_ids(tokens.items, (int64_t)tokens.count);
    free(tokens.items);
    return ok;
}

/* In hexadecimal, so that the test sees the very bytes. */
static bool print_decoded(bm_tokenizer *tokenizer, const bm_json *question, bm_error *err) {
    bm_tokens tokens = {0};
    bm_text text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < bm_json_count(question); i++)
        ok = bm_tokens_append(&tokens, (int32_t)bm_json_integer(bm_json_at(question, i), -1), err);
    ok = ok && bm_tokenizer_decode(tokenizer, tokens.items, tokens.count, &text, err);
    putchar('"');
    for (size_t i = 0; i < text.length; i++)
        printf("%02x", (unsigned char)text.data[i]);
    putchar('"');
    bm_text_free(&text);
    free(tokens.items);
    return ok;
}

static bool print_answers(bm_tokenizer *tokenizer, const bm_json *batch, const char *key,
                          bool (*print)(bm_tokenizer *, const bm_json *, bm_error *), bm_error *err) {
    const bm_json *list = bm_json_get(batch, key);
    printf(",\"%s\":[", key);
    for (size_t i = 0; i < bm_json_count(list); i++) {
        fputs(i ? "," : "", stdout);
        if (!print(tokenizer, bm_json_at(list, i), err))
            return false;
    }
    putchar(']');
    return true;
}

static void print_facts(const bm_tokenizer *tokenizer) {
    printf("{\"size\":%d,\"begin\":%d,\"special\":[", bm_tokenizer_size(tokenizer), bm_tokenizer_begin(tokenizer));
    for (int32_t id = 0, printed = 0; id < bm_tokenizer_size(tokenizer); id++)
        if (bm_tokenizer_is_special(tokenizer, id))
            printf(printed++ ? ",%d" : "%d", id);
    putchar(']');
}

static bool ask(const bm_store *store, const char *path, bm_error *err) {
    bm_tokenizer *tokenizer = bm_tokenizer_load(store, err);
    if (!tokenizer)
        return false;
    print_facts(tokenizer);
    bm_json *batch = bm_json_load(path, err);
    bool ok = batch && print_answers(tokenizer, batch, "encode", print_encoded, err) &&
              print_answers(tokenizer, batch, "decode", print_decoded, err);
    puts("}");
    bm_json_free(batch);
    bm_tokenizer_free(tokenizer);
    return ok;
}

enum { VOCABULARY, MEMORY, WINDOWS, LENGTH, HELD, MOST_NUMBERS };

static bool read_corpus(const bm_store *store, const char *path, char **words, int count, bm_error *err) {
    int64_t numbers[MOST_NUMBERS] = {0};
    for (int i = 0; i < count && i < MOST_NUMBERS; i++)
        numbers[i] = strtoll(words[i], NULL, 10);
    bm_corpus corpus;
    if (!bm_corpus_read(&corpus, &(bm_corpus_request){path, .memory = numbers[MEMORY]}, store, numbers[VOCABULARY],
                        err))
        return false;
    bm_windows windows = {0}, held = {0};
    bool ok = true;
    if (count > HELD)
        ok = bm_corpus_spread(&corpus, numbers[WINDOWS], numbers[HELD], numbers[LENGTH], &windows, &held, err);
    else if (count > LENGTH)
        ok = bm_corpus_first(&corpus, numbers[WINDOWS], numbers[LENGTH], &windows, err);
    fputs("{\"ids\":", stdout);
    print_ids(corpus.tokens.items, (int64_t)corpus.tokens.count);
    fputs(",\"windows\":", stdout);
    print_ids(windows.ids, windows.count * windows.length);
    fputs(",\"held\":", stdout);
    print_ids(held.ids, held.count * held.length);
    puts("}");
    free(windows.ids);
    free(held.ids);
    bm_corpus_free(&corpus);
    return ok;
}

int main(int argc, char **argv) {
    bool asking = argc == 4 && bm_equal(argv[1], "ask");
    if (!asking && !(argc >= 6 && bm_equal(argv[1], "corpus"))) {
        fputs("usage: see the top of tests/unit/tokenize_tool.c\n", stderr);
        return 2;
    }
    bm_error err = {0};
    bm_store *store = bm_store_open(argv[2], NULL, &err);
    bool ok = store && bm_format_interpret(store, NULL, NULL, &err) &&
              (asking ? ask(store, argv[3], &err) : read_corpus(store, argv[3], argv + 4, argc - 4, &err));
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    bm_store_close(store);
    return !ok;
}
