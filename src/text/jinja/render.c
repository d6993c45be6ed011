/* Walks a template's tree. */
#include "text/jinja/value.h"

#include "base/sizes.h"

#include <stdio.h>
#include <stdlib.h>

typedef enum flow { GOES_ON, BREAKS, CONTINUES } flow;

/* The names of one run of a frame. */
typedef struct scope {
    struct scope *outer;
    int frame;
    bool ended;
    flow flow; /* set by `break` and `continue`, and handed outwards up to their loop */
    items names;
} scope;

/* A loop's condition is tried no sooner than an item is needed, since the body may change what it reads. */
typedef struct loop {
    const node *statement;
    scope *outer;
    const items *all;
    size_t tried, index;
    value kept;
    bool trying;
} loop;

static value evaluate(rendering *r, scope *s, const node *n);
static void execute(rendering *r, scope *s, const node *n, builder *out);

/* ---- Names ---- */

static value names_of(scope *s) {
    return (value){IS_DICT, .items = &s->names};
}

static scope *open_scope(rendering *r, scope *outer, int frame) {
    scope *s = bm_jinja_allocate(r, 1, sizeof *s);
    if (s)
        *s = (scope){.outer = outer, .frame = frame};
    return s;
}

static bool is_set_later(rendering *r, const scope *s, bm_span name) {
    int64_t outermost = MENTION_READS;
    for (char key[LONGEST_NAME + 16]; s && bm_jinja_step(r, 4); s = s->outer) {
        snprintf(key, sizeof key, "%d %s", s->frame, name.data);
        int64_t mention = bm_map_get(&r->jinja->mentions, key);
        outermost = mention < 0 ? outermost : mention;
    }
    return outermost == MENTION_SETS;
}

static value look_up(rendering *r, scope *inner, bm_span name) {
    static const char FUNCTIONS[] = "range namespace dict raise_exception strftime_now cycler joiner lipsum";
    const value *found = NULL;
    for (scope *s = inner; s; s = s->outer)
        if ((found = bm_jinja_find(r, names_of(s), STRING(name))))
            return *found;
    found = bm_jinja_find(r, r->variables, STRING(name));
    if ((!found && !bm_has_word(FUNCTIONS, name.data)) || is_set_later(r, inner, name))
        return (value){IS_UNDEFINED, .text = name};
    return found ? *found : (value){IS_FUNCTION, .text = name};
}

