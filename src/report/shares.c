#include "report/shares.h"

#include "base/quantity.h"
#include "report/table.h"

#include <stdlib.h>

bool bm_shares_add(bm_shares *shares, bm_share share, bm_error *err) {
    for (size_t i = shares->count; i-- > 0;) {
        bm_share *row = &shares->items[i];
        if (row->role == share.role && row->reason == share.reason && bm_equal(row->scheme.text, share.scheme.text)) {
            row->modules += share.modules;
            row->parameters += share.parameters;
            row->bytes += share.bytes;
            return true;
        }
    }
    bm_share *row = BM_PUSH(shares, err);
    if (row)
        *row = share;
    return row != NULL;
}

void bm_shares_finish(bm_shares *shares, bm_json *result) {
    bm_json *rows = bm_json_put(result, "roles", bm_json_new_array());
    for (bm_role role = 0; role < BM_ROLE_COUNT; role++) {
        for (const bm_share *share = shares->items; share && share < shares->items + shares->count; share++) {
            if (share->role != role)
                continue;
            bm_json *row = bm_json_append(rows, bm_json_new_object());
            bm_json_put_string(row, "role", BM_ROLE_NAMES[role]);
            bm_json_put_string(row, "scheme", share->scheme.text);
            bm_json_put_integer(row, "modules", share->modules);
            bm_json_put_integer(row, "parameters", share->parameters);
            bm_json_put_integer(row, "bytes", share->bytes);
            if (share->reason)
                bm_json_put_string(row, "reason", share->reason);
        }
    }
    free(shares->items);
}

void bm_shares_show(const bm_json *result, bm_text *out) {
    const bm_json *rows = bm_json_get(result, "roles");
    bool reasons = bm_json_has(bm_json_at(rows, 0), "reason");
    bm_table table = {.columns = reasons ? "llrrrrl" : "llrrrr"};
    bm_table_heading(&table, reasons ? "role|scheme|modules|parameters|size|bits|why"
                                     : "role|scheme|modules|parameters|size|bits");
    for (size_t i = 0; i < bm_json_count(rows); i++) {
        const bm_json *row = bm_json_at(rows, i);
        int64_t parameters = bm_json_get_integer(row, "parameters", 0), bytes = bm_json_get_integer(row, "bytes", 0);
        bm_table_cell(&table, "%s", bm_json_get_string(row, "role"));
        bm_table_cell(&table, "%s", bm_json_get_string(row, "scheme"));
        bm_table_cell(&table, "%s", bm_show_count(bm_json_get_integer(row, "modules", 0)).text);
        bm_table_cell(&table, "%s", bm_show_count(parameters).text);
        bm_table_cell(&table, "%s", bm_show_size(bytes).text);
        bm_table_cell(&table, "%.2f", parameters ? 8.0 * (double)bytes / (double)parameters : 0);
        if (reasons)
            bm_table_cell(&table, "%s", bm_json_get_string(row, "reason"));
    }
    bm_table_finish(&table, out);
}
