/* UTF-8 a character at a time, and the alphabet in which byte-level vocabularies spell bytes. */
#pragma once

#include "base/json_cursor.h"

/* The character at `*at`, which moves past it. A byte that starts no character gives -1. */
int32_t bm_next_character(bm_span text, size_t *at);

/* The character that ends at `*at` in valid UTF-8; `*at` moves to its start. */
int32_t bm_previous_character(bm_span text, size_t *at);

void bm_append_character(bm_text *text, int32_t character);
bool bm_is_utf8(bm_span text);

/* Puts one U+FFFD for each broken character. */
void bm_append_repaired(bm_text *out, bm_span bytes);

/* Visible Latin-1 bytes stand for themselves, and the other 68, in order, are U+0100 and up. */
enum { BM_ALPHABET_END = 0x100 + 68 };

void bm_append_spelled(bm_text *out, bm_span bytes);

/* The byte that a character stands for, or -1. */
int bm_spelled_byte(int32_t character);
