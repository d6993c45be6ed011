#include "report/scales.h"

#include "base/quantity.h"
#include "base/sizes.h"

static const struct {
    const char *name, *words;
} DATA[] = {[BM_OWN_TEXT] = {"own text", "calibrated on text that the model wrote"},
            [BM_TEXT_FILE] = {"text", "calibrated on the text given"},
            [BM_STATISTICS_FILE] = {"statistics", "calibrated from a statistics file"}};

void bm_report_scales(const bm_scale_origins *origins, bm_json *result) {
    if (!origins->calibrated && !origins->from_source && !origins->uncalibrated)
        return;
    bm_json *scales = bm_json_put(result, "static_scales", bm_json_new_object());
    bm_json_put_integer(scales, "calibrated", origins->calibrated);
    bm_json_put_string(scales, "calibrated_on", origins->calibrated ? DATA[origins->data].name : NULL);
    bm_json_put_integer(scales, "from_source", origins->from_source);
    bm_json_put_integer(scales, "uncalibrated", origins->uncalibrated);
}

static const char *words_for_data(const char *name) {
    for (size_t i = 0; i < BM_COUNT(DATA); i++)
        if (bm_equal(name, DATA[i].name))
            return DATA[i].words;
    return "calibrated";
}

void bm_describe_scales(const bm_json *scales, const char *label, bm_text *out) {
    if (!scales)
        return;
    const struct {
        const char *key, *words;
    } origins[] = {{"calibrated", words_for_data(bm_json_get_string(scales, "calibrated_on"))},
                   {"from_source", "as the source has them"},
                   {"uncalibrated", "not calibrated, and set to 1.0"}};
    const char *before = label;
    for (size_t i = 0; i < BM_COUNT(origins); i++) {
        int64_t count = bm_json_get_integer(scales, origins[i].key, 0);
        if (!count)
            continue;
        bm_text_format(out, "%s%s %s", before, bm_show_count(count).text, origins[i].words);
        before = "; ";
    }
    bm_text_append(out, "\n");
}
