#include "jobs/ladder_sizes.h"

#include "base/quantity.h"
#include "format/format.h"

#include <ctype.h>
#include <stdio.h>
#include <strings.h>

static bool read_number(bm_rung_size *size, bm_error *err) {
    const size_t digits = strspn(size->word, "0123456789.");
    const bm_name number = bm_name_of("%.*s", (int)digits, size->word);
    const char *unit = size->word + digits + strspn(size->word + digits, " -");
    const bool fraction = strchr(number.text, '.');
    if (!strcasecmp(unit, "bpw") || (!*unit && fraction)) {
        snprintf(size->name, sizeof size->name, "%.*sbpw", (int)digits, size->word);
        return bm_parse_positive(number.text, &size->bpw, err);
    }
    if (!*unit || !strcasecmp(unit, "bit") || !strcasecmp(unit, "bits")) {
        if (!bm_parse_integer(number.text, 2, 8, &size->bits, err))
            return bm_fail(
                err, BITMILL_ERROR_USAGE,
                "a width is from 2 to 8 bits; write a file's size with its unit, as in 24GB, bits a weight as "
                "in 4.5bpw, and floats as bf16");
        snprintf(size->name, sizeof size->name, "%dbit", (int)size->bits);
        return true;
    }
    snprintf(size->name, sizeof size->name, "%.*s%s", (int)digits, size->word, unit);
    return bm_parse_size(size->word, &size->bytes, err) &&
           (size->bytes > 0 || bm_fail(err, BITMILL_ERROR_USAGE, "expected more than 0"));
}

static bool read_size(bm_rung_size *size, bm_error *err) {
    if (isdigit((unsigned char)*size->word))
        return read_number(size, err);
    size->is_scheme = true;
    for (size_t i = 0; size->word[i]; i++)
        size->name[i] = (char)(size->word[i] == ':' ? '-' : size->word[i]);
    return bm_preset_find(NULL, size->word) || bm_scheme_parse(size->word, &(bm_scheme){0}, err);
}

bool bm_rung_sizes_read(bm_rung_sizes *sizes, const char *list, bm_error *err) {
    *sizes = (bm_rung_sizes){0};
    for (list += strspn(list, ", "); *list; list += strspn(list, ", ")) {
        size_t length = strcspn(list, ",");
        while (list[length - 1] == ' ')
            length--;
        if (sizes->count == BM_MOST_RUNGS || length >= BM_RUNG_NAME_BYTES)
            return bm_fail(err, BITMILL_ERROR_USAGE,
                           "expected at most %d sizes, separated by commas, of up to %d characters each", BM_MOST_RUNGS,
                           BM_RUNG_NAME_BYTES - 1);
        bm_rung_size *size = &sizes->items[sizes->count++];
        memcpy(size->word, list, length);
        if (!read_size(size, err))
            return bm_fail_within(err, "'%s'", size->word);
        list += length;
    }
    return sizes->count ||
           bm_fail(err, BITMILL_ERROR_USAGE, "expected sizes such as 3,4,6,8 or 24GB,48GB or Q4_K_M,Q6_K");
}

static bool is_target(const bm_rung_size *size) {
    return size->bytes || size->bpw > 0;
}

bool bm_rung_sizes_check(const bm_rung_sizes *sizes, const bm_options *options, bm_error *err) {
    bool has_target = false;
    for (const bm_rung_size *size = sizes->items; size < sizes->items + sizes->count; size++) {
        has_target |= is_target(size);
        if (!is_target(size) && (options->scheme || options->bits))
            return bm_fail(err, BITMILL_ERROR_USAGE,
                           "--sizes %s says what --%s would; leave that out, or list schemes in --sizes", size->word,
                           options->scheme ? "scheme" : "bits");
    }
    return has_target || !(options->allocator || options->candidates || options->measurements) ||
           bm_fail(err, BITMILL_ERROR_USAGE,
                   "--allocator, --candidates and --measurements need sizes to aim at, such as 24GB or 4.5bpw; a whole "
                   "number "
                   "is a uniform width");
}

bm_options bm_rung_options(const bm_options *ladder, const bm_rung_size *size) {
    bm_options options = *ladder;
    options.sizes = options.report = NULL;
    *(ladder->context ? &options.fit : &options.target_size) = size->bytes;
    options.target_bpw = size->bpw;
    if (is_target(size))
        return options;
    options.allocator = options.candidates = options.measurements = NULL;
    options.bits = size->bits;
    options.scheme = size->is_scheme ? size->word : NULL;
    return options;
}
