#include "report/check.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "report/table.h"

enum { WORST_SHOWN = 5 };

static const char REFUSED[] =
    "\nThere is no copy, since it would have an error; --allow-unsound writes it all the same.\n";

static void add_line(const char *label, const char *text, bm_text *out) {
    bm_text_format(out, "    %s", label);
    bm_text_append_printable(out, text ? text : "");
    bm_text_append(out, "\n");
}

static void show_findings(const bm_json *findings, bm_text *out) {
    for (size_t i = 0; i < bm_json_count(findings); i++) {
        const bm_json *finding = bm_json_at(findings, i);
        int64_t more = bm_json_get_integer(finding, "count", 1) - 1;
        bm_text_format(out, "%s %s: ", bm_json_get_string(finding, "severity"), bm_json_get_string(finding, "kind"));
        bm_text_append_printable(out, bm_json_get_string(finding, "tensor"));
        bm_text_format(out, "%s%s%s\n", more ? " and " : "", more ? bm_show_count(more).text : "", more ? " more" : "");
        add_line("", bm_json_get_string(finding, "message"), out);
        add_line("Consequence: ", bm_json_get_string(finding, "consequence"), out);
        add_line("Fix: ", bm_json_get_string(finding, "fix"), out);
        bm_text_append(out, "\n");
    }
}

static void show_totals(const bm_json *findings, bm_text *out) {
    static const char *const SEVERITIES[] = {"error", "warning", "note"};
    for (size_t s = 0; s < BM_COUNT(SEVERITIES); s++) {
        int count = 0;
        for (size_t i = 0; i < bm_json_count(findings); i++)
            count += bm_equal(bm_json_get_string(bm_json_at(findings, i), "severity"), SEVERITIES[s]);
        bm_text_format(out, "%s%d %s%s", s ? ", " : "", count, SEVERITIES[s], count == 1 ? "" : "s");
    }
    bm_text_append(out, "\n");
}

static void show_worst(const bm_json *errors, bm_text *out) {
    bm_json_member worst[WORST_SHOWN + 1] = {{0}};
    for (bm_json_member m = bm_json_first(errors); m.key; m = bm_json_next(m)) {
        size_t at = WORST_SHOWN;
        for (; at && (!worst[at - 1].key || bm_json_real(worst[at - 1].value, 0) < bm_json_real(m.value, 0)); at--)
            worst[at] = worst[at - 1];
        worst[at] = m;
    }
    if (!worst[0].key)
        return;
    bm_table table = {.columns = "lr"};
    bm_table_heading(&table, "furthest from the source|relative error");
    for (size_t i = 0; i < WORST_SHOWN && worst[i].key; i++) {
        bm_table_cell(&table, "%s", worst[i].key);
        bm_table_cell(&table, "%.4f", bm_json_real(worst[i].value, 0));
    }
    bm_table_finish(&table, out);
    bm_text_append(out, "\n");
}

static void show_scope(const bm_json *result, bm_text *out) {
    const bm_json *skipped = bm_json_get(result, "skipped"), *ranks = bm_json_get(result, "working_tp");
    for (size_t i = 0; i < bm_json_count(skipped); i++)
        bm_text_format(out, "Not checked: %s (%s)\n", bm_json_get_string(bm_json_at(skipped, i), "check"),
                       bm_json_get_string(bm_json_at(skipped, i), "reason"));
    for (size_t i = 0; i < bm_json_count(ranks); i++)
        bm_text_format(out, "%s%lld%s", i ? ", " : "Its shapes divide for --tp ",
                       (long long)bm_json_integer(bm_json_at(ranks, i), 0), i + 1 == bm_json_count(ranks) ? "\n" : "");
    const char *runtime = bm_json_get_string(result, "runtime");
    bm_text_format(out, "%s%s%s: ", bm_json_get_string(result, "format"), runtime ? ", by the rules of " : "",
                   runtime ? runtime : "");
    show_totals(bm_json_get(result, "findings"), out);
}

static void show_repairs(const bm_json *result, bm_text *out) {
    const bm_json *repairs = bm_json_get(result, "repairs");
    const char *output = bm_json_get_string(result, "output");
    if (!output && !bm_json_count(repairs)) {
        bm_text_append(out, REFUSED);
        return;
    }
    bm_text_append(out, bm_json_count(repairs) ? "\n" : "\nNothing was mended, so the copy holds the same tensors.\n");
    for (size_t i = 0; i < bm_json_count(repairs); i++) {
        const bm_json *repair = bm_json_at(repairs, i);
        bm_text_format(out, "mended %s (%s, %s): ", bm_json_get_string(repair, "kind"),
                       bm_show_count(bm_json_get_integer(repair, "count", 0)).text,
                       bm_json_get_boolean(repair, "exact", false) ? "exact" : "not exact");
        bm_text_append_printable(out, bm_json_get_string(repair, "message"));
        bm_text_append(out, "\n");
    }
    bm_text_append(out, bm_json_count(bm_json_get(result, "remaining")) ? "\nStill found in the copy:\n\n" : "\n");
    show_findings(bm_json_get(result, "remaining"), out);
    bm_text_append_printable(out, output ? output : "the copy");
    bm_text_append(out, ": ");
    show_totals(bm_json_get(result, "remaining"), out);
    bm_text_append(out, output ? "" : REFUSED);
}

void bm_summarise_check(const bm_json *result, bm_text *out) {
    show_findings(bm_json_get(result, "findings"), out);
    show_worst(bm_json_get(result, "relative_errors"), out);
    show_scope(result, out);
    if (bm_json_has(result, "repairs"))
        show_repairs(result, out);
}
