#include "text/added.h"

#include "text/characters.h"

#include <stdlib.h>
#include <utf8proc.h>

struct bm_added_node {
    int32_t child, sibling;
    char byte;
    bool ends_token;
    bm_added_token token;
};

/* The link to the node for `byte` below `parent`, or 0. The root is parent 0. */
static int32_t follow(const bm_added *added, int32_t parent, char byte) {
    int32_t link = parent ? added->nodes.items[parent - 1].child : added->roots[(unsigned char)byte];
    while (link && added->nodes.items[link - 1].byte != byte)
        link = added->nodes.items[link - 1].sibling;
    return link;
}

bool bm_added_put(bm_added *added, bm_span content, bm_added_token token, bm_error *err) {
    static const char WORD[] =
        "[\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200C}\\x{200D}\\x{24B6}-\\x{24E9}" /* and boxed letters */
        "\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}]";
    if (token.single_word && !added->word_character && !(added->word_character = bm_matcher_regex(WORD, err)))
        return false;
    int32_t link = 0;
    for (size_t i = 0; i < content.length; i++) {
        int32_t parent = link;
        if ((link = follow(added, parent, content.data[i])))
            continue;
        struct bm_added_node *node = BM_PUSH(&added->nodes, err);
        if (!node)
            return false;
        int32_t *first = parent ? &added->nodes.items[parent - 1].child : &added->roots[(unsigned char)content.data[i]];
        node->byte = content.data[i];
        node->sibling = *first;
        *first = link = (int32_t)added->nodes.count;
    }
    if (link) {
        added->nodes.items[link - 1].ends_token = true;
        added->nodes.items[link - 1].token = token;
    }
    return true;
}

static const bm_added_token *longest_at(const bm_added *added, bm_span text, size_t start, size_t *end) {
    const bm_added_token *longest = NULL;
    int32_t link = 0;
    for (size_t at = start; at < text.length && (link = follow(added, link, text.data[at])); at++) {
        if (added->nodes.items[link - 1].ends_token) {
            longest = &added->nodes.items[link - 1].token;
            *end = at + 1;
        }
    }
    return longest;
}

static bool is_space(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool touches_word(const bm_added *added, bm_span text, size_t start, size_t end, bool *touches, bm_error *err) {
    size_t before = start, after = end;
    if (before)
        bm_previous_character(text, &before);
    if (after < text.length)
        bm_next_character(text, &after);
    bm_match left = {0}, right = {0};
    bool ok = bm_matcher_next(added->word_character, bm_span_between(text, before, start), &left, err) &&
              bm_matcher_next(added->word_character, bm_span_between(text, end, after), &right, err);
    *touches = left.found || right.found;
    return ok;
}

static size_t start_of_spaces(bm_span text, size_t least, size_t end) {
    for (size_t at = end; at > least && is_space(bm_previous_character(text, &at));)
        end = at;
    return end;
}

static size_t end_of_spaces(bm_span text, size_t start) {
    for (size_t at = start; at < text.length && is_space(bm_next_character(text, &at));)
        start = at;
    return start;
}

bool bm_added_split(const bm_added *added, bm_segment piece, bm_tokens *tokens, bm_segment_sink *sink, void *context,
                    bm_error *err) {
    bm_span text = piece.text;
    size_t done = 0;
    for (size_t start = 0, end = 0; added->nodes.count && start < text.length; start = end) {
        end = start + 1;
        const bm_added_token *token = longest_at(added, text, start, &end);
        bool within_word = false;
        if (token && token->single_word && !touches_word(added, text, start, end, &within_word, err))
            return false;
        if (!token || within_word)
            continue;
        if (token->strip_left)
            start = start_of_spaces(text, done, start);
        if (start > done && !sink(context, bm_segment_between(piece, done, start), err))
            return false;
        if (!bm_tokens_append(tokens, token->id, err))
            return false;
        done = token->strip_right ? end_of_spaces(text, end) : end;
    }
    return done == text.length || sink(context, bm_segment_between(piece, done, text.length), err);
}

void bm_added_free(bm_added *added) {
    bm_matcher_free(added->word_character);
    free(added->nodes.items);
    *added = (bm_added){0};
}
