#include "plan/fold.h"

#include "base/json_size.h"
#include "base/sizes.h"
#include "model/module.h"
#include "plan/numbers.h"

#include <stdlib.h>

enum { SHORTEST_FOLDED = 12, LEVELS = 2, MOST_UNFOLDED = 1000000, LONGEST_KEY = 600, LONGEST_LOOP = 4000 };

static const char MEMBERS[] = "$members", STRINGS[] = "$strings";
static const char *const VARIABLES[LEVELS] = {"{L}", "{E}"};

/* ---- Folding ---- */

typedef struct entry {
    const char *key;
    const bm_json *value; /* NULL in a list of strings */
    int32_t number;       /* the first that is still in `key`, or -1 */
} entry;

/* One line of a loop's body, and the numbers for which it holds. */
typedef struct line {
    bm_json *node;
    bm_numbers numbers;
} line;

typedef BM_LIST(line) body;

/* The first segment that is a number as printf would write it. Gives its start, or NULL. */
static const char *find_number(const char *key, size_t *digits) {
    for (const char *dot = strchr(key, '.'); dot; dot = strchr(dot + 1, '.')) {
        *digits = strspn(dot + 1, "0123456789");
        if (*digits && *digits < 10 && (dot[1] != '0' || *digits == 1) && strchr(".*", dot[1 + *digits]))
            return dot + 1;
    }
    return NULL;
}

static int32_t number_in(const char *key) {
    size_t digits = 0;
    const char *start = find_number(key, &digits);
    return start ? (int32_t)strtol(start, NULL, 10) : -1;
}

static void add_literal(const entry *one, bm_json *nodes) {
    bm_json *node = bm_json_append(nodes, bm_json_new_object());
    bm_json_put_string(node, "key", one->key);
    if (one->value)
        bm_json_put_copy(node, "value", one->value);
}

static bool put_numbers(bm_json *node, const char *key, const bm_numbers *numbers, bm_error *err) {
    bm_text text = {0};
    bm_numbers_show(numbers, &text);
    bm_json_put_string(node, key, bm_text_string(&text));
    bool ok = bm_text_check(&text, err);
    bm_text_free(&text);
    return ok;
}

/* Adds one number's nodes so that they are a subsequence of the body. */
static bool merge(body *lines, const bm_json *nodes, int32_t number, bm_error *err) {
    size_t at = 0;
    for (size_t i = 0; i < bm_json_count(nodes); i++, at++) {
        size_t found = at;
        while (found < lines->count && !bm_json_equal(lines->items[found].node, bm_json_at(nodes, i)))
            found++;
        if (found == lines->count) {
            const line *room = BM_PUSH(lines, err);
            if (!room)
                return false;
            memmove(&lines->items[at + 1], &lines->items[at], (lines->count - 1 - at) * sizeof(line));
            lines->items[at] = (line){.node = bm_json_copy(bm_json_at(nodes, i))};
            found = at;
        }
        at = found;
        if (!bm_numbers_add(&lines->items[at].numbers, number, err))
            return false;
    }
    return true;
}

static bool fold_entries(entry *entries, size_t count, int level, bm_arena *arena, bm_json *nodes, bm_error *err);

static bool fold_group(entry *entries, size_t count, int level, bm_arena *arena, body *lines, bm_error *err) {
    int32_t number = entries->number;
    for (size_t i = 0; i < count; i++) {
        size_t digits = 0;
        const char *key = entries[i].key, *start = find_number(key, &digits);
        if (!(entries[i].key =
                  bm_arena_format(arena, err, "%.*s%s%s", (int)(start - key), key, VARIABLES[level], start + digits)))
            return false;
    }
    bm_json *nodes = bm_json_new_array();
    bool ok = fold_entries(entries, count, level + 1, arena, nodes, err) && bm_json_check(nodes, err) &&
              merge(lines, nodes, number, err);
    bm_json_free(nodes);
    return ok;
}

static size_t group_end(const entry *entries, size_t first, size_t count) {
    size_t end = first;
    while (end < count && entries[end].number == entries[first].number)
        end++;
    return end;
}

