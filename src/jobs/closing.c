#include "jobs/closing.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "check/check.h"
#include "jobs/lone_file.h"
#include "output/documents.h"
#include "report/card.h"

#include <limits.h>
#include <stdio.h>

/* What checking takes for each tensor, and what stays resident once the source and the plan are freed. */
enum { BYTES_PER_TENSOR = 1536 };
#define BYTES_LEFT_RESIDENT (24 * BM_MIB)

bool bm_closing_foresee(const bm_call *call, size_t tensors, bm_error *err) {
    const bm_machine *machine = &call->machine;
    int64_t bytes = (int64_t)tensors * BYTES_PER_TENSOR;
    return bytes + BYTES_LEFT_RESIDENT <= machine->memory || bytes <= bm_machine_room(machine) ||
           bm_unsound(machine->observer, err, BITMILL_ERROR_MEMORY,
                      "checking the output needs more memory than the cap of %s; pass --memory %s or more",
                      bm_show_memory(machine->memory).text, bm_show_memory(bytes + BYTES_LEFT_RESIDENT + BM_MIB).text);
}

/* It allocates nothing, since want of memory may be why the job fails. */
bool bm_closing_withdraw(const bm_call *call) {
    char config[PATH_MAX];
    if (bm_call_written(call) != call->output)
        remove(bm_call_written(call));
    else if (snprintf(config, sizeof config, "%s/config.json", call->output) < (int)sizeof config)
        remove(config);
    return false;
}

static bool check_output(const bm_call *call, bm_error *err) {
    const bm_options *options = call->options;
    bm_source *model =
        bm_source_open_with(bm_call_written(call), &options->families, (bm_store_options){.tolerant = true}, NULL, err);
    bm_audit audit = {.model = model, .ranks = (int)options->tp, .machine = &call->machine};
    bool ok = model && (!model->store->container->self_describing || bm_source_keep_all(model, err)) &&
              (!options->runtime || (audit.runtime = bm_runtime_find(options->runtime, err))) &&
              bm_audit_headers(&audit, err);
    for (int fault = 0; ok && fault < BM_FAULT_COUNT; fault++) {
        const bm_finding *finding = &audit.findings.found[fault][BM_ERROR];
        ok = !finding->count ||
             bm_unsound(call->machine.observer, err, BITMILL_ERROR_UNSUPPORTED, "%s fails its own check: %s: %s: %s",
                        call->output, bm_fault_kind((bm_fault_id)fault), bm_text_string(&finding->tensors[0]),
                        bm_text_string(&finding->message));
    }
    bm_audit_free(&audit);
    bm_source_close(model);
    return ok;
}

/* Cuts the folders off each mention of `path`. */
static void shorten_path(bm_text *text, const char *path) {
    size_t length = path ? strlen(path) : 0;
    while (length > 1 && path[length - 1] == '/')
        length--;
    size_t folders = length;
    while (folders && path[folders - 1] != '/')
        folders--;
    for (char *at = text->data; folders && at && *at; at++) {
        if (strncmp(at, path, length) != 0)
            continue;
        memmove(at, at + folders, strlen(at + folders) + 1);
        text->length -= folders;
    }
}

/* A card is published, so it holds no local path. */
static void append_public_reason(const bm_call *call, const char *reason, bm_json *reasons) {
    const bm_options *options = call->options;
    const char *paths[] = {options->adapter, options->recipe, options->stats, options->text, options->measurements};
    bm_text text = {0};
    bm_text_append(&text, reason);
    for (size_t i = 0; i < options->families.count; i++)
        shorten_path(&text, options->families.items[i]);
    for (size_t i = 0; i < options->more_text.count; i++)
        shorten_path(&text, options->more_text.items[i]);
    for (size_t i = 0; i < BM_COUNT(paths); i++)
        shorten_path(&text, paths[i]);
    shorten_path(&text, call->output);
    shorten_path(&text, call->models[0]);
    bm_json_append(reasons, text.failed ? NULL : bm_json_new_string(bm_text_string(&text)));
    bm_text_free(&text);
}

static bool mark_card(const bm_call *call, const bm_json *unsound, bm_error *err) {
    bm_json *reasons = bm_json_new_array();
    for (size_t i = 0; i < bm_json_count(unsound); i++)
        append_public_reason(call, bm_json_string(bm_json_at(unsound, i)), reasons);
    bool ok = bm_json_check(reasons, err) && bm_documents_edit_card(call->output, bm_card_mark_unsound, reasons, err);
    bm_json_free(reasons);
    return ok;
}

static void conclude(const bm_call *call) {
    const bool sound = !call->machine.observer->unsound;
    bm_json_put_boolean(call->result, "checked", sound && bm_json_get_boolean(call->result, "complete", false));
    if (sound)
        return;
    bm_json_put_null(call->result, "load_command");
    bm_json_put_null(call->result, "loading");
}

bool bm_closing_recheck(const bm_call *call, size_t marked, bm_error *err) {
    const bm_observer *observer = call->machine.observer;
    if (!observer->unsound && !check_output(call, err))
        return false;
    conclude(call);
    return bm_json_count(observer->unsound) == marked || mark_card(call, observer->unsound, err);
}

bool bm_closing_run(const bm_call *call, bm_error *err) {
    const bm_observer *observer = call->machine.observer;
    bool complete = bm_json_get_boolean(call->result, "complete", false);
    if (complete && !observer->unsound && !check_output(call, err))
        return bm_closing_withdraw(call);
    conclude(call);
    return !complete || !observer->unsound || mark_card(call, observer->unsound, err) || bm_closing_withdraw(call);
}
