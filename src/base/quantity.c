#include "base/quantity.h"

#include "base/sizes.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const struct {
    const char *suffix;
    int64_t bytes;
} UNITS[] = {
    {"", 1},         {"b", 1},           {"bytes", 1},        {"k", BM_KIB},         {"kib", BM_KIB},
    {"kb", 1000},    {"m", BM_MIB},      {"mib", BM_MIB},     {"mb", 1000000},       {"g", BM_GIB},
    {"gib", BM_GIB}, {"gb", 1000000000}, {"t", BM_GIB << 10}, {"tib", BM_GIB << 10}, {"tb", 1000000000000},
};

/* Digits and a fraction times `unit`, in integers, so that "4.35GB" is not one byte short. */
static bool scale_decimal(const char *digits, size_t length, int64_t unit, int64_t *bytes) {
    int64_t whole = 0, fraction = 0;
    size_t point = strcspn(digits, ".");
    for (size_t i = 0; i < length && i < point; i++)
        if (!bm_checked_multiply(whole, 10, &whole) || !bm_checked_add(whole, digits[i] - '0', &whole))
            return false;
    for (size_t i = length; i > point + 1; i--) {
        if (digits[i - 1] == '.')
            return false;
        fraction = (fraction + (digits[i - 1] - '0') * unit) / 10;
    }
    return bm_checked_multiply(whole, unit, &whole) && bm_checked_add(whole, fraction, bytes);
}

bool bm_parse_size(const char *text, int64_t *bytes, bm_error *err) {
    const char *digits = text + strspn(text, " ");
    size_t length = strspn(digits, "0123456789.");
    const char *suffix = digits + length + strspn(digits + length, " ");
    for (size_t i = 0; i < BM_COUNT(UNITS); i++)
        if (strcasecmp(suffix, UNITS[i].suffix) == 0 && scale_decimal(digits, length, UNITS[i].bytes, bytes) &&
            *bytes > 0)
            return true;
    return bm_fail(err, BITMILL_ERROR_USAGE, "'%s' is not a size; write one such as 512MiB, 24G or 1.5GB", text);
}

bool bm_parse_integer(const char *text, int64_t least, int64_t most, int64_t *value, bm_error *err) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (errno || end == text || *end || *value < least || *value > most)
        return bm_fail(err, BITMILL_ERROR_USAGE, "'%s' is not a whole number from %" PRId64 " to %" PRId64, text, least,
                       most);
    return true;
}

bool bm_parse_positive(const char *text, double *value, bm_error *err) {
    char *end = NULL;
    *value = strtod(text, &end);
    if (end == text || *end || !isfinite(*value) || *value <= 0)
        return bm_fail(err, BITMILL_ERROR_USAGE, "'%s' is not a positive number such as 3.5", text);
    return true;
}

bm_shown bm_show_size(int64_t bytes) {
    static const char *const NAMES[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 999.5; unit++)
        value /= 1000;
    bm_shown shown;
    snprintf(shown.text, sizeof shown.text, "%.*f %s", unit ? (value < 99.95) + (value < 9.995) : 0, value,
             NAMES[unit]);
    return shown;
}

bm_shown bm_show_memory(int64_t bytes) {
    bool large = bytes >= 10 * BM_GIB || (bytes > 0 && bytes % BM_GIB == 0);
    int64_t unit = large ? BM_GIB : BM_MIB;
    bm_shown shown;
    snprintf(shown.text, sizeof shown.text, "%" PRId64 "%s", bytes / unit + (bytes % unit != 0), large ? "GiB" : "MiB");
    return shown;
}

bm_shown bm_show_count(int64_t count) {
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%" PRId64, count);
    bm_shown shown = {{0}};
    for (int i = 0, used = 0; i < length; i++) {
        if (i > (count < 0) && (length - i) % 3 == 0)
            shown.text[used++] = ',';
        shown.text[used++] = digits[i];
    }
    return shown;
}

bm_shown bm_show_seconds(double seconds) {
    bm_shown shown;
    long whole = lround(seconds);
    if (whole < 60)
        snprintf(shown.text, sizeof shown.text, "%.*f s", (seconds < 10) + (seconds < 1), seconds);
    else if (whole < 3600)
        snprintf(shown.text, sizeof shown.text, "%ld min %02ld s", whole / 60, whole % 60);
    else
        snprintf(shown.text, sizeof shown.text, "%ld h %02ld min", whole / 3600, whole / 60 % 60);
    return shown;
}

bm_shown bm_show_shape(const int64_t *shape, int rank) {
    bm_shown shown = {"["};
    size_t used = 1;
    for (int i = 0; i < rank && used + 24 < sizeof shown.text; i++)
        used += (size_t)snprintf(shown.text + used, sizeof shown.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    shown.text[used] = ']';
    return shown;
}
