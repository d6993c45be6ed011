#include "report/convert.h"

#include "report/plan.h"

static const char *const LABELS[BM_FIDELITIES] = {"exact", "rounded", "requantized", "ruined"};

static const char *const VERDICTS[BM_FIDELITIES] = {
    "Exact: every value decodes as it does in the source",
    "Rounded: some values differ from the source's by the last bit of a scale or a float",
    "Requantized: some values were rounded again", "Ruined: rounding again erased or clipped a matrix"};

void bm_report_fidelity(const bm_plan *plan, const atomic_char *losses, bm_fidelity worst, bm_json *result) {
    bm_json_put_boolean(result, "exact", worst == BM_EXACT);
    bm_json_put_string(result, "fidelity", LABELS[worst]);
    bool saw_all = !bm_json_get_boolean(result, "resumed", false) && bm_json_get_integer(result, "parts", 1) == 1;
    if (!saw_all && worst != BM_EXACT) {
        bm_json_put_null(result, "labels"); /* the journal keeps only the worst */
        return;
    }
    bm_json *labels = bm_json_put(result, "labels", bm_json_new_object());
    for (size_t i = 0; i < plan->items.count; i++)
        bm_json_put_string(labels, plan->tensors.items[plan->items.items[i].tensors[0]].name,
                           LABELS[(int)atomic_load(&losses[i])]);
}

void bm_summarise_conversion(const bm_json *result, bm_text *out) {
    const bm_json *labels = bm_json_get(result, "labels");
    for (int fidelity = 0; fidelity < BM_FIDELITIES; fidelity++)
        if (bm_equal(bm_json_get_string(result, "fidelity"), LABELS[fidelity]))
            bm_text_format(out, "%s\n", VERDICTS[fidelity]);
    for (int fidelity = BM_ROUNDED; fidelity < BM_FIDELITIES; fidelity++) {
        bm_tally tensors = {0};
        for (bm_json_member label = bm_json_first(labels); label.key; label = bm_json_next(label))
            if (bm_equal(bm_json_string(label.value), LABELS[fidelity]))
                bm_tally_add(&tensors, label.key);
        if (!tensors.count)
            continue;
        bm_text_format(out, "  %s: ", LABELS[fidelity]);
        bm_text_append_printable(out, bm_tally_show(&tensors).text);
        bm_text_append(out, "\n");
    }
    bm_text_append(out, "\n");
    bm_summarise_output(result, out);
}