/* A loop takes groups of entries until a number repeats. Gives in `used` how many entries that was. */
static bool fold_loop(entry *entries, size_t count, int level, bm_arena *arena, bm_json *nodes, size_t *used,
                      bm_error *err) {
    bm_numbers visited = {0};
    body lines = {0};
    bool ok = true;
    for (size_t end = 0; ok && end < count && entries[end].number >= 0 && visited.count < LONGEST_LOOP &&
                         !bm_numbers_have(&visited, entries[end].number);
         *used = end) {
        size_t first = end;
        end = group_end(entries, first, count);
        ok = bm_numbers_add(&visited, entries[first].number, err) &&
             fold_group(entries + first, end - first, level, arena, &lines, err);
    }
    bm_json *loop = bm_json_append(nodes, bm_json_new_object());
    bm_json_put_string(loop, "for", VARIABLES[level]);
    ok = ok && put_numbers(loop, "in", &visited, err);
    bm_json *inner = bm_json_put(loop, "do", bm_json_new_array());
    for (size_t i = 0; i < lines.count; i++) {
        line *one = &lines.items[i];
        bm_json *node = bm_json_append(inner, one->node);
        ok = ok && (one->numbers.count == visited.count || put_numbers(node, "only", &one->numbers, err));
        free(one->numbers.items);
    }
    free(lines.items);
    free(visited.items);
    return ok;
}

static bool fold_entries(entry *entries, size_t count, int level, bm_arena *arena, bm_json *nodes, bm_error *err) {
    for (size_t i = 0; i < count; i++)
        entries[i].number = level < LEVELS ? number_in(entries[i].key) : -1;
    for (size_t first = 0, used = 1; first < count; first += used, used = 1) {
        if (entries[first].number < 0)
            add_literal(&entries[first], nodes);
        else if (!fold_loop(entries + first, count - first, level, arena, nodes, &used, err))
            return false;
    }
    return true;
}

static bool can_fold_key(const char *key) {
    return key && strlen(key) < LONGEST_KEY && !strchr(key, '{');
}

/* Lists the container's members or strings. Gives 0 unless it is long, and mostly of numbered names. */
static size_t list_entries(const bm_json *json, entry *entries) {
    size_t count = 0, numbered = 0;
    for (bm_json_member member = bm_json_first(json); member.key; member = bm_json_next(member))
        entries[count++] = (entry){member.value ? member.key : NULL, member.value, -1};
    for (size_t i = 0; bm_json_type_of(json) == BM_JSON_ARRAY && i < bm_json_count(json); i++)
        entries[count++] = (entry){bm_json_string(bm_json_at(json, i)), NULL, -1};
    for (size_t i = 0; i < count; i++) {
        if (!can_fold_key(entries[i].key))
            return 0;
        numbered += number_in(entries[i].key) >= 0;
    }
    return numbered >= SHORTEST_FOLDED ? count : 0;
}

/* What a whole manifest has taken so far to unfold. */
typedef struct expense {
    int64_t steps, values;
} expense;

typedef bm_json *transform(const bm_json *json, expense *spent, bm_error *err);

/* A copy of a container with every member transformed, or of anything else as it is. */
static bm_json *map_members(const bm_json *json, transform *change, expense *spent, bm_error *err) {
    bm_json_type type = bm_json_type_of(json);
    bm_json *copy = type == BM_JSON_OBJECT ? bm_json_new_object() : bm_json_copy(json);
    bool ok = bm_json_check(copy, err);
    for (bm_json_member member = bm_json_first(json); ok && member.key; member = bm_json_next(member)) {
        bm_json *value = member.value ? change(member.value, spent, err) : NULL;
        ok = value || !member.value;
        if (value)
            bm_json_put(copy, member.key, value);
        else
            bm_json_put_null(copy, member.key);
    }
    if (ok && bm_json_check(copy, err))
        return copy;
    bm_json_free(copy);
    return NULL;
}

static bm_json *fold(const bm_json *manifest, expense *spent, bm_error *err) {
    entry *entries = bm_allocate((int64_t)bm_json_count(manifest), sizeof *entries, err);
    size_t count = entries ? list_entries(manifest, entries) : 0;
    bm_json *folded = !entries ? NULL : count ? bm_json_new_object() : map_members(manifest, fold, spent, err);
    bm_arena arena = {0};
    const char *kind = bm_json_type_of(manifest) == BM_JSON_OBJECT ? MEMBERS : STRINGS;
    if (count && !(fold_entries(entries, count, 0, &arena, bm_json_put(folded, kind, bm_json_new_array()), err) &&
                   bm_json_check(folded, err))) {
        bm_json_free(folded);
        folded = NULL;
    }
    bm_arena_free(&arena);
    free(entries);
    return folded;
}

