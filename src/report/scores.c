#include "report/scores.h"

#include "base/quantity.h"
#include "report/card_frame.h"
#include "report/markdown.h"

static const char QUALITY[] = "- **Quality:** ", SIBLINGS[] = "### Side by side\n";

static double real(const bm_json *figures, const char *key) {
    return bm_json_get_real(figures, key, 0);
}

static void append_source(const bm_card_score *score, bm_text *out) {
    if (score->source)
        bm_markdown_code(score->source, out);
    else
        bm_text_append(out, "the base model");
}

static void append_sample(const bm_card_score *score, const bm_json *figures, bm_text *out) {
    bm_text_format(out, "on %s %s", bm_show_count(bm_json_get_integer(figures, "tokens", 0)).text,
                   score->texts.count ? "tokens of " : "held-out tokens of the calibration text");
    bm_markdown_file_names(score->texts, out);
}

void bm_describe_score(const bm_card_score *score, bm_text *out) {
    const bm_json *figures = score->figures;
    bm_text_append(out, QUALITY);
    if (!bm_json_get(figures, "perplexity")) {
        bm_text_append(out, "not measured; `bitmill eval MODEL --source BASE --text FILE --card` measures it\n");
        return;
    }
    if (bm_json_get(figures, "kl")) {
        bm_text_append(out, "KL divergence from ");
        append_source(score, out);
        bm_text_format(
            out, " of %#.3g nats a token, the same likeliest token %.1f%% of the time, perplexity %.2f against %.2f",
            real(figures, "kl"), 100 * real(figures, "top1"), real(figures, "perplexity"),
            real(figures, "source_perplexity"));
    } else {
        bm_text_format(out, "perplexity %.2f", real(figures, "perplexity"));
    }
    bm_text_append(out, "; measured ");
    append_sample(score, figures, out);
    if (bm_json_get_boolean(figures, "optimistic", false))
        bm_text_append(out, " (which also told the training when to stop, and so flatter it a little)");
    bm_text_append(out,
                   bm_json_get_boolean(figures, "weights_only", false) ? ", with only its weights quantized\n" : "\n");
}

static void append_row(const bm_json *model, bool here, bm_text *out) {
    bm_text_append(out, "| ");
    bm_markdown_cell(bm_json_get_string(model, "name"), out);
    bm_text_format(out, "%s | %s |", here ? " (this one)" : "",
                   bm_show_size(bm_json_get_integer(model, "file_bytes", 0)).text);
    if (bm_json_get(model, "bits_per_weight"))
        bm_text_format(out, " %.2f |", real(model, "bits_per_weight"));
    if (bm_json_get(model, "kl"))
        bm_text_format(out, " %#.3g ± %#.2g | %.1f%% |", real(model, "kl"), real(model, "kl_standard_error"),
                       100 * real(model, "top1"));
    if (bm_json_get(model, "perplexity"))
        bm_text_format(out, " %.2f |", real(model, "perplexity"));
    bm_text_append(out, "\n");
}

void bm_describe_siblings(const bm_card_score *score, bm_text *out) {
    const bm_json *first = bm_json_at(score->siblings, 0);
    const bool bits = bm_json_get(first, "bits_per_weight"), kl = bm_json_get(first, "kl"),
               scored = bm_json_get(first, "perplexity");
    bm_text_format(out, "| Model | Size |%s%s%s\n|---|--:|%s%s%s\n", bits ? " Bits a weight |" : "",
                   kl ? " KL | Same token |" : "", scored ? " Perplexity |" : "", bits ? "--:|" : "",
                   kl ? "--:|--:|" : "", scored ? "--:|" : "");
    for (size_t i = 0; i < bm_json_count(score->siblings); i++)
        append_row(bm_json_at(score->siblings, i), bm_json_at(score->siblings, i) == score->figures, out);
    if (!scored)
        return;
    bm_text_append(out, "\nMeasured ");
    append_sample(score, bm_json_get(score->figures, "tokens") ? score->figures : first, out);
    if (kl) {
        bm_text_append(out, ".\nKL is the divergence from ");
        append_source(score, out);
        bm_text_format(out,
                       ", whose perplexity is %.2f.\nIt is in nats a token, with its standard error; lower is better",
                       real(first, "source_perplexity"));
    }
    bm_text_append(out, ".\n");
}

bool bm_card_put_score(const void *context, const bm_text *old, bm_text *card, bm_error *err) {
    const bm_card_score *score = context;
    bm_text line = {0}, table = {0}, scored = {0};
    bm_describe_score(score, &line);
    if (bm_json_count(score->siblings) > 1) {
        bm_text_format(&table, "%s\n", SIBLINGS);
        bm_describe_siblings(score, &table);
        bm_text_append(&table, "\n");
    }
    if (bm_json_get(score->figures, "perplexity"))
        bm_card_replace_line(old, QUALITY, bm_text_string(&line), &scored);
    else /* a score from an earlier run still holds */
        bm_text_append_bytes(&scored, bm_text_string(old), old->length);
    if (table.length)
        bm_card_replace_part(&scored, SIBLINGS, table.data, card);
    else
        bm_text_append_bytes(card, bm_text_string(&scored), scored.length);
    bool ok = bm_text_check(&line, err) && bm_text_check(&table, err) && bm_text_check(&scored, err) &&
              bm_text_check(card, err);
    bm_text_free(&line);
    bm_text_free(&table);
    bm_text_free(&scored);
    return ok;
}
