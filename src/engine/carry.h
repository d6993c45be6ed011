/* Values that one layer makes and later ones use, such as shared keys and values. They travel behind the residual in
 * the state between stages, so passes, gradients and spilling need to know nothing of them. */
#pragma once

#include "engine/builder.h"

enum { BM_MOST_CARRIED = 16 };

typedef struct bm_carried {
    const char *owner; /* a sublayer's name */
    int slot;          /* tells apart the values of one owner */
    int32_t until;     /* the last layer that wants it */
    bm_value value;    /* in the current stage */
} bm_carried;

typedef struct bm_carry {
    bm_carried items[BM_MOST_CARRIED];
    int count;

    /* Of the sublayer that is being built. */
    const char *name;
    const char *lender;  /* the sublayer that it borrows from, or NULL */
    int32_t lends_until; /* the last layer that borrows from it, or 0 */
} bm_carry;

/* Puts a value into the carry, in place of any of the same owner and slot. */
void bm_carry_put(bm_builder *b, bm_carried item);

/* The value that was put there. It is a fault of the config if there is none of this width. */
bm_value bm_carry_get(bm_builder *b, const char *owner, int slot, int64_t width);

/* Splits a stage's input, and gives the residual. */
bm_value bm_carry_unpack(bm_builder *b, bm_value state);

/* A stage's output: the residual, and what a later layer still wants. */
bm_value bm_carry_pack(bm_builder *b, bm_value residual);

/* ---- For blocks ---- */

static inline bool bm_borrows(const bm_builder *b) {
    return b->carry->lender != NULL;
}

static inline bm_value bm_borrow(bm_builder *b, int slot, int64_t width) {
    return bm_carry_get(b, b->carry->lender, slot, width);
}

/* It costs nothing if no layer borrows it. */
static inline void bm_lend(bm_builder *b, int slot, bm_value value) {
    if (b->carry->lends_until)
        bm_carry_put(b, (bm_carried){b->carry->name, slot, b->carry->lends_until, value});
}