bm_json *bm_fold(const bm_json *manifest, bm_error *err) {
    return fold(manifest, NULL, err);
}

/* ---- Unfolding ---- */

typedef struct unfolding {
    bm_json *container; /* NULL while only counting */
    int32_t numbers[LEVELS];
    expense *spent;
} unfolding;

static bool add_unfolded(const unfolding *work, const bm_json *node, int level, bm_error *err) {
    const char *pattern = bm_json_get_string(node, "key");
    if (!pattern || strlen(pattern) >= LONGEST_KEY + 16)
        return bm_fail(err, BITMILL_ERROR_INPUT, "a line of \"manifest\" has neither a short \"key\" nor a loop");
    if (!work->container) {
        work->spent->values +=
            (int64_t)strlen(pattern) / BM_JSON_VALUE_BYTES + bm_json_values(bm_json_get(node, "value"));
        return true;
    }
    bm_name key = bm_name_of("%s", pattern);
    for (int i = 0; i < level; i++) {
        const char *at = strstr(key.text, VARIABLES[i]);
        if (at)
            key = bm_name_of("%.*s%d%s", (int)(at - key.text), key.text, work->numbers[i], at + strlen(VARIABLES[i]));
    }
    if (bm_json_type_of(work->container) == BM_JSON_OBJECT)
        bm_json_put_copy(work->container, key.text, bm_json_get(node, "value"));
    else
        bm_json_append(work->container, bm_json_new_string(key.text));
    return true;
}

static bool read_numbers(const bm_json *node, const char *key, bm_numbers *numbers, bm_error *err) {
    const char *text = bm_json_get_string(node, key);
    return !text || bm_numbers_parse(text, strlen(text), numbers, err);
}

static bool unfold_nodes(unfolding *work, const bm_json *nodes, int level, bm_error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < bm_json_count(nodes); i++) {
        const bm_json *node = bm_json_at(nodes, i);
        bm_numbers only = {0}, loop = {0};
        ok = read_numbers(node, "only", &only, err) && read_numbers(node, "in", &loop, err);
        bool holds = !only.count || !level || bm_numbers_have(&only, work->numbers[level - 1]);
        work->spent->steps += work->container ? 0 : 1 + (int64_t)(only.count + loop.count) / 64;
        if (ok && (work->spent->steps > MOST_UNFOLDED || work->spent->values > BM_JSON_MAX_VALUES ||
                   (loop.count && level >= LEVELS)))
            ok = bm_fail(err, BITMILL_ERROR_INPUT,
                         "\"manifest\" unfolds to over %d entries or %d values, or nests its loops too deep",
                         MOST_UNFOLDED, BM_JSON_MAX_VALUES);
        if (ok && holds && !loop.count)
            ok = add_unfolded(work, node, level, err);
        for (size_t n = 0; ok && holds && level < LEVELS && n < loop.count; n++) {
            work->numbers[level] = loop.items[n];
            ok = unfold_nodes(work, bm_json_get(node, "do"), level + 1, err);
        }
        free(only.items);
        free(loop.items);
    }
    return ok;
}

static bm_json *unfold(const bm_json *folded, expense *spent, bm_error *err) {
    const bm_json *members = bm_json_get(folded, MEMBERS), *strings = bm_json_get(folded, STRINGS);
    if (!members && !strings)
        return map_members(folded, unfold, spent, err);
    unfolding work = {.spent = spent};
    if (!unfold_nodes(&work, members ? members : strings, 0, err))
        return NULL;
    work.container = members ? bm_json_new_object() : bm_json_new_array();
    if (bm_json_check(work.container, err) && unfold_nodes(&work, members ? members : strings, 0, err) &&
        bm_json_check(work.container, err))
        return work.container;
    bm_json_free(work.container);
    return NULL;
}

bm_json *bm_unfold(const bm_json *folded, bm_error *err) {
    return unfold(folded, &(expense){0}, err);
}
