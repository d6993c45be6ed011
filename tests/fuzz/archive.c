#include "base/dtype.h"
#include "base/file.h"
#include "base/json.h"
#include "base/sizes.h"
#include "fuzz.h"

#include <inttypes.h>
#include <xxhash.h>

enum { SMALL_BYTES = 4 << 20, LONGEST_NAME = 60, SLOT_BYTES = 65536, MOST_VALUES = 16 };

static const int64_t HUGE_BYTES = (int64_t)1 << 60; /* of a file, which is mostly a hole */

typedef struct {
    const char *path;
    char *text; /* terminated, and ours to cut up */
    size_t length;
} entry;

/* A file of `size` bytes that starts with `start`. Gives its size, which is less if the file system has no such room.
 */
static int64_t put(const char *path, const void *start, size_t length, int64_t size) {
    bm_file file = {0};
    bm_error err;
    if (!bm_file_create(&file, path, bm_max(size, 0), &err) && !bm_file_create(&file, path, 0, &err))
        return 0; /* the name is a folder's */
    REQUIRE(bm_file_write(&file, 0, start, (int64_t)length, &err));
    size = bm_max(file.size, (int64_t)length);
    bm_file_close(&file);
    return size;
}

static int64_t put_safetensors(const char *path, const char *header, int64_t length, const bm_text *data,
                               int64_t data_bytes) {
    bm_text start = {0};
    bm_text_append_bytes(&start, &length, sizeof length);
    bm_text_append_bytes(&start, header, (size_t)length);
    bm_text_append_bytes(&start, data->data, data->length);
    int64_t size = put(path, start.data, start.length, (int64_t)sizeof length + length + data_bytes);
    bm_text_free(&start);
    return size;
}

static int64_t write_raw(entry e) {
    return put(e.path, e.text, e.length, 0);
}

static int64_t write_zeros(entry e) {
    return put(e.path, "", 0, bm_min(strtoll(e.text, NULL, 10), HUGE_BYTES));
}

static int64_t write_framed(entry e) {
    int64_t end = 0;
    for (const char *at = e.text; (at = strstr(at, "offsets")) && (at = strchr(at, ','));)
        end = bm_max(end, bm_min(strtoll(++at, NULL, 10), HUGE_BYTES));
    return put_safetensors(e.path, e.text, (int64_t)e.length, &(bm_text){0}, end);
}

/* Without `values`, bytes that are small positive numbers in every type. */
static void append_values(bm_text *data, char *values, int64_t bytes, int64_t width) {
    uint64_t bits[MOST_VALUES];
    int64_t count = 0;
    for (char *end = NULL; values && count < MOST_VALUES; values = end, count++) {
        bits[count] = strtoull(values, &end, 16);
        if (end == values)
            break;
    }
    for (int64_t i = 0; width && count && i < bytes / width; i++)
        bm_text_append_bytes(data, &bits[i * count / (bytes / width)], (size_t)width);
    static const char FILLER[] = "<:;9=<8;:=9<;8=:<9;<:;9=<8;:=9<;8=:<9;=8;:<9=;:8<=9;<:8=;9:<=";
    for (int64_t done = 0; !(width && count) && done < bytes; done += sizeof FILLER - 1)
        bm_text_append_bytes(data, FILLER, (size_t)bm_min(bytes - done, sizeof FILLER - 1));
}

static void list_tensor(char *line, bm_text *header, bm_text *data, int64_t *offset) {
    const char *name = strsep(&line, " "), *type = strsep(&line, " ");
    bm_dtype dtype = BM_BF16;
    if (!type || !bm_dtype_from_name(type, &dtype))
        return;
    bm_json_write_string(name, header);
    bm_text_format(header, ":{\"dtype\":\"%s\",\"shape\":[", type);
    int64_t bits = bm_dtype_bits(dtype);
    for (char *end = NULL, *first = line; line; line = end) {
        long long size = strtoll(line, &end, 10);
        if (end == line)
            break;
        bm_text_format(header, "%s%lld", line == first ? "" : ",", size);
        if (size < 0 || !bm_checked_multiply(bits, size, &bits))
            bits = 0;
    }
    int64_t bytes = bm_min(bits / 8, HUGE_BYTES - *offset);
    bm_text_format(header, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]},", *offset, *offset + bytes);
    *offset += bytes;
    if (*offset <= SMALL_BYTES)
        append_values(data, line && strchr(line, '=') ? strchr(line, '=') + 1 : NULL, bytes, bm_dtype_bytes(dtype));
}

static int64_t write_listed(entry e) {
    bm_text header = {0}, data = {0};
    const char *metadata = "{}";
    int64_t offset = 0;
    bm_text_append(&header, "{");
    for (char *line; (line = strsep(&e.text, "\n"));) {
        if (*line == '{')
            metadata = line;
        else
            list_tensor(line, &header, &data, &offset);
    }
    bm_text_format(&header, "\"__metadata__\":%s}", metadata);
    int64_t size = put_safetensors(e.path, header.data, (int64_t)header.length, &data, offset);
    bm_text_free(&header);
    bm_text_free(&data);
    return size;
}

static int64_t write_journal(entry e) {
    bm_file file = {0};
    bm_error err;
    if (!bm_file_create(&file, e.path, 0, &err))
        return 0;
    int64_t offset = 0;
    for (const char *line; (line = strsep(&e.text, "\n")); offset += SLOT_BYTES) {
        char sealed[600];
        int length = snprintf(sealed, sizeof sealed, "%.520s %016" PRIx64 "\n", line, XXH3_64bits(line, strlen(line)));
        REQUIRE(!*line || bm_file_write(&file, offset, sealed, length, &err));
    }
    bm_file_close(&file);
    return 0;
}

/* So that no input writes outside ./in. */
static bool is_plain_name(const char *name) {
    name += bm_starts_with(name, "optiq/") ? strlen("optiq/") : 0;
    return *name && *name != '.' && strlen(name) <= LONGEST_NAME && !strchr(name, '/');
}

static int64_t unpack_file(char *text, size_t length) {
    static int64_t (*const WRITERS[])(entry) = {write_raw, write_framed, write_listed, write_zeros, write_journal};
    static const char LETTERS[] = "rstzj";
    char *contents = strchr(text, '\n'), path[LONGEST_NAME + 16];
    const char *letter = *text ? strchr(LETTERS, *text) : NULL;
    if (!contents || !letter)
        return 0;
    *contents++ = '\0';
    if (!is_plain_name(text + 1))
        return 0;
    snprintf(path, sizeof path, "in/%s", text + 1);
    bm_error err;
    if (strchr(text, '/') && !bm_make_folder("in/optiq", &err))
        return 0;
    return WRITERS[letter - LETTERS]((entry){path, contents, length - (size_t)(contents - text)});
}

bool unpack_archive(const uint8_t *data, size_t size) {
    bm_error err;
    bm_text copy = {0};
    bm_text_append_bytes(&copy, data, size);
    bm_text_append(&copy, "\n\f");
    REQUIRE(bm_text_check(&copy, &err) && bm_make_folder("in", &err));
    int64_t bytes = 0;
    for (char *start = NULL, *at = copy.data; at < copy.data + copy.length - 1; at++) {
        if (at[0] != '\n' || at[1] != '\f')
            continue;
        *at = '\0';
        if (start)
            bytes += bm_min(unpack_file(start, (size_t)(at - start)), SMALL_BYTES + 1);
        start = at + 2;
    }
    bm_text_free(&copy);
    return bytes <= SMALL_BYTES;
}
