#include "report/ladder.h"

#include "base/quantity.h"
#include "model/module.h"
#include "report/table.h"
#include "source/label.h"
#include "store/overlay.h"
#include "store/pruning.h"

#include <ctype.h>

enum { LONGEST_BASE = 48, LONGEST_REPOSITORY = 96 };

/* A hub takes letters, digits and underscores, with single hyphens or dots between them. */
static void append_repository(const char *wish, bm_text *out) {
    char separator = 0;
    for (size_t length = 0; *wish && length + 1 < LONGEST_REPOSITORY; wish++) {
        if ((unsigned char)*wish >= 0x80 || !(isalnum((unsigned char)*wish) || *wish == '_')) {
            separator = *wish == '.' ? '.' : '-';
            continue;
        }
        bm_text_repeat(out, separator, separator && length);
        bm_text_repeat(out, *wish, 1);
        length += 1 + (separator && length);
        separator = 0;
    }
}

static bm_name stem_of(const char *base, const bm_store *source) {
    const bm_name adapter = source->overlay ? bm_store_label(source->overlay->adapter) : (bm_name){""};
    const bm_name changes = bm_name_of("-%.*s-%s", LONGEST_BASE / 2, bm_after_last(adapter.text, '/'),
                                       source->pruning ? bm_name_of("%de", source->pruning->count).text : "");
    return bm_name_of("%.*s%s", LONGEST_BASE + 2 - (int)strlen(changes.text), bm_after_last(base, '/'), changes.text);
}

void bm_report_uploads(const char *base, const bm_store *source, bm_json *result) {
    const bm_json *models = bm_json_get(result, "models");
    bm_text command = {0};
    for (size_t i = 0; i < bm_json_count(models); i++) {
        bm_json *model = bm_json_at(models, i);
        bm_text_clear(&command);
        bm_text_append(&command, "hf upload ");
        append_repository(bm_name_of("%s-%s-%s", stem_of(base, source).text, bm_json_get_string(model, "format"),
                                     bm_json_get_string(model, "name"))
                              .text,
                          &command);
        bm_text_append(&command, " ");
        bm_text_append_quoted_path(&command, bm_json_get_string(model, "output"));
        bm_text_append(&command, " .");
        bm_json_put_string(model, "upload_command",
                           bm_json_get(model, "unsound") || command.failed ? NULL : command.data);
    }
    bm_text_free(&command);
}

static void show_models(const bm_json *models, bm_text *out) {
    const bool scored = bm_json_get(bm_json_at(models, 0), "kl");
    bm_table table = {.columns = scored ? "lrrrrrr" : "lrr"};
    bm_table_heading(&table, scored ? "model|size|bits|KL|error|top-1|perplexity" : "model|size|bits");
    for (size_t i = 0; i < bm_json_count(models); i++) {
        const bm_json *model = bm_json_at(models, i);
        bm_table_cell(&table, "%s", bm_json_get_string(model, "name"));
        bm_table_cell(&table, "%s", bm_show_size(bm_json_get_integer(model, "file_bytes", 0)).text);
        bm_table_cell(&table, "%.2f", bm_json_get_real(model, "bits_per_weight", 0));
        if (!scored)
            continue;
        bm_table_cell(&table, "%#.3g", bm_json_get_real(model, "kl", 0));
        bm_table_cell(&table, "%#.2g", bm_json_get_real(model, "kl_standard_error", 0));
        bm_table_cell(&table, "%.1f%%", 100 * bm_json_get_real(model, "top1", 0));
        bm_table_cell(&table, "%.3f", bm_json_get_real(model, "perplexity", 0));
    }
    bm_table_finish(&table, out);
}

static void show_line(const char *label, const char *text, bm_text *out) {
    if (!text)
        return;
    bm_text_append(out, label);
    bm_text_append_printable(out, text);
    bm_text_append(out, "\n");
}

void bm_summarise_ladder(const bm_json *result, bm_text *out) {
    const bm_json *models = bm_json_get(result, "models"), *first = bm_json_at(models, 0),
                  *reasons = bm_json_get(result, "unsound");
    show_models(models, out);
    bm_text_append(out, "\n");
    if (bm_json_get(first, "kl"))
        bm_text_format(out, "Scored on %s tokens; the source's perplexity is %.3f\n",
                       bm_show_count(bm_json_get_integer(first, "tokens", 0)).text,
                       bm_json_get_real(first, "source_perplexity", 0));
    bm_text_format(out, "Took %s and %s of memory\n", bm_show_seconds(bm_json_get_real(result, "seconds", 0)).text,
                   bm_show_memory(bm_json_get_integer(result, "peak_memory", 0)).text);
    show_line("Written to ", bm_json_get_string(result, "output"), out);
    show_line("Report: ", bm_json_get_string(result, "report"), out);
    show_line("Load one with: ", bm_json_get_string(first, "load_command"), out);
    show_line("", bm_json_get_string(first, "loading"), out);
    const char *heading = "Publish them under your name on the hub with:\n";
    for (size_t i = 0; i < bm_json_count(models); i++) {
        const char *command = bm_json_get_string(bm_json_at(models, i), "upload_command");
        bm_text_append(out, command ? heading : "");
        heading = command ? "" : heading;
        show_line("  ", command, out);
    }
    bm_text_append(out, reasons ? "Unsound, and written only because of --allow-unsound:\n" : "");
    for (size_t i = 0; i < bm_json_count(reasons); i++)
        show_line("  - ", bm_json_string(bm_json_at(reasons, i)), out);
}
