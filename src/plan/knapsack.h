/* A multiple-choice knapsack: one option for each unit, within a budget of bytes, for the least damage. */
#pragma once

#include "base/memory.h"
#include "scheme/scheme.h"

enum { BM_MOST_OPTIONS = 32 };

typedef struct bm_option {
    bm_scheme wish;
    int64_t bytes;
    double damage;
} bm_option;

typedef struct bm_unit {
    int count, chosen;
    bm_option options[BM_MOST_OPTIONS];
} bm_unit;

typedef BM_LIST(bm_unit) bm_units;

/* Sorts the options by size, and leaves out those that are no better than a smaller one. */
void bm_unit_prune(bm_unit *unit);

/* Of the chosen options. */
int64_t bm_units_bytes(const bm_units *units);
double bm_units_damage(const bm_units *units);

/* Takes the step up that saves the most damage a byte, among those of at most `room` bytes. False if there is none. */
bool bm_units_step(bm_units *units, int64_t room);

/* Chooses among pruned options. If even the smallest exceed the budget, it chooses those. */
void bm_units_solve(bm_units *units, int64_t budget);
