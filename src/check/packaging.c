/* The files of a checkpoint: shards against their index, and side files against each other and the source's. */
#include "check/steps.h"

#include "base/sizes.h"
#include "output/documents.h"
#include "source/purpose.h"
#include "store/json_files.h"
#include "store/named_files.h"
#include "store/overlay.h"

#include <stdlib.h>

enum { PIECE = 64 * 1024 };

static const char TOKENIZER[] = "tokenizer.json";
static const char *const SETTINGS_FILES[] = {"tokenizer_config.json", "chat_template.json", "processor_config.json",
                                             "preprocessor_config.json"};

void bm_check_files(bm_audit *audit) {
    for (int kind = 0; kind < BM_FLAW_KINDS; kind++) {
        const bm_flaw *flaw = &audit->model->store->flaws[kind];
        if (!flaw->count)
            continue;
        bm_fault_id fault =
            kind == BM_FLAW_MISSING_FILE || kind == BM_FLAW_SHORT_FILE ? BM_FILE_MISSING : BM_INDEX_WRONG;
        bm_severity severity = kind == BM_FLAW_TOTAL_SIZE ? BM_WARNING : BM_ERROR;
        if (kind == BM_FLAW_UNUSED_FILE && !bm_starts_with(bm_after_last(flaw->subject, '/'), "model"))
            severity = BM_NOTE; /* mlx-lm reads every model*.safetensors, and no other */
        bm_report(&audit->findings, fault, severity, flaw->subject, "%s", flaw->message);
        audit->findings.found[fault][severity].count += flaw->count - 1;
    }
    bm_check_markers(audit);
}

bool bm_check_named_files(bm_audit *audit, bm_error *err) {
    const bm_store *store = audit->model->store;
    const char *main = bm_named_main_file(store->config);
    bm_names names = {0};
    bool ok = (!main || bm_names_add(&names, main, err)) && bm_named_tower_files(store->config, &names, err);
    for (size_t i = 0; ok && i < names.count; i++)
        if (!bm_store_has_file(store, names.items[i]))
            bm_report(&audit->findings, BM_NAMED_FILE_MISSING, BM_ERROR, names.items[i],
                      "config.json names it, but it is not there");
    free(names.items);
    return ok;
}

static bool same_file(const bm_store *a, const bm_store *b, const char *name, bool *same, bm_error *err) {
    bm_input one = {0}, other = {0};
    char *buffer = bm_allocate(2, PIECE, err);
    bool ok = buffer && bm_input_open(&one, &a->place, name, err) && bm_input_open(&other, &b->place, name, err);
    *same = ok && one.size == other.size;
    for (int64_t at = 0; ok && *same && at < one.size; at += PIECE) {
        int64_t bytes = bm_min(PIECE, one.size - at);
        ok = bm_input_read(&one, at, buffer, bytes, err) && bm_input_read(&other, at, buffer + PIECE, bytes, err);
        *same = ok && !memcmp(buffer, buffer + PIECE, (size_t)bytes);
    }
    bm_input_close(&one);
    bm_input_close(&other);
    free(buffer);
    return ok;
}

/* Whether `key` is followed by an object within the piece of the file at `offset`. */
static bool piece_sets(const bm_input *input, int64_t offset, const char *key, bool *set, bm_error *err) {
    char piece[8192];
    int64_t bytes = bm_min(sizeof piece - 1, input->size - offset);
    if (!bm_input_read(input, offset, piece, bytes, err))
        return false;
    piece[bytes] = 0;
    for (const char *at = piece; (at = strstr(at, key));) {
        at += strlen(key);
        *set |= at[strspn(at, " \t\r\n:")] == '{';
    }
    return true;
}

/* The file may be tens of megabytes, and these settings stand before its vocabulary, or after it if keys are sorted. */
static bool tokenizer_sets(const bm_store *store, const char *key, bool *set, bm_error *err) {
    bm_input input = {0};
    *set = false;
    bool ok = !bm_store_has_file(store, TOKENIZER) ||
              (bm_input_open(&input, bm_store_place_of(store, TOKENIZER), TOKENIZER, err) &&
               piece_sets(&input, 0, key, set, err) && piece_sets(&input, bm_max(input.size - 8191, 0), key, set, err));
    bm_input_close(&input);
    return ok;
}

/* Embedders and classifiers take texts of a bounded length, and are published with both settings. */
static bool check_cutting(bm_audit *audit, bm_error *err) {
    static const char *const KEYS[] = {"\"truncation\"", "\"padding\""};
    bool judged = audit->original || bm_source_purpose(audit->model) == BM_PREDICTS_TOKENS;
    for (size_t i = 0; judged && i < BM_COUNT(KEYS); i++) {
        bool here = false, there = false;
        if (!tokenizer_sets(audit->model->store, KEYS[i], &here, err) ||
            (audit->original && !tokenizer_sets(audit->original->store, KEYS[i], &there, err)))
            return false;
        if (here && !there)
            bm_report(&audit->findings, BM_TOKENIZER_CUTS, audit->original ? BM_ERROR : BM_WARNING, TOKENIZER,
                      "it sets %s, which %s", KEYS[i], audit->original ? "the source's does not" : "should be null");
    }
    return true;
}

