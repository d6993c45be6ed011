/* Jinja's grammar, by recursive descent. After an error every token reads as the end, and nodes go to a spare one, so
 * the functions run out without checking. */
#include "text/jinja/syntax.h"

#include "base/quantity.h"
#include "base/sizes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    int number;
    int branches; /* how many `if` statements of the frame are open */
    bool in_loop, in_macro;
} frame;

typedef struct {
    bm_jinja *jinja;
    const token *at, *end;
    frame frame;
    int frames, depth;
    bool failed;
    node spare;
    bm_error *err;
} parser;

static void give_up(parser *p) {
    p->failed = true;
    p->at = p->end;
}

BM_PRINTF(2) static node *refuse(parser *p, const char *format, ...) {
    char what[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    if (!p->failed)
        bm_error_set(p->err, BITMILL_ERROR_UNSUPPORTED, "line %d: %s", p->at->line, what);
    give_up(p);
    return &p->spare;
}

static node *refuse_token(parser *p, const char *wanted) {
    if (p->at->kind == TOKEN_END)
        return refuse(p, "expected %s before the end", wanted);
    return refuse(p, "expected %s, not `%.60s`", wanted, p->at->text.data);
}

/* Whether the token is one of the space-separated names or signs. */
static bool is(const token *t, const char *words) {
    return (t->kind == TOKEN_NAME || t->kind == TOKEN_SIGN) && bm_has_word(words, t->text.data);
}

static bool accept(parser *p, const char *word) {
    bool found = is(p->at, word);
    p->at += found;
    return found;
}

static void expect(parser *p, const char *word) {
    if (!accept(p, word))
        refuse_token(p, word);
}

static void expect_close(parser *p) {
    if (p->at->kind == TOKEN_CLOSE)
        p->at++;
    else
        refuse_token(p, "the end of the tag");
}

static node *make(parser *p, node_kind kind, node *a) {
    node *n = p->failed ? NULL : bm_arena_allocate(&p->jinja->arena, 1, sizeof *n, p->err);
    if (!n) {
        give_up(p);
        return &p->spare;
    }
    *n = (node){.kind = kind, .line = p->at->line, .text = p->at->text, .a = a};
    return n;
}

/* A node with the token's text, moving past that. */
static node *take(parser *p, node_kind kind, node *a) {
    node *n = make(p, kind, a);
    p->at += p->at < p->end;
    return n;
}

static node *take_name(parser *p, node_kind kind, node *a) {
    return p->at->kind == TOKEN_NAME ? take(p, kind, a) : refuse_token(p, "a name");
}

static node **append(node **tail, node *item) {
    *tail = item;
    return &item->next;
}

static void descend(parser *p) {
    if (++p->depth > BM_JINJA_DEEPEST_SYNTAX)
        refuse(p, "it is nested more than %d deep", BM_JINJA_DEEPEST_SYNTAX);
}

static void mention(parser *p, const node *name, bool sets) {
    if (p->failed)
        return;
    char key[LONGEST_NAME + 16];
    snprintf(key, sizeof key, "%d %s", p->frame.number, name->text.data);
    if (bm_map_get(&p->jinja->mentions, key) >= 0)
        return;
    const char *kept = bm_arena_copy(&p->jinja->arena, key, p->err);
    if (!kept ||
        !bm_map_put(&p->jinja->mentions, kept, sets && !p->frame.branches ? MENTION_SETS : MENTION_READS, p->err))
        give_up(p);
}

/* ---- Expressions ---- */

static node *expression(parser *p);
static node *binary(parser *p, size_t level);

/* Whether another item comes before `close`, which it moves past. */
static bool has_item(parser *p, const char *close, bool first) {
    if (!first && !is(p->at, close))
        expect(p, ",");
    return !accept(p, close) && !p->failed;
}

/* One expression, or a tuple without brackets. After `for` and `if`, an item cannot be a choice. */
static node *expressions(parser *p, bool choices) {
    node *first = choices ? expression(p) : binary(p, 0), **tail = &first->next;
    if (!is(p->at, ","))
        return first;
    while (accept(p, ",") && p->at->kind != TOKEN_CLOSE && !is(p->at, ")"))
        tail = append(tail, choices ? expression(p) : binary(p, 0));
    return make(p, NODE_TUPLE, first);
}

static node *collection(parser *p, node_kind kind, const char *close) {
    node *n = make(p, kind, NULL), **tail = &n->a;
    while (has_item(p, close, !n->a)) {
        tail = append(tail, expression(p));
        if (kind == NODE_DICT) {
            expect(p, ":");
            tail = append(tail, expression(p));
        }
    }
    return n;
}

/* Strings that stand side by side are one. */
static node *strings(parser *p) {
    node *n = take(p, NODE_STRING, NULL);
    if (p->at->kind != TOKEN_STRING)
        return n;
    bm_text joined = {0};
    for (p->at--; p->at->kind == TOKEN_STRING; p->at++)
        bm_text_append_bytes(&joined, p->at->text.data, p->at->text.length);
    n->text = (bm_span){bm_arena_copy_prefix(&p->jinja->arena, bm_text_string(&joined), joined.length, p->err),
                        joined.length};
    if (!n->text.data || !bm_text_check(&joined, p->err))
        give_up(p);
    bm_text_free(&joined);
    return n;
}

static node *primary(parser *p) {
    if (is(p->at, "true True false False none None"))
        return take(p, NODE_CONSTANT, NULL);
    if (is(p->at, p->frame.in_macro ? "self varargs kwargs caller" : "self"))
        return refuse(p, "`%s` is not supported", p->at->text.data);
    if (p->at->kind == TOKEN_NAME) {
        node *name = take(p, NODE_NAME, NULL);
        mention(p, name, false);
        return name;
    }
    if (p->at->kind == TOKEN_STRING)
        return strings(p);
    if (p->at->kind == TOKEN_INTEGER || p->at->kind == TOKEN_REAL)
        return take(p, p->at->kind == TOKEN_REAL ? NODE_REAL : NODE_INTEGER, NULL);
    if (accept(p, "["))
        return collection(p, NODE_LIST, "]");
    if (accept(p, "{"))
        return collection(p, NODE_DICT, "}");
    if (!accept(p, "("))
        return refuse_token(p, "an expression");
    node *inner = is(p->at, ")") ? make(p, NODE_TUPLE, NULL) : expressions(p, true);
    expect(p, ")");
    return inner;
}

/* What follows an opening bracket. Keywords come last. */
static node *arguments(parser *p) {
    node *first = NULL, **tail = &first;
    for (bool named = false; has_item(p, ")", !first);) {
        if (is(p->at, "* **"))
            return refuse(p, "arguments with `%s` are not supported", p->at->text.data);
        if (p->at->kind == TOKEN_NAME && is(p->at + 1, "=")) {
            node *keyword = take(p, NODE_KEYWORD, NULL);
            expect(p, "=");
            keyword->a = expression(p);
            tail = append(tail, keyword);
            named = true;
        } else {
            tail = append(tail, named ? refuse_token(p, "a keyword") : expression(p));
        }
    }
    return first;
}

static node *subscript(parser *p, node *subject) {
    node *n = make(p, NODE_ITEM, subject);
    n->b = is(p->at, ":") ? NULL : expression(p);
    if (accept(p, ":")) {
        n->kind = NODE_SLICE;
        n->c = is(p->at, ": ]") ? NULL : expression(p);
        n->d = !accept(p, ":") || is(p->at, "]") ? NULL : expression(p);
    }
    expect(p, "]");
    return n;
}

static node *postfixes(parser *p, node *n) {
    while (is(p->at, ". [ (")) {
        if (accept(p, "[")) {
            n = subscript(p, n);
        } else if (accept(p, "(")) {
            n = make(p, NODE_CALL, n);
            n->b = arguments(p);
        } else if ((++p->at)->kind == TOKEN_INTEGER) {
            n = make(p, NODE_ITEM, n);
            n->b = take(p, NODE_INTEGER, NULL);
        } else {
            n = take_name(p, NODE_ATTRIBUTE, n);
        }
    }
    return n;
}

static node *filter(parser *p, node *subject) {
    node *n = take_name(p, NODE_FILTER, subject);
    n->b = accept(p, "(") ? arguments(p) : NULL;
    return n;
}

static node *test(parser *p, node *subject) {
    bool negated = accept(p, "not");
    node *n = take_name(p, NODE_TEST, subject);
    if (accept(p, "("))
        n->b = arguments(p);
    else if (is(p->at, "[ {") || p->at->kind >= TOKEN_STRING ||
             (p->at->kind == TOKEN_NAME && !is(p->at, "else or and")))
        n->b = postfixes(p, primary(p));
    return negated ? make(p, NODE_NOT, n) : n;
}

static node *unary(parser *p, bool with_filters) {
    node *n = NULL;
    if (is(p->at, "- +")) {
        n = take(p, NODE_SIGNED, NULL);
        descend(p);
        n->a = unary(p, false);
        p->depth--;
    }
    n = postfixes(p, n ? n : primary(p));
    while (with_filters && is(p->at, "| is"))
        n = is(p->at++, "|") ? filter(p, n) : test(p, n);
    return n;
}

/* From the loosest. */
static const struct {
    node_kind kind;
    const char *signs;
} LEVELS[] = {{NODE_OR, "or"},      {NODE_AND, "and"},  {NODE_NOT, "not"},         {NODE_COMPARE, "== != < <= > >= in"},
              {NODE_BINARY, "+ -"}, {NODE_BINARY, "~"}, {NODE_BINARY, "* / // %"}, {NODE_BINARY, "**"}};

static node *comparison(parser *p, size_t level) {
    node *first = binary(p, level + 1), *n = make(p, NODE_COMPARE, first), **tail = &n->b;
    while (is(p->at, LEVELS[level].signs) || (is(p->at, "not") && is(p->at + 1, "in"))) {
        node *link = take(p, NODE_KEYWORD, NULL);
        if (bm_equal(link->text.data, "not"))
            expect(p, "in");
        link->a = binary(p, level + 1);
        tail = append(tail, link);
    }
    return n->b ? n : first;
}

static node *binary(parser *p, size_t level) {
    if (level == BM_COUNT(LEVELS))
        return unary(p, true);
    if (LEVELS[level].kind == NODE_COMPARE)
        return comparison(p, level);
    if (LEVELS[level].kind == NODE_NOT) {
        if (!accept(p, "not"))
            return binary(p, level + 1);
        descend(p);
        node *operand = binary(p, level);
        p->depth--;
        return make(p, NODE_NOT, operand);
    }
    node *n = binary(p, level + 1);
    while (is(p->at, LEVELS[level].signs)) {
        n = take(p, LEVELS[level].kind, n);
        n->b = binary(p, level + 1);
    }
    return n;
}

static node *expression(parser *p) {
    descend(p);
    node *n = binary(p, 0);
    while (accept(p, "if")) {
        node *choice = make(p, NODE_CHOICE, binary(p, 0));
        choice->b = n;
        choice->c = accept(p, "else") ? expression(p) : NULL;
        n = choice;
    }
    p->depth--;
    return n;
}

/* ---- Statements ---- */

static node *statement(parser *p);

/* Up to the tag named by one of `ends`, where it stops; if that is NULL, to the end of the template. */
static node *statements(parser *p, const char *ends) {
    node *first = NULL, **tail = &first;
    descend(p);
    while (p->at->kind != TOKEN_END) {
        if (p->at->kind == TOKEN_TEXT) {
            tail = append(tail, make(p, NODE_PRINT, take(p, NODE_STRING, NULL)));
            continue;
        }
        bool prints = p->at++->kind == TOKEN_PRINT;
        if (!prints && ends && is(p->at, ends))
            break;
        tail = append(tail, prints ? make(p, NODE_PRINT, expressions(p, true)) : statement(p));
        expect_close(p);
    }
    p->depth--;
    if (ends && p->at->kind == TOKEN_END)
        refuse_token(p, bm_after_last(ends, ' '));
    return first;
}

static node *body(parser *p, const char *ends) {
    accept(p, ":");
    expect_close(p);
    return statements(p, ends);
}

/* A body with names of its own. `inner` says where it stands. */
static node *block(parser *p, const char *ends, frame inner) {
    frame outer = p->frame;
    node *n = make(p, NODE_BLOCK, NULL);
    p->frame = (frame){n->frame = ++p->frames, 0, inner.in_loop, inner.in_macro};
    n->a = body(p, ends);
    p->frame = outer;
    return n;
}

static node *filtered_block(parser *p, node *filters, const char *end) {
    while (accept(p, "|"))
        filters = filter(p, filters);
    node *n = block(p, end, p->frame);
    n->b = filters;
    expect(p, end);
    return n;
}

/* A name, or several to unpack into. */
static node *target(parser *p) {
    node *first = NULL, **tail = &first;
    descend(p);
    do {
        bool nested = accept(p, "(");
        tail = append(tail, nested ? target(p) : take_name(p, NODE_NAME, NULL));
        if (nested)
            expect(p, ")");
    } while (accept(p, ","));
    p->depth--;
    return first->next ? make(p, NODE_TUPLE, first) : first;
}

static void mention_target(parser *p, const node *n) {
    if (n->kind == NODE_NAME)
        mention(p, n, true);
    for (const node *part = n->kind == NODE_TUPLE ? n->a : NULL; part && !p->failed; part = part->next)
        mention_target(p, part);
}

static node *if_statement(parser *p) {
    node *first = NULL, **place = &first;
    p->frame.branches++;
    do {
        node *n = *place = make(p, NODE_IF, expressions(p, false));
        n->b = body(p, "elif else endif");
        place = &n->c;
    } while (accept(p, "elif"));
    if (accept(p, "else"))
        *place = body(p, "endif");
    p->frame.branches--;
    expect(p, "endif");
    return first;
}

static node *for_statement(parser *p) {
    node *n = make(p, NODE_FOR, target(p));
    expect(p, "in");
    n->b = expressions(p, false);
    int outer = p->frame.number;
    p->frame.number = ++p->frames; /* the condition's names are not the outer frame's */
    n->c = accept(p, "if") ? expression(p) : NULL;
    p->frame.number = outer;
    if (is(p->at, "recursive"))
        return refuse(p, "a `recursive` loop is not supported");
    node *each = n->d = block(p, "else endfor", (frame){.in_loop = true, .in_macro = p->frame.in_macro});
    each->next = accept(p, "else") ? block(p, "endfor", p->frame) : NULL;
    expect(p, "endfor");
    return n;
}

static node *set_statement(parser *p) {
    node *names = target(p);
    if (names->kind == NODE_NAME && accept(p, ".")) {
        mention(p, names, false);
        names = take_name(p, NODE_ATTRIBUTE, names);
    }
    node *n = make(p, NODE_SET, names);
    n->b = accept(p, "=") ? expressions(p, true) : filtered_block(p, NULL, "endset");
    mention_target(p, names);
    return n;
}

static node *macro_statement(parser *p) {
    node *n = take_name(p, NODE_MACRO, NULL), **tail = &n->a;
    mention(p, n, true);
    int outer = p->frame.number;
    p->frame.number = p->frames + 1; /* defaults belong to the body */
    for (expect(p, "("); has_item(p, ")", !n->a);) {
        node *parameter = take_name(p, NODE_KEYWORD, NULL);
        parameter->a = accept(p, "=") ? expression(p) : NULL;
        tail = append(tail, parameter);
    }
    p->frame.number = outer;
    n->b = block(p, "endmacro", (frame){.in_macro = true});
    expect(p, "endmacro");
    return n;
}

static node *filter_statement(parser *p) {
    return make(p, NODE_PRINT, filtered_block(p, filter(p, NULL), "endfilter"));
}

/* transformers marks the assistant's text with it, which changes no output. */
static node *generation_statement(parser *p) {
    node *inner = block(p, "endgeneration", (frame){.in_macro = true});
    expect(p, "endgeneration");
    return make(p, NODE_PRINT, inner);
}

static node *statement(parser *p) {
    static const struct {
        const char *name;
        node *(*parse)(parser *p);
    } TAGS[] = {{"if", if_statement},       {"for", for_statement},       {"set", set_statement},
                {"macro", macro_statement}, {"filter", filter_statement}, {"generation", generation_statement}};
    for (size_t i = 0; i < BM_COUNT(TAGS); i++)
        if (accept(p, TAGS[i].name))
            return TAGS[i].parse(p);
    if (p->frame.in_loop && is(p->at, "break continue"))
        return take(p, is(p->at, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    if (is(p->at, "break continue else elif") || bm_starts_with(p->at->text.data, "end"))
        return refuse(p, "the tag `%.60s` is out of place", p->at->text.data);
    return refuse(p, "the tag `%.60s` is not supported", p->at->text.data);
}

bm_jinja *bm_jinja_parse(bm_span source, bm_error *err) {
    if (source.length > BM_JINJA_MOST_BYTES) {
        bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "it is over the limit of %s for a template",
                     bm_show_memory(BM_JINJA_MOST_BYTES).text);
        return NULL;
    }
    bm_jinja *jinja = bm_allocate_zeroed(1, sizeof *jinja, err);
    token_list tokens = {0};
    bool ok = jinja && bm_jinja_lex(source, &jinja->arena, &tokens, err);
    if (ok) {
        parser p = {jinja, tokens.items, tokens.items + tokens.count - 1, .err = err};
        p.spare = (node){.text = {"", 0}};
        jinja->statements = statements(&p, NULL);
        ok = !p.failed;
    }
    free(tokens.items);
    if (!ok)
        bm_jinja_free(jinja);
    return ok ? jinja : NULL;
}

void bm_jinja_free(bm_jinja *jinja) {
    if (!jinja)
        return;
    bm_map_free(&jinja->mentions);
    bm_arena_free(&jinja->arena);
    free(jinja);
}
