#include "jobs/scheme_names.h"

#include "scheme/presets.h"

const char *bm_scheme_in_format(const bm_format *format, const char *name) {
    return format->has_compressor_presets ? bm_compressor_homonym(name) : NULL;
}

static const bm_preset *preset_of_width(const bm_format *format, int64_t bits) {
    for (size_t i = 0; format->preset_at(i); i++)
        if (bm_scheme_named(format->preset_at(i)->base).bits == bits)
            return format->preset_at(i);
    return NULL;
}

bool bm_name_main_scheme(const bm_format *format, bm_options *options, bm_observer *observer, bm_error *err) {
    const char *meant = options->scheme ? bm_scheme_in_format(format, options->scheme) : NULL;
    if (meant) {
        bm_note(observer,
                "%s in capitals is llm-compressor's preset, %s, which quantizes activations too; %sA16 does not",
                options->scheme, meant, options->scheme);
        options->scheme = meant;
    }
    if (!options->bits || options->scheme || options->group_size || format->bits_kind != BM_KEEP || !format->preset_at)
        return true;
    const bm_preset *preset = preset_of_width(format, options->bits);
    if (!preset)
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s has no preset of %d bits", format->name, (int)options->bits);
    options->scheme = preset->name;
    options->bits = 0;
    return true;
}