static bool has_tokenizer(const bm_store *store) {
    static const char *const GLOBS[] = {"tokenizer.json", "*.model", "*.tiktoken", "vocab.*", "tekken.json"};
    for (size_t i = 0; i < store->place.names.count; i++)
        for (size_t j = 0; j < BM_COUNT(GLOBS); j++)
            if (bm_glob_match(GLOBS[j], store->place.names.items[i]))
                return true;
    return false;
}

bool bm_load_side_json(const bm_store *store, const char *name, bm_findings *findings, bm_json **json, bm_error *err) {
    if (bm_store_load_json(store, name, json, err))
        return true;
    if (err->status == BITMILL_ERROR_INPUT && findings)
        bm_report(findings, BM_SIDE_FILE_LOST, BM_ERROR, name, "%s", err->message);
    return err->status == BITMILL_ERROR_INPUT;
}

/* Covers the files that are too large to parse, and those that nothing else here reads. */
static bool check_cut_files(bm_audit *audit, const char **name, bm_error *err) {
    bool read = bm_store_find_cut_json(audit->model->store, name, err);
    if (*name && (read || err->status == BITMILL_ERROR_INPUT))
        bm_report(&audit->findings, BM_SIDE_FILE_LOST, BM_ERROR, *name, "%s",
                  read ? bm_name_of("%s is cut short or is no JSON", *name).text : err->message);
    return read || err->status == BITMILL_ERROR_INPUT;
}

/* A value of "auto_map" is "module.Class", or a list of such; "owner/model--module.Class" is code from elsewhere. */
static void check_code(bm_audit *audit, const bm_json *value) {
    for (bm_json_member m = bm_json_first(value); m.key; m = bm_json_next(m))
        check_code(audit, m.value);
    for (size_t i = 0; bm_json_type_of(value) == BM_JSON_ARRAY && i < bm_json_count(value); i++)
        check_code(audit, bm_json_at(value, i));
    const char *class = bm_json_string(value);
    if (!class || strstr(class, "--") || !bm_parent_length(class))
        return;
    bm_name file = bm_name_of("%.*s.py", bm_parent_length(class), class);
    for (char *dot = file.text; (dot = strchr(dot, '.')) != strrchr(file.text, '.');)
        *dot = '/'; /* a module in a package */
    bool inherited = audit->original && !bm_store_has_file(audit->original->store, file.text);
    if (bm_path_is_contained(file.text) && !bm_store_has_file(audit->model->store, file.text))
        bm_report(&audit->findings, BM_SIDE_FILE_LOST, inherited || audit->model->naming ? BM_WARNING : BM_ERROR,
                  file.text, "\"auto_map\" names it, but it is not there");
}

static bool compare_with_source(bm_audit *audit, bm_error *err) {
    const bm_store *store = audit->model->store, *source = audit->original->store;
    bm_arena arena = {0};
    bm_names names = {0};
    bool ok = bm_store_side_files(source, &arena, &names, err);
    for (size_t i = 0; ok && i < names.count; i++) {
        const char *name = names.items[i];
        bool present = bm_store_has_file(store, name), same = false;
        bm_severity severity = bm_is_about_model(name) ? BM_NOTE : BM_WARNING;
        if (present && bm_equal(name, BM_CARD_FILE))
            continue; /* a model card is meant to tell of this checkpoint */
        ok = !present || same_file(store, source, name, &same, err);
        if (ok && !same)
            bm_report(&audit->findings, present ? BM_SIDE_FILE_CHANGED : BM_SIDE_FILE_LOST, severity, name,
                      present ? "it differs from the source's" : "the source has it, and this checkpoint does not");
    }
    free(names.items);
    bm_arena_free(&arena);
    return ok;
}

/* Bare tensors make no claim to be a model that loads. Beside a tokenizer they do. */
static void check_config_is_there(bm_audit *audit) {
    const bm_store *store = audit->model->store;
    if (!store->config && !store->place.only && !store->container->own_model_code && has_tokenizer(store))
        bm_report(&audit->findings, BM_SIDE_FILE_LOST, BM_ERROR, "config.json",
                  "it is not there, and no runtime loads a model without it");
}

bool bm_check_side_files(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model, *original = audit->original;
    check_config_is_there(audit);
    if (!has_tokenizer(model->store) && (!original || has_tokenizer(original->store)))
        bm_report(&audit->findings, BM_SIDE_FILE_LOST, original ? BM_ERROR : BM_WARNING, TOKENIZER,
                  "there is no tokenizer%s", original ? ", and the source has one" : "");
    const char *cut = NULL;
    if (!check_cut_files(audit, &cut, err))
        return false;
    check_code(audit, bm_json_get(model->config, "auto_map"));
    for (size_t i = 0; i < BM_COUNT(SETTINGS_FILES); i++) {
        bm_json *settings = NULL;
        if (!bm_equal(cut, SETTINGS_FILES[i]) &&
            !bm_load_side_json(model->store, SETTINGS_FILES[i], &audit->findings, &settings, err))
            return false;
        check_code(audit, bm_json_get(settings, "auto_map"));
        bm_json_free(settings);
    }
    return (bm_equal(cut, TOKENIZER) || check_cutting(audit, err)) && bm_check_templates(audit, err) &&
           (!original || compare_with_source(audit, err));
}
