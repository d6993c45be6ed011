#include "report/markdown.h"

#include "base/sizes.h"
#include "model/module.h"
#include "store/data_set.h"

/* Nothing in a code span is markup, if its fence is longer than any run of backticks within. */
void bm_markdown_code(const char *text, bm_text *out) {
    size_t fence = 1;
    for (const char *at = text; *at; at++)
        fence = (size_t)bm_max((int64_t)fence, (int64_t)strspn(at, "`") + 1);
    bm_text_repeat(out, '`', fence);
    bm_text_append(out, fence > 1 ? " " : "");
    bm_text_append_printable(out, text);
    bm_text_append(out, fence > 1 ? " " : "");
    bm_text_repeat(out, '`', fence);
}

/* Readers differ on escaped bars in code, so a bar is spelt as a control character is. */
void bm_markdown_cell(const char *text, bm_text *out) {
    bm_text spelt = {0};
    for (const char *at = text; *at; at++)
        bm_text_format(&spelt, *at == '|' ? "\\x%02x" : "%c", *at);
    bm_markdown_code(bm_text_string(&spelt), out);
    out->failed |= spelt.failed;
    bm_text_free(&spelt);
}

void bm_markdown_file_name(const char *path, bm_text *out) {
    bm_name whole = bm_name_of("%s", path);
    for (size_t end = strlen(whole.text); end > 1 && whole.text[end - 1] == '/';)
        whole.text[--end] = 0;
    bm_markdown_code(bm_is_hub_address(path) ? path : bm_after_last(bm_ends_with(path, "/") ? whole.text : path, '/'),
                     out);
}

void bm_markdown_file_names(bm_names paths, bm_text *out) {
    for (size_t i = 0; i < paths.count; i++) {
        bm_text_append(out, i ? ", " : "");
        bm_markdown_file_name(paths.items[i], out);
    }
}
