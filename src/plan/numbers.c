#include "plan/numbers.h"

#include <stdlib.h>

enum { MOST_NUMBERS = 4096, MOST_DIGITS = 9 };

bool bm_numbers_add(bm_numbers *numbers, int32_t number, bm_error *err) {
    int32_t *place = BM_PUSH(numbers, err);
    if (place)
        *place = number;
    return place != NULL;
}

bool bm_numbers_have(const bm_numbers *numbers, int32_t number) {
    for (size_t i = 0; i < numbers->count; i++)
        if (numbers->items[i] == number)
            return true;
    return false;
}

static bool take_number(const char **at, int32_t *number) {
    *at += strspn(*at, " ");
    size_t digits = strspn(*at, "0123456789");
    if (!digits || digits > MOST_DIGITS)
        return false;
    *number = (int32_t)strtol(*at, NULL, 10);
    *at += digits + strspn(*at + digits, " ");
    return true;
}

bool bm_numbers_parse(const char *text, size_t length, bm_numbers *numbers, bm_error *err) {
    for (const char *at = text;; at++) {
        int32_t first = 0;
        bool ok = take_number(&at, &first);
        int32_t last = first;
        if (ok && *at == '-') {
            at++;
            ok = take_number(&at, &last);
        }
        if (!ok || (at != text + length && *at != ',') || numbers->count + (size_t)abs(last - first) >= MOST_NUMBERS)
            return bm_fail(err, BITMILL_ERROR_INPUT, "'%.*s' is no list of up to %d numbers, such as 0-3,7,12",
                           (int)(length < 100 ? length : 100), text, MOST_NUMBERS);
        int32_t step = last < first ? -1 : 1;
        for (int32_t number = first; number != last + step; number += step)
            if (!bm_numbers_add(numbers, number, err))
                return false;
        if (at == text + length)
            return true;
    }
}

void bm_numbers_show(const bm_numbers *numbers, bm_text *out) {
    const int32_t *items = numbers->items;
    for (size_t first = 0, last = 0; first < numbers->count; first = ++last) {
        int32_t step = first + 1 < numbers->count ? items[first + 1] - items[first] : 0;
        while (abs(step) == 1 && last + 1 < numbers->count && items[last + 1] - items[last] == step)
            last++;
        bm_text_format(out, "%s%d", first ? "," : "", items[first]);
        if (last > first)
            bm_text_format(out, "-%d", items[last]);
    }
}
