#include "report/forward.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "report/table.h"

#include <stdlib.h>

enum { SHOWN_LAYERS = 8 };

static double real(const bm_json *object, const char *key) {
    return bm_json_get_real(object, key, 0);
}

static bm_shown count_of(const bm_json *object, const char *key) {
    return bm_show_count(bm_json_get_integer(object, key, 0));
}

static const char *string(const bm_json *object, const char *key) {
    const char *text = bm_json_get_string(object, key);
    return text ? text : "";
}

static void show_models(const bm_json *models, const char *source, bm_text *out) {
    bm_table table = {.columns = source ? "lrrrrrrr" : "lrr"};
    bm_table_heading(&table, source ? "model|size|perplexity|KL|error|median|99%|top-1" : "model|size|perplexity");
    if (source) {
        bm_table_cell(&table, "%s", source);
        bm_table_cell(&table, "source");
        bm_table_cell(&table, "%.3f", real(bm_json_at(models, 0), "source_perplexity"));
        bm_table_heading(&table, "-|-|-|-|-");
    }
    for (size_t i = 0; i < bm_json_count(models); i++) {
        const bm_json *model = bm_json_at(models, i);
        bm_table_cell(&table, "%s", string(model, "model"));
        bm_table_cell(&table, "%s", bm_show_size(bm_json_get_integer(model, "file_bytes", 0)).text);
        bm_table_cell(&table, "%.3f", real(model, "perplexity"));
        if (!source)
            continue;
        bm_table_cell(&table, "%#.4g", real(model, "kl"));
        bm_table_cell(&table, "%#.2g", real(model, "kl_standard_error"));
        bm_table_cell(&table, "%#.3g", real(model, "kl_median"));
        bm_table_cell(&table, "%#.3g", real(model, "kl_p99"));
        bm_table_cell(&table, "%.1f%%", 100 * real(model, "top1"));
    }
    bm_table_finish(&table, out);
}

/* A few layers spread over the depth; the JSON has them all. */
static void show_layers(const bm_json *models, bm_text *out) {
    int64_t layers = (int64_t)bm_json_count(bm_json_get(bm_json_at(models, 0), "layer_errors"));
    int64_t shown = bm_min(layers, SHOWN_LAYERS);
    char columns[SHOWN_LAYERS + 2] = "l";
    memset(columns + 1, 'r', (size_t)shown);
    bm_table table = {.columns = columns};
    for (size_t row = 0; row <= bm_json_count(models); row++) {
        const bm_json *model = row ? bm_json_at(models, row - 1) : NULL;
        bm_table_cell(&table, "%s", row ? string(model, "model") : "error after layer");
        for (int64_t i = 0; i < shown; i++) {
            size_t layer = (size_t)(i * (layers - 1) / bm_max(shown - 1, 1));
            if (row)
                bm_table_cell(&table, "%.1f%%",
                              100 * bm_json_real(bm_json_at(bm_json_get(model, "layer_errors"), layer), 0));
            else
                bm_table_cell(&table, "%zu", layer);
        }
    }
    bm_table_finish(&table, out);
}

void bm_report_evaluation(const bm_json *result, bm_text *out) {
    const bm_json *models = bm_json_get(result, "models"), *first = bm_json_at(models, 0);
    const char *source = bm_json_get_string(result, "source");
    show_models(models, source, out);
    if (source) {
        bm_text_append(out, "\n");
        show_layers(models, out);
    }
    bm_text_format(out, "\nScored on %s %s in %s.%s\n", count_of(first, "tokens").text, string(first, "scored"),
                   bm_show_seconds(real(result, "seconds")).text,
                   source ? " KL is in nats a token, with its standard error; lower is better." : "");
    if (bm_json_get(result, "report")) {
        bm_text_append(out, "Report: ");
        bm_text_append_printable(out, string(result, "report"));
        bm_text_append(out, "\n");
    }
}

/* Line breaks stay as they are. */
static void append_lines(bm_text *out, const char *text) {
    bm_text line = {0};
    while (*text) {
        size_t length = strcspn(text, "\n");
        bm_text_clear(&line);
        bm_text_append_bytes(&line, text, length);
        bm_text_append_printable(out, bm_text_string(&line));
        out->failed |= line.failed;
        text += length;
        if (*text)
            bm_text_append_bytes(out, text++, 1);
    }
    bm_text_free(&line);
}

void bm_report_run(const bm_json *result, bm_text *out) {
    if (!bm_json_has(result, "rendered_prompt"))
        append_lines(out, string(result, "prompt"));
    append_lines(out, string(result, "text"));
    bm_text_append(out, "\n");
}

void bm_report_calibration(const bm_json *result, bm_text *out) {
    if (!bm_json_get_boolean(result, "complete", true)) {
        bm_text_format(out, "Part %s of %s is done; the last to finish writes the file.\n",
                       count_of(result, "part").text, count_of(result, "parts").text);
        return;
    }
    bm_text_append(out, "Wrote ");
    bm_text_append_printable(out, string(result, "output"));
    bm_text_format(out, " from %s tokens of %s in %s.\n", count_of(result, "tokens").text,
                   bm_json_get(result, "text") ? "text" : "the model's own text",
                   bm_show_seconds(real(result, "seconds")).text);
    const bm_json *experts = bm_json_get(result, "experts");
    if (experts)
        bm_text_format(out, "Its %s routed experts saw from %s to %s tokens each.\n", count_of(experts, "count").text,
                       count_of(experts, "least_tokens").text, count_of(experts, "most_tokens").text);
    bm_text_append(out, "Pass it to bitmill quantize with --stats.\n");
}
