#include "base/sieve.h"

#include "base/text.h"

#include <ctype.h>
#include <stdlib.h>

/* Patterns are first reduced to an outline: their literal bytes, ANY for one unknown byte, and GAP between runs. Where
 * a pattern holds one of these two bytes itself, it only passes more names. */
enum { ANY = 1, GAP = 2 };

/* A radix trie: the labels from a root down to a node spell a run, or the start of several. */
typedef struct bm_sieve_node {
    const char *label;
    int32_t length, child, sibling;
    int32_t uses;     /* how many patterns have this run */
    int32_t entry;    /* the last pattern hung here */
    int32_t next_met; /* during a walk: another node with patterns that the name holds */
    uint64_t met_in;  /* the last walk that met it */
} node;

typedef struct bm_sieve_entry {
    size_t id;
    int32_t first_run, end_run;
    int32_t next; /* on the same node */
} entry;

static node *node_at(const bm_sieve *sieve, int32_t number) {
    return &sieve->nodes.items[number - 1];
}

/* ---- Adding ---- */

/* The link to the child of `parent` (0: the root) whose label starts with `byte`, or the empty link where it belongs.
 */
static int32_t *link_for(bm_sieve *sieve, int32_t parent, char byte) {
    int32_t *link = parent ? &node_at(sieve, parent)->child : &sieve->roots[(unsigned char)byte];
    while (*link && *node_at(sieve, *link)->label != byte)
        link = &node_at(sieve, *link)->sibling;
    return link;
}

/* Gives the run's node, or 0. A split puts a new node above the old one, so a run's node never changes. */
static int32_t insert_run(bm_sieve *sieve, const char *run, int32_t length, bm_error *err) {
    int32_t parent = 0;
    for (int32_t shared = 0; length; run += shared, length -= shared) {
        int32_t found = *link_for(sieve, parent, *run);
        node old = found ? *node_at(sieve, found) : (node){0};
        for (shared = 0; shared < old.length && shared < length && old.label[shared] == run[shared];)
            shared++;
        if (found && shared == old.length) {
            parent = found;
            continue;
        }
        shared = found ? shared : length;
        const char *label = found ? old.label : bm_arena_copy_prefix(&sieve->labels, run, (size_t)length, err);
        node *added = label ? BM_PUSH(&sieve->nodes, err) : NULL;
        if (!added)
            return 0;
        *added = (node){.label = label, .length = shared, .child = found, .sibling = old.sibling};
        *link_for(sieve, parent, *run) = (int32_t)sieve->nodes.count;
        parent = (int32_t)sieve->nodes.count;
        if (found) {
            node_at(sieve, found)->label += shared;
            node_at(sieve, found)->length -= shared;
            node_at(sieve, found)->sibling = 0;
        }
    }
    return parent;
}

static bool add_runs(bm_sieve *sieve, const char *outline, size_t id, bm_error *err) {
    static const char UNKNOWN[] = {ANY, GAP, 0}, GAPS[] = {GAP, 0};
    int32_t first_run = (int32_t)sieve->runs.count, rarest = 0;
    for (const char *at = outline; *(at += strspn(at, UNKNOWN)); at += strcspn(at, GAPS)) {
        int32_t run = insert_run(sieve, at, (int32_t)strcspn(at, GAPS), err);
        int32_t *kept = run ? BM_PUSH(&sieve->runs, err) : NULL;
        if (!kept)
            return false;
        *kept = run;
        node_at(sieve, run)->uses++;
        rarest = !rarest || node_at(sieve, run)->uses <= node_at(sieve, rarest)->uses ? run : rarest;
    }
    entry *added = BM_PUSH(&sieve->entries, err);
    if (!added)
        return false;
    int32_t *last = rarest ? &node_at(sieve, rarest)->entry : &sieve->always;
    *added = (entry){id, first_run, (int32_t)sieve->runs.count, *last};
    *last = (int32_t)sieve->entries.count;
    return true;
}

/* Frees the outline. */
static bool add_outline(bm_sieve *sieve, bm_text *outline, size_t id, bm_error *err) {
    bool ok = bm_text_check(outline, err) && add_runs(sieve, bm_text_string(outline), id, err);
    bm_text_free(outline);
    return ok;
}

bool bm_sieve_add_text(bm_sieve *sieve, const char *text, size_t id, bm_error *err) {
    return add_runs(sieve, text, id, err);
}

/* The ']' that closes the set which opens at `at`; NULL if there is none, or the set holds a class or an escape. */
static const char *set_end(const char *at) {
    at += 1 + (at[1] == '^' || at[1] == '!');
    const char *end = *at && *at != '[' && *at != '\\' ? at + 1 + strcspn(at + 1, "[]\\") : "";
    return *end == ']' ? end : NULL;
}

