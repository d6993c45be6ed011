#include "engine/routing.h"

#include "base/sizes.h"

static int64_t most_rows(const bm_routes *r) {
    return r->tokens * r->chosen + r->experts * bm_min(r->filler_rows, r->tokens);
}

int64_t bm_routes_floats(const bm_routes *r) {
    return 2 * (2 * r->experts + 1) + 2 * r->tokens * r->chosen + 4 * most_rows(r);
}

/* The expert at a place in [tokens][chosen], or -1 if it names none. */
static int32_t expert_at(const bm_routes *r, int64_t place) {
    const float choice = r->choices[place];
    return choice >= 0 && choice < (float)r->experts && choice == (float)(int32_t)choice ? (int32_t)choice : -1;
}

/* A table may name an expert twice for a token. */
static bool is_repeat(const bm_routes *r, int64_t first, int64_t place) {
    while (first < place && r->choices[first] != r->choices[place])
        first++;
    return first < place;
}

static void count_rows(const bm_routes *r) {
    memset(r->routed, 0, (size_t)r->experts * sizeof *r->routed);
    for (int64_t first = 0; first < r->tokens * r->chosen; first += r->chosen)
        for (int64_t place = first; place < first + r->chosen; place++)
            if (expert_at(r, place) >= 0 && !is_repeat(r, first, place))
                r->routed[expert_at(r, place)]++;
    r->starts[0] = 0;
    for (int64_t e = 0; e < r->experts; e++) {
        r->starts[e + 1] = r->starts[e] + bm_max(r->routed[e], bm_min(r->filler_rows, r->tokens));
        r->routed[e] = 0;
    }
}

static int32_t company_of(const bm_routes *r, int64_t first, int32_t expert) {
    const int64_t start = bm_round_down(expert, r->wave);
    int32_t count = 0;
    for (int64_t place = first; place < first + r->chosen; place++)
        count += expert_at(r, place) >= start && expert_at(r, place) < start + r->wave && !is_repeat(r, first, place);
    return count;
}

static void list_token(const bm_routes *r, int64_t token, const float *shares) {
    for (int64_t first = token * r->chosen, place = first; place < first + r->chosen; place++) {
        const int32_t expert = expert_at(r, place);
        if (expert < 0)
            continue;
        if (!is_repeat(r, first, place)) {
            const int64_t row = r->starts[expert] + r->routed[expert]++;
            r->row_tokens[row] = (int32_t)token;
            r->row_choices[row] = (int32_t)place;
            r->row_company[row] = company_of(r, first, expert);
            r->row_shares[row] = 0;
        }
        r->row_shares[r->starts[expert] + r->routed[expert] - 1] += shares[place];
    }
}

/* Steps of the golden ratio spread them over sequences and positions alike. */
static void list_filler_rows(const bm_routes *r, int32_t expert) {
    uint32_t turn = (uint32_t)expert;
    for (int64_t row = r->starts[expert] + r->routed[expert]; row < r->starts[expert + 1]; row++) {
        turn += 0x9E3779B9U;
        r->row_tokens[row] = (int32_t)((uint64_t)turn * (uint64_t)r->tokens >> 32);
        r->row_shares[row] = 0;
    }
}

bool bm_routes_read(bm_routes *r, const bm_tape *choices, const bm_tape *shares, bm_error *err) {
    if (!(r->memory = bm_take(r->space, bm_routes_floats(r), err)))
        return false;
    float *read = r->memory + 2 * (2 * r->experts + 1), *read_shares = read + r->tokens * r->chosen;
    r->routed = (int64_t *)(void *)r->memory;
    r->starts = r->routed + r->experts;
    r->choices = read;
    r->row_shares = read_shares + r->tokens * r->chosen;
    r->row_tokens = (int32_t *)(r->row_shares + most_rows(r));
    r->row_choices = r->row_tokens + most_rows(r);
    r->row_company = r->row_choices + most_rows(r);
    if (!bm_tape_read(choices, 0, r->tokens, read, err) || !bm_tape_read(shares, 0, r->tokens, read_shares, err))
        return false;
    count_rows(r);
    for (int64_t token = 0; token < r->tokens; token++)
        list_token(r, token, read_shares);
    for (int32_t expert = 0; expert < r->experts; expert++)
        list_filler_rows(r, expert);
    return true;
}

void bm_routes_free(bm_routes *routing) {
    bm_give(routing->space, routing->memory);
    routing->memory = NULL;
}

bm_expert_rows bm_routes_rows(const bm_routes *r, int32_t expert) {
    const int64_t first = r->starts[expert];
    return (bm_expert_rows){r->routed[expert],     r->starts[expert + 1] - first, r->row_tokens + first,
                            r->row_shares + first, r->row_choices + first,        r->row_company + first};
}