static void assign(rendering *r, scope *s, const node *target, value v) {
    if (target->kind == NODE_NAME) {
        bm_jinja_put(r, names_of(s), STRING(target->text), v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value holder = look_up(r, s, target->a->text);
        if (holder.kind == IS_NAMESPACE)
            bm_jinja_put(r, holder, STRING(target->text), v);
        else
            bm_jinja_fail(r, "`%s` is no namespace, so nothing in it can be set", target->a->text.data);
    } else {
        const items *parts = bm_jinja_each(r, v);
        const node *name = target->a;
        size_t i = 0;
        for (; name && i < parts->count; name = name->next)
            assign(r, s, name, parts->at[i++]);
        if (name || i < parts->count)
            bm_jinja_fail(r, "%zu values do not match the names that they are unpacked into", parts->count);
    }
}

/* Runs a block in `inner`, which may be NULL after a failure, and ends that. */
static flow run_block(rendering *r, scope *inner, const node *block, builder *out) {
    if (!inner)
        return GOES_ON;
    execute(r, inner, block->a, out);
    inner->ended = true;
    return inner->flow;
}

/* ---- Loops ---- */

static bool has_item(rendering *r, loop *l, size_t index) {
    if (!l->statement->c)
        return index < l->all->count && !r->failed;
    if (l->trying)
        bm_jinja_fail(r, "a loop's condition reads the loop itself");
    for (l->trying = true; l->kept.items->count <= index && l->tried < l->all->count && !r->failed; l->tried++) {
        scope trial = {.outer = l->outer, .frame = -1};
        assign(r, &trial, l->statement->a, l->all->at[l->tried]);
        if (bm_jinja_is_true(evaluate(r, &trial, l->statement->c)))
            bm_jinja_push(r, l->kept, l->all->at[l->tried]);
    }
    l->trying = false;
    return index < l->kept.items->count && !r->failed;
}

static value loop_item(rendering *r, loop *l, size_t index) {
    return !has_item(r, l, index) ? UNDEFINED : (l->statement->c ? l->kept.items : l->all)->at[index];
}

static size_t loop_length(rendering *r, loop *l) {
    has_item(r, l, SIZE_MAX);
    return (l->statement->c ? l->kept.items : l->all)->count;
}

value bm_jinja_loop_attribute(rendering *r, loop *l, bm_span name) {
    if (bm_jinja_is_named(name, "index0") || bm_jinja_is_named(name, "index"))
        return INTEGER(l->index + bm_jinja_is_named(name, "index"));
    if (bm_jinja_is_named(name, "revindex0") || bm_jinja_is_named(name, "revindex"))
        return INTEGER(loop_length(r, l) - l->index - bm_jinja_is_named(name, "revindex0"));
    if (bm_jinja_is_named(name, "length"))
        return INTEGER(loop_length(r, l));
    if (bm_jinja_is_named(name, "first"))
        return BOOLEAN(!l->index);
    if (bm_jinja_is_named(name, "last"))
        return BOOLEAN(!has_item(r, l, l->index + 1));
    if (bm_jinja_is_named(name, "previtem"))
        return l->index ? loop_item(r, l, l->index - 1) : UNDEFINED;
    if (bm_jinja_is_named(name, "nextitem"))
        return loop_item(r, l, l->index + 1);
    return bm_jinja_refuse(r, "`loop.%.*s`", SHOWN(name));
}

static void run_loop(rendering *r, scope *s, const node *n, builder *out) {
    const items *all = bm_jinja_each(r, evaluate(r, s, n->b));
    loop *l = bm_jinja_allocate(r, 1, sizeof *l);
    if (!l)
        return;
    *l = (loop){n, s, all, .kept = bm_jinja_new(r, IS_LIST)};
    bool finished_once = false; /* in Jinja, `else` follows unless the body once ran to its end */
    flow after = GOES_ON;
    for (size_t i = 0; after != BREAKS && has_item(r, l, i); i++) {
        scope *inner = open_scope(r, s, n->d->frame);
        if (!inner)
            return;
        assign(r, inner, n->a, loop_item(r, l, l->index = i));
        bm_jinja_put(r, names_of(inner), STRING(SPAN("loop")), (value){IS_LOOP, .loop = l});
        after = run_block(r, inner, n->d, out);
        finished_once |= after == GOES_ON;
    }
    if (!finished_once && n->d->next)
        s->flow = run_block(r, open_scope(r, s, n->d->next->frame), n->d->next, out);
}

/* ---- Calls ---- */

static arguments evaluate_arguments(rendering *r, scope *s, const node *n) {
    static items none; /* never added to */
    arguments args = {{IS_LIST, .items = &none}, {IS_DICT, .items = &none}};
    if (n)
        args = (arguments){bm_jinja_new(r, IS_LIST), bm_jinja_new(r, IS_DICT)};
    for (; n && !r->failed; n = n->next) {
        value given = evaluate(r, s, n->kind == NODE_KEYWORD ? n->a : n);
        if (!bm_jinja_is_given(given))
            given.text = SPAN("");
        if (n->kind == NODE_KEYWORD)
            bm_jinja_put(r, args.named, STRING(n->text), given);
        else
            bm_jinja_push(r, args.listed, given);
    }
    return args;
}

static value call_macro(rendering *r, const node *macro, scope *outer, arguments args) {
    scope *inner = open_scope(r, outer, macro->b->frame);
    if (!inner || outer->ended)
        return bm_jinja_refuse(r, "calling the macro `%s` outside the block that defines it", macro->text.data);
    size_t listed = args.listed.items->count, taken = 0, i = 0;
    for (const node *p = macro->a; p && !r->failed; p = p->next, i++) {
        const value *given = i < listed ? &args.listed.items->at[i] : bm_jinja_find(r, args.named, STRING(p->text));
        bm_jinja_put(r, names_of(inner), STRING(p->text), given ? *given : (value){IS_UNDEFINED, .text = p->text});
        taken += given != NULL;
    }
    if (taken < listed + args.named.items->count / 2)
        return bm_jinja_fail(r, "the macro `%s` is given an argument that it does not take", macro->text.data);
    i = 0;
    for (const node *p = macro->a; p && !r->failed; p = p->next, i++)
        if (p->a && i >= listed && !bm_jinja_find(r, args.named, STRING(p->text)))
            bm_jinja_put(r, names_of(inner), STRING(p->text), evaluate(r, inner, p->a));
    builder out = {0};
    run_block(r, inner, macro->b, &out);
    return bm_jinja_built(&out);
}

static value call(rendering *r, scope *s, const node *n) {
    value callee = evaluate(r, s, n->a);
    arguments args = evaluate_arguments(r, s, n->b);
    if (callee.kind == IS_MACRO)
        return call_macro(r, callee.macro.definition, callee.macro.scope, args);
    if (callee.kind == IS_METHOD)
        return bm_jinja_call_method(r, callee.method->subject, callee.method->name, args);
    if (callee.kind == IS_FUNCTION)
        return bm_jinja_call_function(r, callee.text, args);
    if (n->a->kind == NODE_ATTRIBUTE || n->a->kind == NODE_NAME)
        return bm_jinja_fail(r, "there is no %s `%s` to call", n->a->kind == NODE_NAME ? "function" : "method",
                             n->a->text.data);
    return bm_jinja_mismatch(r, "()", callee);
}

/* ---- Expressions ---- */

static value collect(rendering *r, scope *s, const node *n) {
    value made = bm_jinja_new(r, n->kind == NODE_DICT ? IS_DICT : n->kind == NODE_LIST ? IS_LIST : IS_TUPLE);
    for (const node *part = n->a; part && !r->failed; part = part->next) {
        value first = evaluate(r, s, part);
        if (n->kind == NODE_DICT)
            bm_jinja_put(r, made, first, evaluate(r, s, part = part->next));
        else
            bm_jinja_push(r, made, first);
    }
    return made;
}

static value slice(rendering *r, scope *s, const node *n, value subject) {
    const node *parts[] = {n->b, n->c, n->d};
    value bounds[3];
    for (size_t i = 0; i < BM_COUNT(bounds); i++)
        bounds[i] = parts[i] ? evaluate(r, s, parts[i]) : NONE;
    return bm_jinja_slice(r, subject, bounds);
}

static value compare(rendering *r, scope *s, const node *link, value left) {
    for (; link; link = link->next) {
        value right = evaluate(r, s, link->a);
        if (!bm_jinja_compare(r, link->text.data, left, right) || r->failed)
            return BOOLEAN(false);
        left = right;
    }
    return BOOLEAN(true);
}

static value apply_filters(rendering *r, scope *s, const node *filter, value text) {
    if (!filter || !bm_jinja_enter(r))
        return text;
    text = apply_filters(r, s, filter->a, text);
    r->depth--;
    return bm_jinja_filter(r, filter->text, text, evaluate_arguments(r, s, filter->b));
}

static value capture(rendering *r, scope *s, const node *block) {
    builder out = {0};
    scope *inner = open_scope(r, s, block->frame);
    s->flow = run_block(r, inner, block, &out);
    return s->flow != GOES_ON || !inner ? UNDEFINED : apply_filters(r, inner, block->b, bm_jinja_built(&out));
}

/* The nodes that start by evaluating their part `a`. */
static value apply(rendering *r, scope *s, const node *n, value a) {
    switch (n->kind) {
    case NODE_ATTRIBUTE:
        return bm_jinja_attribute(r, a, n->text);
    case NODE_ITEM:
        return bm_jinja_item(r, a, evaluate(r, s, n->b));
    case NODE_SLICE:
        return slice(r, s, n, a);
    case NODE_FILTER:
        return bm_jinja_filter(r, n->text, a, evaluate_arguments(r, s, n->b));
    case NODE_TEST:
        return BOOLEAN(bm_jinja_test(r, n->text, a, evaluate_arguments(r, s, n->b)));
    case NODE_NOT:
        return BOOLEAN(!bm_jinja_is_true(a));
    case NODE_SIGNED:
        return bm_jinja_is_number(a) ? bm_jinja_operate(r, "*", a, INTEGER(*n->text.data == '-' ? -1 : 1))
                                     : bm_jinja_mismatch(r, n->text.data, a);
    case NODE_BINARY:
        return bm_jinja_operate(r, n->text.data, a, evaluate(r, s, n->b));
    case NODE_AND:
    case NODE_OR:
        return bm_jinja_is_true(a) == (n->kind == NODE_OR) ? a : evaluate(r, s, n->b);
    case NODE_COMPARE:
        return compare(r, s, n->b, a);
    default:
        return bm_jinja_is_true(a) ? evaluate(r, s, n->b) : n->c ? evaluate(r, s, n->c) : UNDEFINED;
    }
}

static value evaluate_entered(rendering *r, scope *s, const node *n) {
    switch (n->kind) {
    case NODE_STRING:
        return STRING(n->text);
    case NODE_INTEGER:
        return INTEGER(strtoll(n->text.data, NULL, 10));
    case NODE_REAL:
        return REAL(strtod(n->text.data, NULL));
    case NODE_CONSTANT:
        return strchr("nN", *n->text.data) ? NONE : BOOLEAN(strchr("tT", *n->text.data));
    case NODE_NAME:
        return look_up(r, s, n->text);
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT:
        return collect(r, s, n);
    case NODE_CALL:
        return call(r, s, n);
    case NODE_BLOCK:
        return capture(r, s, n);
    default:
        return apply(r, s, n, evaluate(r, s, n->a));
    }
}

static value evaluate(rendering *r, scope *s, const node *n) {
    if (!bm_jinja_enter(r))
        return UNDEFINED;
    r->line = n->line;
    value result = evaluate_entered(r, s, n);
    r->depth--;
    return r->failed ? UNDEFINED : result;
}

/* ---- Statements ---- */

static void run_if(rendering *r, scope *s, const node *n, builder *out) {
    for (; !bm_jinja_is_true(evaluate(r, s, n->a)); n = n->c) {
        if (!n->c || n->c->kind != NODE_IF || n->c->next) { /* a chain of `elif` takes no depth */
            execute(r, s, n->c, out);
            return;
        }
    }
    execute(r, s, n->b, out);
}

static void execute(rendering *r, scope *s, const node *n, builder *out) {
    for (; n && s->flow == GOES_ON && bm_jinja_enter(r); n = n->next, r->depth--) {
        if (n->kind == NODE_PRINT) {
            bm_jinja_write(r, out, bm_jinja_string(r, evaluate(r, s, n->a)).text);
        } else if (n->kind == NODE_IF) {
            run_if(r, s, n, out);
        } else if (n->kind == NODE_FOR) {
            run_loop(r, s, n, out);
        } else if (n->kind == NODE_SET) {
            assign(r, s, n->a, evaluate(r, s, n->b));
        } else if (n->kind == NODE_MACRO) {
            bm_jinja_put(r, names_of(s), STRING(n->text), (value){IS_MACRO, .macro = {n, s}});
        } else {
            s->flow = n->kind == NODE_BREAK ? BREAKS : CONTINUES;
        }
    }
}

bool bm_jinja_render(const bm_jinja *jinja, const bm_json *variables, const struct tm *now, int64_t memory,
                     bm_text *out, bm_error *err) {
    rendering r = {jinja, now, .memory_limit = bm_max(bm_min(memory, BM_JINJA_MOST_MEMORY), 0), .line = 1, .err = err};
    r.variables = bm_jinja_of_json(&r, variables);
    scope top = {0};
    builder text = {0};
    execute(&r, &top, jinja->statements, &text);
    if (!r.failed)
        bm_text_append_bytes(out, bm_jinja_built(&text).text.data, text.length);
    bm_arena_free(&r.arena);
    return !r.failed && bm_text_check(out, err);
}
