#include "text/records.h"

#include "base/json_size.h"
#include "base/quantity.h"
#include "base/sizes.h"

#include <strings.h>

enum { TREE_BYTES_PER_BYTE = 3 };

static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot + 1, extension) == 0;
}

bool bm_holds_records(const char *path, bm_span file, const char *column) {
    static const char *const KEYS[] = {"text", "input_ids", "messages"};
    if (has_extension(path, "jsonl") || has_extension(path, "ndjson") || has_extension(path, "json"))
        return true;
    bm_cursor_take(&file, '[');
    for (size_t i = 0; i < BM_COUNT(KEYS); i++)
        if (bm_cursor_member(file, KEYS[i]).data)
            return true;
    /* Records with other keys would be tokenized as braces and quotes; only the name can say that this is meant. */
    return (column || !has_extension(path, "txt")) && bm_cursor_take(&file, '{') && bm_cursor_peek(&file) == '"';
}

bm_records bm_records_start(const char *path, bm_span file) {
    bm_records records = {.file = file, .rest = file, .path = path};
    records.listed = bm_cursor_take(&records.rest, '[');
    return records;
}

bool bm_records_locate(const bm_records *records, bm_error *err) {
    return bm_fail_within(err, "%s: line %lld", records->path,
                          (long long)bm_line_of(records->file, records->text.data));
}

static bool check_size(bm_span text, int64_t memory, bm_error *err) {
    int64_t needed = (int64_t)text.length * TREE_BYTES_PER_BYTE +
                     bm_json_measure(text.data, text.length).values * BM_JSON_VALUE_BYTES;
    return needed <= memory ||
           bm_fail(err, BITMILL_ERROR_MEMORY,
                   "a record of %s does not fit in memory; split it into several, or raise --memory by %s",
                   bm_show_size((int64_t)text.length).text, bm_show_memory(needed - memory).text);
}

/* Parses the record again below as many empty lines as the file has above it, so that the error names its true line. */
static bool explain_syntax(const bm_records *records, bm_error *err) {
    bm_text padded = {0};
    bm_text_repeat(&padded, '\n', (size_t)bm_line_of(records->file, records->text.data) - 1);
    bm_text_append_bytes(&padded, records->text.data, records->text.length);
    if (bm_text_check(&padded, err))
        bm_json_free(bm_json_parse(padded.data, padded.length, records->path, err));
    bm_text_free(&padded);
    return false;
}

/* Skips a comma and a list's closing bracket, and says whether the records are over. */
static bool at_end(bm_records *records) {
    bm_cursor_take(&records->rest, ',');
    if (records->listed && bm_cursor_take(&records->rest, ']'))
        records->listed = false;
    if (bm_cursor_peek(&records->rest) && bm_span_starts_with(records->rest, (bm_span){"\xEF\xBB\xBF", 3}))
        records->rest = bm_span_from(records->rest, 3); /* the byte-order mark of a file that was joined on */
    return !records->rest.length && !records->listed;
}

bool bm_records_next(bm_records *records, int64_t memory, bm_error *err) {
    bm_json_free(records->json);
    records->json = NULL;
    if (at_end(records))
        return true;
    bool is_object = bm_cursor_peek(&records->rest) == '{';
    records->text = bm_cursor_value(&records->rest);
    if (!is_object) {
        bm_error_set(err, BITMILL_ERROR_INPUT, "%s",
                     records->text.data == records->file.data + records->file.length
                         ? "the list of records is never closed; the file may be cut short"
                         : "expected a record such as {\"text\": \"...\"}; name a file of plain text *.txt");
        return bm_records_locate(records, err);
    }
    if (!check_size(records->text, memory, err))
        return bm_records_locate(records, err);
    records->json = bm_json_parse(records->text.data, records->text.length, records->path, err);
    return records->json || explain_syntax(records, err);
}

/* A shell command that loads the model's tokenizer as `t` and prints `record` for each `r` of `inputs`. Python has the
 * file's text as `s`. */
static void append_command(bm_text *command, const char *loading, const char *record, const char *inputs,
                           const char *model, const char *path, const char *ending) {
    bm_text_format(
        command,
        "python3 -c 'import json,sys,transformers; t=transformers.AutoTokenizer.from_pretrained(sys.argv[1]%s); "
        "b=open(sys.argv[2],\"rb\").read(); s=b.decode(json.detect_encoding(b)); "
        "[print(json.dumps(%s)) for r in %s]' ",
        loading, record, inputs);
    bm_text_append_quoted_path(command, model);
    bm_text_append(command, " ");
    bm_text_append_quoted_path(command, path);
    bm_text_format(command, " > %s", bm_quote("%s.%s.jsonl", bm_after_last(path, '/'), ending).text);
}

static const char *records_in_python(const bm_records *records) {
    return records->listed ? "json.loads(s)" : "map(json.loads,filter(str.strip,s.split(chr(10))))";
}

void bm_records_advise_rendering(const bm_records *records, const char *model, bm_error *err) {
    static const char RECORD[] =
        "{\"text\":t.apply_chat_template(r[\"messages\"],tools=r.get(\"tools\"),tokenize=False)} "
        "if \"messages\" in r else r";
    bm_text command = {0};
    append_command(&command, "", RECORD, records_in_python(records), model, records->path, "rendered");
    bm_error cause = *err;
    if (bm_text_check(&command, err))
        bm_error_set(err, cause.status, "%s; pass --text the file that this command writes: %s", cause.message,
                     command.data);
    bm_text_free(&command);
}

bool bm_refuse_other_tokenizer(const char *path, const bm_records *records, const char *model, bm_error *err) {
    static const char RECORD[] =
        "r if \"input_ids\" in r else {\"input_ids\":t.encode(r[\"text\"] if \"text\" in r else "
        "t.apply_chat_template(r[\"messages\"],tools=r.get(\"tools\"),tokenize=False),add_special_tokens=False)}";
    static const char PLAIN[] = "[{\"text\":s.replace(chr(13)+chr(10),chr(10)).replace(chr(13),chr(10))}]";
    bm_text command = {0};
    append_command(&command, ",trust_remote_code=True", RECORD, records ? records_in_python(records) : PLAIN, model,
                   path, "ids");
    if (bm_text_check(&command, err))
        bm_error_set(err, BITMILL_ERROR_UNSUPPORTED,
                     "%s has no tokenizer.json, and bitmill does not read its tokenizer. If you trust the model's "
                     "own code, which this runs, pass --text the file that this command writes: %s",
                     model, command.data);
    bm_text_free(&command);
    return false;
}
