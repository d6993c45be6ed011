/* Fills the slots of page/page.html. */
#include "report/page.h"

/* The template, the style sheet, and then the scripts. */
extern const char *const BM_PAGE_FILES[];
enum { TEMPLATE, STYLE, FIRST_SCRIPT };

/* Without a "<", nothing in a string can end the element that holds it, or start a comment. */
static bool append_data(const bm_json *page, bm_text *out, bm_error *err) {
    bm_text json = {0};
    bool ok = bm_json_write(page, (bm_json_style){.ascii = true}, &json, err);
    for (const char *at = bm_text_string(&json); ok && *at;) {
        size_t run = strcspn(at, "<");
        bm_text_append_bytes(out, at, run);
        bm_text_append(out, at[run] ? "\\u003c" : "");
        at += run + (at[run] != 0);
    }
    bm_text_free(&json);
    return ok;
}

/* Appends the template up to `slot`, and gives what follows that. */
static const char *append_until(const char *template, const char *slot, bm_text *out) {
    const char *found = strstr(template, slot);
    size_t length = found ? (size_t)(found - template) : strlen(template);
    bm_text_append_bytes(out, template, length);
    return template + length + (found ? strlen(slot) : 0);
}

bool bm_page_write(const bm_json *page, const char *path, bm_error *err) {
    bm_text out = {0};
    const char *rest = append_until(BM_PAGE_FILES[TEMPLATE], "{{style}}", &out);
    bm_text_append(&out, BM_PAGE_FILES[STYLE]);
    rest = append_until(rest, "{{data}}", &out);
    bool ok = append_data(page, &out, err);
    rest = append_until(rest, "{{script}}", &out);
    for (const char *const *script = BM_PAGE_FILES + FIRST_SCRIPT; *script; script++)
        bm_text_append(&out, *script);
    bm_text_append(&out, rest);
    ok = ok && bm_text_check(&out, err) && bm_replace_file(path, out.data, out.length, err);
    bm_text_free(&out);
    return ok;
}
