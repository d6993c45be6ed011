#include "report/forward.h"

#include "base/map.h"
#include "base/quantity.h"
#include "base/sizes.h"
#include "report/table.h"

#include <stdlib.h>

enum { SHOWN_LAYERS = 8, SHORT_LABEL = 17 /* leaves room for every column */ };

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

static size_t longest(const bm_json *models, const char *key) {
    size_t most = 0;
    for (size_t i = 0; i < bm_json_count(models); i++)
        most = (size_t)bm_max((int64_t)most, (int64_t)strlen(string(bm_json_at(models, i), key)));
    return most;
}

/* Long paths give way to their last parts, if those tell the models apart. */
static const char *label_key(const bm_json *models) {
    bm_map seen = {0};
    bm_error ignored;
    bool by_name = longest(models, "model") > SHORT_LABEL;
    for (size_t i = 0; by_name && i < bm_json_count(models); i++) {
        const char *name = string(bm_json_at(models, i), "name");
        by_name = bm_map_get(&seen, name) < 0 && bm_map_put(&seen, name, 0, &ignored);
    }
    bm_map_free(&seen);
    return by_name ? "name" : "model";
}

static void show_models(const bm_json *result, const char *key, bm_text *out) {
    const bm_json *models = bm_json_get(result, "models");
    const bool source = bm_json_get(result, "source"), tails = source && longest(models, key) <= SHORT_LABEL;
    bm_table table = {.columns = tails ? "lrrrrrrr" : source ? "lrrrrr" : "lrr"};
    bm_table_heading(&table, "model|size|perplexity");
    if (source) {
        bm_table_heading(&table, tails ? "KL|error|median|99%|top-1" : "KL|error|top-1");
        bm_table_cell(&table, "(source)");
        bm_table_cell(&table, "-");
        bm_table_cell(&table, "%.3f", real(bm_json_at(models, 0), "source_perplexity"));
        bm_table_heading(&table, tails ? "-|-|-|-|-" : "-|-|-");
    }
    for (size_t i = 0; i < bm_json_count(models); i++) {
        const bm_json *model = bm_json_at(models, i);
        bm_table_cell(&table, "%s", string(model, key));
        bm_table_cell(&table, "%s", bm_show_size(bm_json_get_integer(model, "file_bytes", 0)).text);
        bm_table_cell(&table, "%.3f", real(model, "perplexity"));
        if (!source)
            continue;
        bm_table_cell(&table, "%#.4g", real(model, "kl"));
        bm_table_cell(&table, "%#.2g", real(model, "kl_standard_error"));
        if (tails) {
            bm_table_cell(&table, "%#.3g", real(model, "kl_median"));
            bm_table_cell(&table, "%#.3g", real(model, "kl_p99"));
        }
        bm_table_cell(&table, "%.1f%%", 100 * real(model, "top1"));
    }
    bm_table_finish(&table, out);
}

/* A few layers spread over the depth; the JSON has them all. */
static void show_layers(const bm_json *models, const char *key, bm_text *out) {
    int64_t layers = (int64_t)bm_json_count(bm_json_get(bm_json_at(models, 0), "layer_errors"));
    int64_t shown = bm_min(layers, longest(models, key) <= SHORT_LABEL ? SHOWN_LAYERS : SHOWN_LAYERS - 2);
    char columns[SHOWN_LAYERS + 2] = "l";
    memset(columns + 1, 'r', (size_t)shown);
    bm_table table = {.columns = columns};
    for (size_t row = 0; row <= bm_json_count(models); row++) {
        const bm_json *model = row ? bm_json_at(models, row - 1) : NULL;
        bm_table_cell(&table, "%s", row ? string(model, key) : "error after layer");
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
    if (bm_json_get(result, "markdown")) {
        bm_text_append(out, string(result, "markdown"));
        return;
    }
    const char *key = label_key(models);
    show_models(result, key, out);
    if (source) {
        bm_text_append(out, "\n");
        show_layers(models, key, out);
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
