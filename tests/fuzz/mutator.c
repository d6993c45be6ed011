/* Changes that keep JSON and lists of tensors well formed, so that most runs get past the syntax. */
#include "base/file.h"
#include "base/sizes.h"
#include "fuzz.h"

#include <ctype.h>
#include <glob.h>

static const char *const NUMBERS[] = {"0",
                                      "1",
                                      "2",
                                      "3",
                                      "4",
                                      "5",
                                      "7",
                                      "8",
                                      "16",
                                      "24",
                                      "31",
                                      "32",
                                      "33",
                                      "48",
                                      "64",
                                      "96",
                                      "128",
                                      "255",
                                      "256",
                                      "-1",
                                      "-2",
                                      "4095",
                                      "4096",
                                      "65535",
                                      "65536",
                                      "1000000",
                                      "2147483647",
                                      "2147483648",
                                      "-2147483648",
                                      "4294967295",
                                      "4294967296",
                                      "4294967300",
                                      "1099511627776",
                                      "9007199254740991",
                                      "4611686018427387904",
                                      "9223372036854775807",
                                      "-9223372036854775808",
                                      "18446744073709551616"};

/* Each % becomes a quoted word, and each # a number. */
static const char *const VALUES[] = {
    "#",        "#",           "#",        "%",           "%",           "%",          "null", "true",  "false",
    "\"\"",     "[]",          "{}",       "0.5",         "-0.0",        "1e-320",     "1e30", "1e308", "NaN",
    "Infinity", "[#]",         "[#, #]",   "[%]",         "[%, %]",      "[null]",     "[[]]", "[{}]",  "{%: #}",
    "{%: %}",   "{%: {%: #}}", "{%: [%]}", "\"\\u0000\"", "\"\\ud800\"", "\"\\u001b\""};

static bm_text dictionary;
static bm_names words;

void load_words(const char *path) {
    bm_error err;
    REQUIRE(!*path || bm_read_file(path, BM_MIB, &dictionary, &err));
    for (char *rest = dictionary.data, *line; (line = strsep(&rest, "\n"));) {
        if (*line != '"')
            continue;
        line[strlen(line) - 1] = '\0';
        REQUIRE(bm_names_add(&words, line + 1, &err));
    }
    REQUIRE(bm_names_add(&words, "weight", &err));
}

static glob_t script;

void load_script(const char *pattern) {
    REQUIRE(!*pattern || glob(pattern, 0, NULL, &script) == 0);
}

typedef struct {
    char *data;
    size_t size, capacity;
    unsigned state;
} input;

typedef struct {
    size_t start, end;
} range;

static size_t roll(input *in, size_t sides) {
    return (size_t)rand_r(&in->state) % sides;
}

static void splice(input *in, range old, const char *text, size_t length) {
    if (in->size - (old.end - old.start) + length > in->capacity)
        return;
    memmove(in->data + old.start + length, in->data + old.end, in->size - old.end);
    memcpy(in->data + old.start, text, length);
    in->size = in->size - (old.end - old.start) + length;
}

/* ~ in a template is a word without quotes, and @ any value. */
static void expand(input *in, const char *template, bm_text *out) {
    for (; *template; template ++) {
        if (*template == '@')
            expand(in, VALUES[roll(in, BM_COUNT(VALUES))], out);
        else if (*template == '#')
            bm_text_append(out, NUMBERS[roll(in, BM_COUNT(NUMBERS))]);
        else if (*template == '%')
            expand(in, "\"~\"", out);
        else if (*template == '~')
            bm_text_append(out, words.items[roll(in, words.count)]);
        else
            bm_text_append_bytes(out, template, 1);
    }
}

static void fill(input *in, range old, const char *template) {
    bm_text text = {0};
    expand(in, template, &text);
    splice(in, old, bm_text_string(&text), text.length);
    bm_text_free(&text);
}

static int is_in_line(int c) {
    return c != '\n';
}

static int is_in_word(int c) {
    return isalnum(c) || c == '_' || c == '-';
}

/* The run of such bytes at or after `at`. It never takes in the first byte, which picks the job. */
static range run_at(const input *in, size_t at, int (*belongs)(int)) {
    while (at < in->size && !belongs((unsigned char)in->data[at]))
        at++;
    range run = {at, at};
    while (run.start > 1 && belongs((unsigned char)in->data[run.start - 1]))
        run.start--;
    while (run.end < in->size && belongs((unsigned char)in->data[run.end]))
        run.end++;
    return run;
}

static range any_run(input *in, int (*belongs)(int)) {
    return run_at(in, 1 + roll(in, in->size - 1), belongs);
}

