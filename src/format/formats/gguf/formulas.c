#include "format/formats/gguf/formulas.h"

static bool value_in_layer(const bm_formulas *f, const bm_json *written, size_t layer, bm_json **value, bm_error *err) {
    bm_scope scope = f->scope;
    scope.values[0] = bm_json_at(f->terms, layer);
    scope.values[1] = bm_json_type_of(f->values) == BM_JSON_ARRAY ? bm_json_at(f->values, layer) : f->values;
    *value = written && !bm_json_string(written) ? bm_json_share(written) : NULL;
    return !bm_json_string(written) || bm_formula_value(bm_json_string(written), &scope, value, err) ||
           bm_fail_within(err, "targets.%s of the family", f->naming->convention->target);
}

bool bm_formulas_open(bm_formulas *f, int64_t layers, bm_error *err) {
    bm_json *written = bm_lineage_merged(f->naming, "terms");
    bool ok = bm_json_check(written, err);
    f->terms = bm_json_new_array();
    for (int64_t layer = 0; ok && layer < layers; layer++) {
        bm_json *terms = bm_json_append(f->terms, bm_json_new_object()), *value = NULL;
        bm_json_put_integer(terms, "layer", layer);
        for (bm_json_member m = bm_json_first(written); ok && m.key; m = bm_json_next(m))
            if ((ok = value_in_layer(f, m.value, (size_t)layer, &value, err)) && value)
                bm_json_put(terms, m.key, value);
    }
    bm_json_free(written);
    return ok && bm_json_check(f->terms, err);
}

bool bm_formulas_value(const bm_formulas *f, const bm_json *written, bm_json **value, bm_error *err) {
    bool listed = bm_json_type_of(written) == BM_JSON_ARRAY, ok = true;
    *value = listed ? bm_json_new_array() : NULL;
    for (size_t layer = 0; ok && layer < bm_json_count(f->terms) && listed == (*value != NULL); layer++) {
        bm_json *one = NULL;
        ok = value_in_layer(f, listed ? bm_json_at(written, 0) : written, layer, &one, err);
        if (listed && one) {
            bm_json_append(*value, one);
        } else {
            bm_json_free(*value);
            *value = one;
        }
    }
    return ok;
}

bm_json *bm_formulas_values(const bm_formulas *f, const char *name, bm_error *err) {
    bm_json *written = bm_lineage_merged(f->naming, name), *values = bm_json_new_object(), *value = NULL;
    bool ok = bm_json_check(written, err);
    for (bm_json_member m = bm_json_first(written); ok && m.key; m = bm_json_next(m)) {
        ok = bm_formulas_value(f, m.value, &value, err);
        if (value)
            bm_json_put(values, m.key, value);
        else
            bm_json_put_null(values, m.key);
    }
    bm_json_free(written);
    if (ok && bm_json_check(values, err))
        return values;
    bm_json_free(values);
    return NULL;
}

bool bm_formulas_needs(const bm_formulas *f, bm_name *unmet, bm_error *err) {
    bm_json *needs = bm_lineage_merged(f->naming, "needs"), *value = NULL;
    bool ok = bm_json_check(needs, err);
    *unmet = (bm_name){""};
    for (bm_json_member m = bm_json_first(needs); m.key; m = bm_json_next(m))
        for (size_t layer = 0; ok && !*unmet->text && layer < bm_json_count(f->terms); layer++) {
            ok = value_in_layer(f, m.value, layer, &value, err);
            if (!bm_formula_is_true(value))
                *unmet = bm_name_of("%.200s", m.key);
            bm_json_free(value);
        }
    bm_json_free(needs);
    return ok;
}
