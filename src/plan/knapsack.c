#include "plan/knapsack.h"

#include "base/sort.h"

#include <stdlib.h>

enum { MOST_TRADES = 24 };

static int compare_options(const void *left, const void *right) {
    const bm_option *a = left, *b = right;
    if (a->bytes != b->bytes)
        return a->bytes < b->bytes ? -1 : 1;
    if (a->damage != b->damage)
        return a->damage < b->damage ? -1 : 1;
    return a->wish.group != b->wish.group ? a->wish.group - b->wish.group : (int)a->wish.kind - (int)b->wish.kind;
}

void bm_unit_prune(bm_unit *unit) {
    int kept = 0;
    bm_sort(unit->options, (size_t)unit->count, sizeof *unit->options, compare_options);
    for (int i = 0; i < unit->count; i++)
        if (!kept || unit->options[i].damage < unit->options[kept - 1].damage)
            unit->options[kept++] = unit->options[i];
    unit->count = kept;
    unit->chosen = 0;
}

int64_t bm_units_bytes(const bm_units *units) {
    int64_t bytes = 0;
    for (size_t i = 0; i < units->count; i++)
        bytes += units->items[i].options[units->items[i].chosen].bytes;
    return bytes;
}

double bm_units_damage(const bm_units *units) {
    double damage = 0;
    for (size_t i = 0; i < units->count; i++)
        damage += units->items[i].options[units->items[i].chosen].damage;
    return damage;
}

/* A change of one unit's option. */
typedef struct move {
    bm_unit *unit;
    int to;
    int64_t bytes; /* more */
    double saving; /* of damage */
} move;

static move move_to(bm_unit *unit, int to) {
    const bm_option *from = &unit->options[unit->chosen];
    return (move){unit, to, unit->options[to].bytes - from->bytes, from->damage - unit->options[to].damage};
}

bool bm_units_step(bm_units *units, int64_t room) {
    move best = {0};
    for (size_t i = 0; i < units->count; i++) {
        for (int to = units->items[i].chosen + 1; to < units->items[i].count; to++) {
            move up = move_to(&units->items[i], to);
            if (up.bytes > room)
                break;
            if (!best.unit || up.saving * (double)best.bytes > best.saving * (double)up.bytes)
                best = up;
        }
    }
    if (best.unit)
        best.unit->chosen = best.to;
    return best.unit != NULL;
}

/* The cheapest way for one other unit to give back `bytes`. */
static move cheapest_retreat(bm_units *units, const bm_unit *except, int64_t bytes) {
    move best = {0};
    for (bm_unit *unit = units->items; unit < units->items + units->count; unit++) {
        int to = unit->chosen - 1;
        while (to >= 0 && -move_to(unit, to).bytes < bytes)
            to--;
        if (unit != except && to >= 0 && (!best.unit || move_to(unit, to).saving > best.saving))
            best = move_to(unit, to);
    }
    return best;
}

/* The greedy steps end where a good one does not fit. It may be worth more than some step that was taken before. */
static bool trade(bm_units *units, int64_t room) {
    move best[2] = {{0}};
    for (bm_unit *unit = units->items; unit < units->items + units->count; unit++) {
        for (int to = unit->chosen + 1; to < unit->count && to <= unit->chosen + 2; to++) {
            move up = move_to(unit, to), down = cheapest_retreat(units, unit, up.bytes - room);
            if (down.unit && up.saving + down.saving > best[0].saving + best[1].saving) {
                best[0] = up;
                best[1] = down;
            }
        }
    }
    for (int i = 0; best[0].unit && i < 2; i++)
        best[i].unit->chosen = best[i].to;
    return best[0].unit != NULL;
}

void bm_units_solve(bm_units *units, int64_t budget) {
    for (size_t i = 0; i < units->count; i++)
        units->items[i].chosen = 0;
    for (int trades = 0; trades <= MOST_TRADES; trades++) {
        while (bm_units_step(units, budget - bm_units_bytes(units))) {
        }
        if (trades == MOST_TRADES || !trade(units, budget - bm_units_bytes(units)))
            return;
    }
}
