#include "report/map.h"

#include "base/sizes.h"
#include "report/groups.h"

#include <math.h>
#include <stdlib.h>

enum { LABEL_WIDTH = 17, LAYERS_IN_A_LINE = 50, FLOAT_BITS = 16 };

typedef struct cell {
    double parameters, code_bits, stored_bits;
} cell;

/* Whether two layers give one kind of matrix different schemes, or the same schemes in different shares. */
static bool find_variety(const bm_groups *groups, bool *varies, bm_error *err) {
    bm_map firsts = {0};
    bool ok = true;
    for (const bm_group *group = groups->list.items; ok && !*varies && group < bm_groups_end(groups); group++) {
        if (!bm_group_is_in_map(group))
            continue;
        int64_t place = bm_map_get(&firsts, group->kind);
        if (place < 0) {
            ok = bm_map_put(&firsts, group->kind, group - groups->list.items, err);
            continue;
        }
        const bm_group *first = &groups->list.items[place];
        bool matched = false;
        for (const bm_group *like = first; !matched && like < bm_groups_end(groups) && like->layer == first->layer;
             like++)
            matched = bm_equal(like->kind, group->kind) && bm_scheme_equal(like->scheme, group->scheme) &&
                      like->count == group->count;
        *varies = !matched;
    }
    bm_map_free(&firsts);
    return ok;
}

static double hundredths(double value) {
    return round(value * 100) / 100;
}

static void put_role(const cell *cells, int32_t layers, const char *role, bm_json *map) {
    bm_json *codes = NULL, *stored = NULL;
    for (int32_t layer = 0; layer < layers && !codes; layer++) {
        if (cells[layer].parameters == 0)
            continue;
        bm_json *row = bm_json_put(map, role, bm_json_new_object());
        codes = bm_json_put(row, "codes", bm_json_new_array());
        stored = bm_json_put(row, "stored", bm_json_new_array());
    }
    for (const cell *at = cells; codes && at < cells + layers; at++) {
        bm_json_append(codes, bm_json_new_real(hundredths(at->code_bits / fmax(at->parameters, 1))));
        bm_json_append(stored, bm_json_new_real(hundredths(at->stored_bits / fmax(at->parameters, 1))));
    }
}

static bool put_map(const bm_groups *groups, bm_json *result, bm_error *err) {
    int64_t layers = groups->source->layer_count;
    cell *cells = bm_allocate_zeroed(BM_ROLE_COUNT * layers, sizeof *cells, err);
    if (!cells)
        return false;
    for (const bm_group *group = groups->list.items; group < bm_groups_end(groups); group++) {
        if (!bm_group_is_in_map(group))
            continue;
        cell *at = &cells[group->module->role * layers + group->layer];
        int bits = bm_scheme_is_quantized(group->scheme) ? group->scheme.bits : bm_dtype_bits(group->scheme.dtype);
        at->parameters += (double)group->parameters;
        at->code_bits += (double)group->parameters * bits;
        at->stored_bits += 8 * (double)group->bytes;
    }
    bm_json *map = bm_json_put(result, "layer_bits", bm_json_new_object());
    for (bm_role role = 0; role < BM_ROLE_COUNT; role++)
        put_role(cells + role * layers, (int32_t)layers, BM_ROLE_NAMES[role], map);
    free(cells);
    return true;
}

bool bm_report_map(const bm_plan *plan, bm_json *result, bm_error *err) {
    bm_groups groups = {0};
    bool varies = false;
    bool ok = bm_groups_of_plan(&groups, plan, err) && find_variety(&groups, &varies, err) &&
              (!varies || put_map(&groups, result, err));
    bm_groups_free(&groups);
    return ok;
}

/* ---- Showing ---- */

static char symbol_of(double bits) {
    return (char)(bits == 0 ? '.' : bits >= FLOAT_BITS ? 'F' : bits >= 9.5 ? '+' : '0' + lround(bits));
}

static void show_role(bm_json_member role, size_t first, size_t end, bm_text *out) {
    double least = INFINITY, most = 0;
    bm_text_format(out, "%-*s", LABEL_WIDTH, role.key);
    for (size_t layer = first; layer < end; layer++) {
        double stored = bm_json_real(bm_json_at(bm_json_get(role.value, "stored"), layer), 0);
        bm_text_repeat(out, symbol_of(bm_json_real(bm_json_at(bm_json_get(role.value, "codes"), layer), 0)), 1);
        least = stored > 0 ? fmin(least, stored) : least;
        most = fmax(most, stored);
    }
    if (least < most)
        bm_text_format(out, "  %.2f-%.2f", least, most);
    else if (most > 0)
        bm_text_format(out, "  %.2f", most);
    bm_text_append(out, "\n");
}

void bm_show_map(const bm_json *result, bm_text *out) {
    const bm_json *map = bm_json_get(result, "layer_bits");
    int64_t layers = (int64_t)bm_json_count(bm_json_get(bm_json_first(map).value, "codes"));
    for (int64_t first = 0; first < layers; first += LAYERS_IN_A_LINE) {
        int64_t end = bm_min(layers, first + LAYERS_IN_A_LINE);
        bm_text_format(out, "\n%-*s", LABEL_WIDTH, "layer");
        for (int64_t layer = first; layer < end; layer += 10)
            bm_text_format(out, "%-*d", layer + 10 < end ? 10 : 0, (int)layer);
        bm_text_append(out, "\n");
        for (bm_json_member role = bm_json_first(map); role.key; role = bm_json_next(role))
            show_role(role, (size_t)first, (size_t)end, out);
    }
    if (layers)
        bm_text_append(out, "Mean bits of a code (+ is over 9, F is float), then bits a weight with scales.\n");
}
