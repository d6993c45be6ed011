#include "check/smoothed.h"

#include <stdlib.h>

#define PLAIN_ERROR 0.05 /* a relative error that rounding to 8 bits seldom passes */

typedef struct member {
    bm_pair *pair;
    float *rows;          /* what its rows seem to be divided by; NULL if it cannot take factors, or has none */
    bm_difference fitted; /* under those */
    bool read;            /* some matrix bears those out */
    const float *columns; /* the rows of the member that it reads, or NULL */
} member;

typedef struct {
    const bm_pairs *pairs;
    bm_comparer *comparer;
    bm_observer *observer;
    bm_arena arena;
    BM_LIST(member) members;
} smoothing;

static bool is_norm(const bm_pair *pair) {
    return pair->weight->module.role == BM_ROLE_NORM && pair->weight->module.cols == 1;
}

static bool is_reader(const bm_pair *pair) {
    const bm_scheme scheme = bm_weight_scheme(pair->weight);
    return !pair->weight->module.block && bm_scheme_is_integer(scheme) && scheme.bits == 8 &&
           scheme.activations == BM_ACTIVATIONS_DYNAMIC;
}

static bool is_suspect(const bm_pair *pair) {
    const bm_difference *d = &pair->difference;
    return d->beyond_rounding || d->wild_group >= 0 || d->erased_group >= 0 || bm_relative_error(d) > PLAIN_ERROR;
}

static bool compare(smoothing *s, const member *m, bm_smoothing how, bm_difference *difference, bm_error *err) {
    return bm_pair_compare(s->pairs, m->pair, s->comparer, &how, s->observer, difference, err);
}

/* Finds the factors of its rows, if it can take any, under those of its columns. */
static bool fit(smoothing *s, member *m, bm_error *err) {
    bool smoothed = false;
    if (m->rows && !compare(s, m, (bm_smoothing){m->columns, m->rows}, &m->fitted, err))
        return false;
    for (int64_t row = 0; m->rows && row < m->pair->weight->module.rows; row++)
        smoothed |= m->rows[row] != 1;
    m->rows = smoothed ? m->rows : NULL;
    return true;
}

/* Only a forward pass says what a matrix reads, so each norm is tried; for a down projection, each up projection. */
static bool find_maker(smoothing *s, member *m, bm_error *err) {
    const bm_module *module = &m->pair->weight->module;
    member *best = NULL;
    bm_difference least = m->pair->difference, tried;
    if (m->rows && !compare(s, m, (bm_smoothing){.rows = m->rows}, &least, err))
        return false;
    for (member *maker = s->members.items; maker < s->members.items + s->members.count; maker++) {
        if (!maker->rows || maker->pair->weight->module.rows != module->cols ||
            is_norm(maker->pair) == (module->projection == BM_DOWN))
            continue;
        if (!compare(s, m, (bm_smoothing){maker->rows, m->rows}, &tried, err))
            return false;
        best = bm_relative_error(&tried) < bm_relative_error(&least) ? maker : best;
        least = best == maker ? tried : least;
    }
    if (!best)
        return true;
    best->read = true;
    m->columns = best->rows;
    m->pair->difference = least;
    return !m->rows || compare(s, m, (bm_smoothing){.columns = m->columns}, &m->pair->difference, err);
}

/* Matrices that a runtime fuses have one input, so one that was left unsmoothed among them is wrong. */
static bool follow_unit(smoothing *s, member *m, bm_error *err) {
    const char *unit = m->pair->weight->module.fused;
    for (const member *other = s->members.items; unit && other < s->members.items + s->members.count; other++)
        if (other->columns && !m->columns && bm_equal(other->pair->weight->module.fused, unit) &&
            other->pair->weight->module.cols == m->pair->weight->module.cols)
            return compare(s, m, (bm_smoothing){.columns = other->columns}, &m->pair->difference, err);
    return true;
}

static bool add_member(smoothing *s, bm_pair *pair, bm_error *err) {
    const bm_module *module = &pair->weight->module;
    member *m = BM_PUSH(&s->members, err);
    if (!m)
        return false;
    m->pair = pair;
    return !(is_norm(pair) || module->projection == BM_UP) ||
           (m->rows = bm_arena_allocate(&s->arena, (size_t)module->rows, sizeof(float), err));
}

/* Norms come first, then what reads them, and last the down projections. */
static int turn_of(const member *m) {
    return is_norm(m->pair) ? 0 : m->pair->weight->module.projection == BM_DOWN ? 2 : 1;
}

bool bm_allow_for_smoothing(bm_pairs *pairs, int32_t layer, bm_comparer *comparer, bm_observer *observer,
                            bm_error *err) {
    smoothing s = {pairs, comparer, .observer = observer};
    bool ok = true, reads = false, suspect = false;
    for (bm_pair *pair = pairs->list.items; ok && pair < pairs->list.items + pairs->list.count; pair++) {
        if (pair->weight->module.layer != layer || !(is_norm(pair) || is_reader(pair)))
            continue;
        reads |= is_reader(pair);
        suspect |= is_suspect(pair);
        ok = add_member(&s, pair, err);
    }
    for (int turn = 0; reads && suspect && turn < 3; turn++)
        for (member *m = s.members.items; ok && m < s.members.items + s.members.count; m++)
            ok = turn_of(m) != turn || ((!turn || find_maker(&s, m, err)) && fit(&s, m, err));
    for (size_t i = 0; ok && i < s.members.count; i++) {
        member *m = &s.members.items[i];
        m->pair->difference = m->read ? m->fitted : m->pair->difference;
        ok = follow_unit(&s, m, err);
    }
    free(s.members.items);
    bm_arena_free(&s.arena);
    return ok;
}
