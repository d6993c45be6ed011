#include "plan/kept.h"

#include "base/sort.h"
#include "plan/numbers.h"

#include <stdlib.h>

void bm_kept_experts_write(const bm_pruning *pruning, bm_json *object) {
    bm_text text = {0};
    for (int32_t layer = 0; layer < pruning->layers; layer++) {
        int32_t *kept = (int32_t *)bm_pruning_kept(pruning, layer);
        if (!kept)
            continue;
        bm_text_clear(&text);
        bm_numbers_show(&(bm_numbers){.items = kept, .count = (size_t)pruning->count}, &text);
        bm_json_put(object, bm_name_of("%d", layer).text, text.failed ? NULL : bm_json_new_string(text.data));
    }
    bm_text_free(&text);
}

static int compare_numbers(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static bool read_layer(const char *list, int32_t count, int32_t *kept, bm_error *err) {
    bm_numbers numbers = {0};
    bool ok = (list || bm_fail(err, BITMILL_ERROR_INPUT, "expected a list such as \"0-3,7\"")) &&
              bm_numbers_parse(list, strlen(list), &numbers, err) &&
              (numbers.count == (size_t)count ||
               bm_fail(err, BITMILL_ERROR_INPUT, "it lists %zu, where \"keep_experts\" is %d", numbers.count, count));
    if (ok) {
        bm_sort(numbers.items, numbers.count, sizeof *kept, compare_numbers);
        memcpy(kept, numbers.items, numbers.count * sizeof *kept);
    }
    free(numbers.items);
    return ok;
}

int32_t *bm_kept_experts_read(const bm_json *object, const bm_source *source, int32_t count, bm_error *err) {
    int32_t *kept = bm_allocate_zeroed((int64_t)source->layer_count * count, sizeof *kept, err);
    size_t routed = 0;
    bool ok = kept != NULL;
    for (int32_t layer = 0; ok && layer < source->layer_count; layer++) {
        if (!bm_source_expert(source, layer, 0, BM_DOWN, false, &(bm_matrix){0}))
            continue;
        routed++;
        ok = read_layer(bm_json_get_string(object, bm_name_of("%d", layer).text), count, kept + (int64_t)layer * count,
                        err) ||
             bm_fail_within(err, "the plan's \"kept_experts\" for layer %d", layer);
    }
    if (ok &&
        (routed == bm_json_count(object) ||
         bm_fail(err, BITMILL_ERROR_INPUT, "the plan's \"kept_experts\" lists %zu layers, and %s has experts in %zu",
                 bm_json_count(object), source->store->path, routed)))
        return kept;
    free(kept);
    return NULL;
}