bool bm_sieve_add_glob(bm_sieve *sieve, const char *glob, size_t id, bm_error *err) {
    bm_text outline = {0};
    for (const char *at = glob; *at; at++) {
        bm_text_repeat(&outline, (char)(*at == '*' ? GAP : *at == '?' || *at == '[' ? ANY : *at), 1);
        if (*at == '[' && (at[1] == '^' || !(at = set_end(at)))) /* '^' negates only in some C libraries */
            break;
    }
    return add_outline(sieve, &outline, id, err);
}

/* Reads one character, escape or set of a regular expression, and gives its last byte's address. Gives NULL for syntax
 * that could change the meaning of the rest, such as (?i), \Q or \x41. */
static const char *read_atom(const char *at, char *outlined) {
    *outlined = (char)(*at == '.' || *at == '[' ? ANY : strchr("^$()|*+?{", *at) ? GAP : *at);
    if (*at == '\\') {
        *outlined = (char)(ispunct((unsigned char)at[1]) ? at[1] : GAP);
        return at[1] && (*outlined != GAP || strchr("dDwWsSbBAzZ", at[1])) ? at + 1 : NULL;
    }
    if (*at == '[')
        return at[1] == '!' && at[2] == ']' ? NULL : set_end(at);
    if (*at == '{')
        return at[1 + strspn(at + 1, "0123456789, ")] == '}' ? strchr(at, '}') : NULL;
    bool special = *at == '(' && (at[1] == '*' || (at[1] == '?' && (!at[2] || !strchr(":=!<", at[2]))));
    return special && !bm_starts_with(at, "(?s)") ? NULL : at;
}

/* Each alternative at the top level is an entry. What lies in a group, or before a count that may be 0, is a gap. */
bool bm_sieve_add_regex(bm_sieve *sieve, const char *regex, size_t id, bm_error *err) {
    bm_text outline = {0};
    int depth = 0;
    for (const char *at = regex; *at; at++) {
        char first = *at, outlined = 0;
        if (!(at = read_atom(at, &outlined))) {
            bm_text_clear(&outline);
            break;
        }
        depth += (first == '(') - (first == ')');
        if (outline.length && strchr("*?{", first) && !depth)
            outline.data[outline.length - 1] = GAP;
        bm_text_repeat(&outline, (char)(depth ? GAP : outlined), 1);
        if (first == '|' && !depth && !add_outline(sieve, &outline, id, err))
            return false;
    }
    return add_outline(sieve, &outline, id, err);
}

/* ---- Sifting ---- */

/* Marks the runs that `text` starts with, from node `number` and its siblings down. Gives the new head of `met`. */
static int32_t walk(bm_sieve *sieve, int32_t number, const char *text, int32_t met) {
    for (; number; number = node_at(sieve, number)->sibling) {
        node *here = node_at(sieve, number);
        int32_t same = 0;
        while (same < here->length && text[same] && (here->label[same] == text[same] || here->label[same] == ANY))
            same++;
        if (same < here->length)
            continue;
        if (here->entry && here->met_in != sieve->walks) {
            here->next_met = met;
            met = number;
        }
        here->met_in = sieve->walks;
        met = walk(sieve, here->child, text + same, met);
    }
    return met;
}

static void offer_entries(const bm_sieve *sieve, int32_t number, void (*visit)(size_t, void *), void *context) {
    for (; number; number = sieve->entries.items[number - 1].next) {
        const entry *one = &sieve->entries.items[number - 1];
        int32_t run = one->first_run;
        while (run < one->end_run && node_at(sieve, sieve->runs.items[run])->met_in == sieve->walks)
            run++;
        if (run == one->end_run)
            visit(one->id, context);
    }
}

void bm_sieve_sift(bm_sieve *sieve, const char *name, void (*visit)(size_t id, void *context), void *context) {
    int32_t met = 0;
    sieve->walks++;
    for (const char *at = name; sieve->nodes.count && *at; at++)
        met = walk(sieve, sieve->roots[(unsigned char)*at], at, met);
    for (; met; met = node_at(sieve, met)->next_met)
        offer_entries(sieve, node_at(sieve, met)->entry, visit, context);
    offer_entries(sieve, sieve->always, visit, context);
}

void bm_sieve_free(bm_sieve *sieve) {
    free(sieve->nodes.items);
    free(sieve->entries.items);
    free(sieve->runs.items);
    bm_arena_free(&sieve->labels);
}
