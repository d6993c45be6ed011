#include "text/files.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/sort.h"
#include "base/unicode.h"
#include "store/data_set.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

/* At worst a byte of the file is there once as read, three times in the normalizer, and as a token of four. */
enum { MEMORY_PER_BYTE = 8, DEEPEST_FOLDER = 32 };

/* ---- Folders ---- */

static bool is_left_out(const char *name) {
    static const char *const NAMES[] = {"README",     "README.md",   "README.txt",        "LICENSE",
                                        "LICENSE.md", "LICENSE.txt", "dataset_info.json", "dataset_infos.json",
                                        "Thumbs.db",  "desktop.ini", "__MACOSX"};
    for (size_t i = 0; i < BM_COUNT(NAMES); i++)
        if (strcasecmp(name, NAMES[i]) == 0)
            return true;
    return *name == '.' || bm_ends_with(name, "~");
}

static int compare_names(const void *a, const void *b) {
    int order = bm_compare_naturally(*(const char *const *)a, *(const char *const *)b);
    return order ? order : bm_compare_strings(a, b);
}

static bool list_below(const char *folder, int depth, bm_arena *arena, bm_names *files, bm_error *err) {
    if (depth > DEEPEST_FOLDER)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: folders are nested over %d deep; does a link lead in a circle?",
                       folder, DEEPEST_FOLDER);
    bm_names names = {0};
    bool ok = bm_list_folder(arena, folder, &names, err);
    bm_sort(names.items, names.count, sizeof *names.items, compare_names);
    for (size_t i = 0; ok && i < names.count; i++) {
        if (is_left_out(names.items[i]))
            continue;
        const char *path = bm_path_join(arena, folder, names.items[i], err);
        bm_path_kind kind = path ? bm_path_kind_of(path) : BM_PATH_FILE;
        ok = kind == BM_PATH_FOLDER ? list_below(path, depth + 1, arena, files, err)
             : kind == BM_PATH_FILE ? bm_names_add(files, path, err)
                                    : bm_fail(err, BITMILL_ERROR_INPUT, "%s is not a regular file", path);
    }
    free(names.items);
    return ok;
}

bool bm_list_text_files(const char *path, bm_arena *arena, bm_names *files, bm_error *err) {
    if (bm_path_kind_of(path) != BM_PATH_FOLDER)
        return bm_names_add(files, path, err);
    size_t before = files->count;
    return list_below(path, 0, arena, files, err) &&
           (files->count > before || bm_fail(err, BITMILL_ERROR_INPUT, "%s: the folder holds no file of text", path));
}

/* ---- Contents ---- */

static bool check_size(const char *path, int64_t memory, bm_error *err) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size <= memory / MEMORY_PER_BYTE)
        return true;
    return bm_fail(err, BITMILL_ERROR_MEMORY,
                   "%s: %s of text does not fit in memory; pass a part of at most %s, or raise --memory by %s", path,
                   bm_show_size(status.st_size).text, bm_show_size(bm_max(memory, 0) / MEMORY_PER_BYTE).text,
                   bm_show_memory(status.st_size * MEMORY_PER_BYTE - memory).text);
}

static void append_sql_string(bm_text *sql, const char *text, const char *ending) {
    bm_text_append(sql, "'");
    for (; *text; text++)
        bm_text_format(sql, *text == '\'' ? "'%c" : "%c", *text);
    bm_text_format(sql, "%s'", ending);
}

/* DuckDB is one program with no dependencies, and reads hf:// addresses too. */
static bool refuse_parquet(const char *path, bm_error *err) {
    bm_text sql = {0}, command = {0};
    bm_text_append(&sql, "COPY (FROM read_parquet(");
    append_sql_string(&sql, path, "");
    bm_text_append(&sql, ")) TO ");
    append_sql_string(&sql, bm_after_last(path, '/'), ".jsonl");
    bool plain = true; /* then double quotes do, which are easier to read around SQL's single ones */
    for (const char *at = path; *at; at++)
        plain &= *at >= ' ' && *at <= '~' && !strchr("\"$`\\!", *at);
    if (!plain)
        bm_text_append_quoted(&command, bm_text_string(&sql));
    else
        bm_text_format(&command, "\"%s\"", bm_text_string(&sql));
    if (bm_text_check(&sql, err) && bm_text_check(&command, err))
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "%s: this is a Parquet file, not text; pass --text the JSON Lines that DuckDB makes of it: "
                     "duckdb -c %s",
                     path, command.data);
    bm_text_free(&sql);
    bm_text_free(&command);
    return false;
}

/* The forms in which data sets are published. */
static bool refuse_packed(bm_span file, const char *path, bm_error *err) {
    static const struct {
        const char *start, *kind, *advice;
    } PACKED[] = {
        {"\x1F\x8B", "a gzip file", "unpack it first"},
        {"\x28\xB5\x2F\xFD", "a Zstandard file", "unpack it first"},
        {"PK\x03\x04", "a zip archive", "unpack it or save it as plain text"},
        {"\xFF\xFF\xFF\xFF", "an Arrow file", "export it as JSON Lines"},
        {"%PDF-", "a PDF file", "save it as plain text"},
    };
    for (size_t i = 0; i < BM_COUNT(PACKED); i++)
        if (bm_span_starts_with(file, (bm_span){PACKED[i].start, strlen(PACKED[i].start)}))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: this is %s, not text; %s", path, PACKED[i].kind,
                           PACKED[i].advice);
    return !bm_span_starts_with(file, (bm_span){"PAR1\x15", 5}) || refuse_parquet(path, err);
}

/* CR LF and CR become LF, as when Python reads text, so that a file scores the same whichever system saved it. */
static void unify_line_ends(bm_text *text) {
    size_t kept = 0;
    for (size_t at = 0; at < text->length; at++) {
        char c = text->data[at];
        at += c == '\r' && text->data[at + 1] == '\n';
        text->data[kept++] = c == '\r' ? '\n' : c;
    }
    if (text->data)
        text->data[text->length = kept] = '\0';
}

bool bm_read_text_file(const char *path, int64_t memory, bm_observer *observer, bm_text *file, bm_error *err) {
    if (bm_ends_with(path, ".parquet") && (bm_is_hub_address(path) || !check_size(path, memory, err)))
        return refuse_parquet(path, err);
    bm_arena arena = {0};
    int64_t most = bm_max(memory, 0) / MEMORY_PER_BYTE;
    const char *local = bm_is_hub_address(path) ? bm_fetch_data_file(path, most, observer, &arena, err) : path;
    bool ok = local && check_size(local, memory, err) && bm_read_file(local, most, file, err) &&
              refuse_packed(bm_span_of(file), local, err) &&
              bm_refuse_lfs_pointer(file->data, file->length, path, err) && bm_decode_text(file, path, err);
    if (ok)
        unify_line_ends(file);
    bm_arena_free(&arena);
    return ok;
}
