#include "jobs/reproduce.h"

#include "source/label.h"
#include "store/data_set.h"

static void append_word(const char *word, bm_text *out) {
    bm_text_append(out, " ");
    bm_text_append_quoted(out, word);
}

static void append_path(const char *path, bm_text *out) {
    bm_name whole = bm_name_of("%s", path);
    for (size_t end = strlen(whole.text); end > 1 && whole.text[end - 1] == '/';)
        whole.text[--end] = 0;
    bm_text_append(out, " ");
    bm_text_append_quoted_path(out, bm_after_last(whole.text, '/'));
}

/* A model that was opened, and is no path here, is a name on a hub. */
static void append_model(const char *model, bm_text *out) {
    if (bm_path_kind_of(model) == BM_PATH_ABSENT)
        append_word(model, out);
    else
        append_path(model, out);
}

static void append_option(const bitmill_option *option, const char *value, bm_text *out) {
    bm_text_format(out, " --%s", option->name);
    if (bm_equal(option->value, "MODEL") || bm_has_word("recipe adapter", option->name))
        append_model(value, out);
    else if (bm_equal(option->value, "FILE") && !bm_is_hub_address(value))
        append_path(value, out);
    else if (option->value)
        append_word(value, out);
}

void bm_append_command(const bm_call *call, const bm_source *model, bm_text *out) {
    bm_name revision = model && !model->store->place.only ? bm_source_revision(model) : (bm_name){{0}};
    bm_text_format(out, "bitmill %s", call->command->name);
    if (*revision.text)
        append_word(revision.text, out);
    else
        for (size_t i = 0; i < call->model_count; i++)
            append_model(call->models[i], out);
    if (call->output) {
        bm_text_append(out, " -o");
        append_path(call->lone_file ? call->lone_file : call->output, out);
    }
    bm_text value = {0};
    for (size_t i = 0; bitmill_option_at(i); i++) {
        const bitmill_option *option = bitmill_option_at(i);
        bool applies = !*option->commands || bm_has_word(option->commands, call->command->name);
        for (size_t n = 0; applies && bm_option_is_reproduced(i) && bm_options_spell(call->options, i, n, &value); n++)
            append_option(option, bm_text_string(&value), out);
    }
    out->failed |= value.failed;
    bm_text_free(&value);
}
