/* A template as tokens, and as a tree. */
#pragma once

#include "base/map.h"
#include "base/memory.h"
#include "text/jinja/jinja.h"

typedef enum token_kind {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_PRINT,     /* {{ */
    TOKEN_STATEMENT, /* {% */
    TOKEN_CLOSE,     /* of either */
    TOKEN_NAME,
    TOKEN_SIGN,
    TOKEN_STRING,
    TOKEN_INTEGER,
    TOKEN_REAL
} token_kind;

typedef struct token {
    token_kind kind;
    int line;
    bm_span text; /* terminated; a string's is what its escapes stand for */
} token;

typedef BM_LIST(token) token_list;

/* Ends the list with TOKEN_END. The tokens' text lives in `arena`. */
bool bm_jinja_lex(bm_span source, bm_arena *arena, token_list *tokens, bm_error *err);

/* `text` less the white space, as Python knows it, at one end. */
bm_span bm_jinja_strip_left(bm_span text);
bm_span bm_jinja_strip_right(bm_span text);

/* Decodes the character at the start of `text`, which is not empty, and gives its bytes. */
size_t bm_jinja_character(bm_span text, int32_t *code);
bool bm_jinja_is_space(int32_t code);

/* The comments say what a node's `text` and its parts a, b, c and d are. A list is linked through `next`. */
typedef enum node_kind {
    NODE_STRING,    /* text */
    NODE_INTEGER,   /* digits */
    NODE_REAL,      /* digits */
    NODE_CONSTANT,  /* true, false or none */
    NODE_NAME,      /* name */
    NODE_LIST,      /* a: items */
    NODE_TUPLE,     /* a: items */
    NODE_DICT,      /* a: keys and values in turn */
    NODE_ATTRIBUTE, /* a.text */
    NODE_ITEM,      /* a[b] */
    NODE_SLICE,     /* a[b:c:d] */
    NODE_CALL,      /* a(b) */
    NODE_FILTER,    /* a|text(b); in a block, the first has no a */
    NODE_TEST,      /* a is text(b) */
    NODE_KEYWORD,   /* text=a, as an argument or a macro's parameter, where a may be absent */
    NODE_NOT,       /* not a */
    NODE_SIGNED,    /* text a */
    NODE_BINARY,    /* a text b */
    NODE_AND,       /* a and b */
    NODE_OR,        /* a or b */
    NODE_COMPARE,   /* a, then b: a list of NODE_KEYWORD, each a sign and its right side */
    NODE_CHOICE,    /* b if a else c */
    NODE_BLOCK,     /* the output of the statements a, through the filters b */
    NODE_PRINT,     /* a */
    NODE_IF,        /* if a: b, else c */
    NODE_FOR,       /* for a in b if c: the block d, else the block d->next */
    NODE_SET,       /* a = b */
    NODE_MACRO,     /* text(a): the block b */
    NODE_BREAK,
    NODE_CONTINUE
} node_kind;

typedef struct node {
    node_kind kind;
    int line;
    int frame; /* of a block: its number, where 0 is the whole template */
    bm_span text;
    struct node *a, *b, *c, *d, *next;
} node;

/* Jinja settles what a name means for a whole frame at once. If the outermost frame that mentions a name starts by
 * setting it, the name is undefined until then, even where the caller gave a variable of that name. */
enum { MENTION_READS, MENTION_SETS };

struct bm_jinja {
    node *statements;
    bm_map mentions; /* from "frame name" to its first mention there */
    bm_arena arena;
};

enum { LONGEST_NAME = 200 };
