/* Opens the Jinja engine to the Python tests.
 *
 *   template_tool CASES    CASES is a JSON file: {"cases": [{"template": text, "variables": [object...]}...]}
 *
 * Prints a line of JSON for each object: {"text": ...} or {"error": ...}. It is always noon on 3 February 2025. */
#include "text/jinja/jinja.h"

#include <stdio.h>

static void print_rendering(const bm_jinja *jinja, const bm_json *variables, bm_error *err) {
    const struct tm now = {.tm_year = 125, .tm_mon = 1, .tm_mday = 3, .tm_hour = 12, .tm_wday = 1, .tm_yday = 33};
    bm_text text = {0};
    bool ok = jinja && bm_jinja_render(jinja, variables, &now, BM_JINJA_MOST_MEMORY, &text, err);
    if (!ok)
        bm_text_append_printable(&text, err->message);
    printf("{\"%s\":\"", ok ? "text" : "error");
    for (size_t i = 0; i < text.length; i++) {
        unsigned char c = (unsigned char)text.data[i];
        printf(c < ' ' || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
    }
    puts("\"}");
    bm_text_free(&text);
}

int main(int argc, char **argv) {
    bm_error err = {.message = "usage: see the top of tests/unit/template_tool.c"};
    bm_json *file = argc == 2 ? bm_json_load(argv[1], &err) : NULL;
    if (!file) {
        fprintf(stderr, "%s\n", err.message);
        return 2;
    }
    const bm_json *cases = bm_json_get(file, "cases");
    for (size_t i = 0; i < bm_json_count(cases); i++) {
        const bm_json *all = bm_json_get(bm_json_at(cases, i), "variables");
        bm_jinja *jinja = bm_jinja_parse(bm_span_of_json(bm_json_get(bm_json_at(cases, i), "template")), &err);
        for (size_t n = 0; n < bm_json_count(all); n++)
            print_rendering(jinja, bm_json_at(all, n), &err);
        bm_jinja_free(jinja);
    }
    bm_json_free(file);
    return 0;
}