static void change_job(input *in) {
    in->data[0] = (char)roll(in, 256);
}

static void change_number(input *in) {
    fill(in, any_run(in, isdigit), "#");
}

static void change_word(input *in) {
    fill(in, any_run(in, is_in_word), "~");
}

/* Shapes, names and the config then still agree. */
static void change_everywhere(input *in) {
    bool number = roll(in, 3);
    int (*belongs)(int) = number ? isdigit : is_in_word;
    range old = any_run(in, belongs);
    bm_text from = {0}, to = {0};
    bm_text_append_bytes(&from, in->data + old.start, old.end - old.start);
    expand(in, number ? "#" : "~", &to);
    for (range run = run_at(in, 1, belongs); run.start < run.end; run = run_at(in, run.end + 1, belongs)) {
        if (run.end - run.start == from.length && memcmp(in->data + run.start, from.data, from.length) == 0) {
            size_t after = in->size - run.end;
            splice(in, run, to.data, to.length);
            run.end = in->size - after;
        }
        if (run.end >= in->size)
            break;
    }
    bm_text_free(&from);
    bm_text_free(&to);
}

static void change_value(input *in) {
    range line = any_run(in, is_in_line);
    const char *colon = memchr(in->data + line.start, ':', line.end - line.start);
    if (colon && colon + 2 < in->data + line.end && !strchr("[{", in->data[line.end - 1]))
        fill(in, (range){(size_t)(colon + 1 - in->data), line.end - (in->data[line.end - 1] == ',')}, " @");
}

static void add_member(input *in) {
    range line = any_run(in, is_in_line);
    if (line.start < line.end && strchr("{,", in->data[line.end - 1]))
        fill(in, (range){line.end, line.end}, "\n%: @,");
}

static void remove_line(input *in) {
    range line = any_run(in, is_in_line);
    splice(in, (range){line.start, line.end + (line.end < in->size)}, "", 0);
}

static void repeat_line(input *in) {
    range line = any_run(in, is_in_line);
    bm_text copy = {0};
    bm_text_append_bytes(&copy, in->data + line.start, line.end - line.start);
    bm_text_append(&copy, "\n");
    splice(in, (range){line.start, line.start}, copy.data, copy.length);
    bool number = roll(in, 2);
    fill(in, run_at(in, line.start + roll(in, copy.length), number ? isdigit : is_in_word), number ? "#" : "~");
    bm_text_free(&copy);
}

/* Gives the new size of a part of the input. */
static size_t change_bytes(input *in, char *data, size_t size, size_t capacity) {
    if (!script.gl_pathc)
        return LLVMFuzzerMutate((uint8_t *)data, size, capacity);
    const size_t at = roll(in, size);
    data[at] = (char)(roll(in, 2) ? roll(in, 256) : (unsigned char)data[at] ^ 1U << roll(in, 8));
    return capacity > size && roll(in, 8) == 0 ? at + 1 : size;
}

/* A GGUF header has lengths of its own, so whatever moved its bytes would be refused at once. */
static bool change_gguf_in_place(input *in) {
    enum { HEADER = 3500, FIELD = 8 };
    static const char START[] = ".gguf\nGGUF";
    size_t at = 0;
    while (at + sizeof START <= in->size && memcmp(in->data + at, START, sizeof START - 1) != 0)
        at++;
    if (at + sizeof START > in->size || roll(in, 8) == 0)
        return false;
    at += roll(in, HEADER);
    if (at + FIELD <= in->size)
        change_bytes(in, in->data + at, FIELD, FIELD);
    return true;
}

static void change(input *in) {
    static void (*const CHANGES[])(input *) = {change_job,        change_number, change_number, change_word,
                                               change_everywhere, change_value,  change_value,  add_member,
                                               remove_line,       repeat_line};
    if (change_gguf_in_place(in))
        return;
    if (in->size < 2 || roll(in, 4) == 0)
        in->size = change_bytes(in, in->data, in->size, in->capacity);
    else
        CHANGES[roll(in, BM_COUNT(CHANGES))](in);
}

/* libFuzzer goes by coverage, which the clock and addresses sway. A script's inputs follow from its files alone. */
static void follow_script(input *in) {
    static unsigned state = 1;
    in->state = state;
    FILE *file = fopen(script.gl_pathv[roll(in, script.gl_pathc)], "rb");
    REQUIRE(file && (in->size = fread(in->data, 1, in->capacity, file)) && fclose(file) == 0);
    for (size_t left = 1 + roll(in, 3); left > 0; left--)
        change(in);
    state = in->state;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    input in = {(char *)data, size, capacity, seed};
    (script.gl_pathc ? follow_script : change)(&in);
    return in.size;
}
