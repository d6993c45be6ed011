/* Whether a runtime would load a whole output, and if not, the nearest plan that it would. */
#include "format/manifest/writing.h"
#include "runtime/rules.h"

#include <stdio.h>

typedef struct {
    bm_target target;
    const bm_contents *contents;
    bool advises;
} trial;

/* Whether every entry would load, with `to` in place of the scheme `from`. */
static bool would_load(const trial *t, bm_scheme from, bm_scheme to) {
    bm_error ignored;
    for (size_t i = 0; i < t->contents->entry_count; i++) {
        bm_entry entry = t->contents->entries[i];
        bm_encoding encoding;
        if (bm_scheme_equal(entry.scheme, from))
            entry.scheme = to;
        bm_request request = {entry.module, entry.rows, entry.cols, entry.scheme, to, BM_BF16, .kept = NULL};
        if (!bm_target_accepts(&t->target, &entry, &ignored) ||
            (bm_scheme_is_packed(entry.scheme) && bm_scheme_is_packed(to) &&
             !t->target.format->encode(&request, &encoding, &ignored)))
            return false;
    }
    return bm_heads_divide(t->target.config, t->target.ranks) && bm_target_loads_model(&t->target, &ignored);
}

/* The nearest plans that load: the same scheme in another format, smaller groups, then other widths and kinds. */
static bool advise_scheme(trial t, bm_scheme from, bm_text *advice) {
    const bm_format *own = t.target.format,
                    *formats[] = {own, bm_runtime_format(t.target.runtime), &BM_FORMAT_AUTOROUND};
    int bits = from.bits <= 4 ? 4 : 8;
    for (int attempt = 0; attempt < 7; attempt++) {
        int group = from.group && bm_scheme_is_integer(from) ? from.group : 128;
        group = attempt ? (int)bm_min(bm_max(group, 32), 128 >> (attempt - 1) % 3) : group;
        bm_kind kind = attempt > 3 || !bm_scheme_is_integer(from) ? BM_INT : from.kind;
        bm_scheme wish = attempt ? bm_scheme_integer(kind, bits, group) : from;
        for (size_t i = 0; i < BM_COUNT(formats); i++) {
            t.target.format = formats[i];
            bm_scheme to = t.target.format->adapt(wish, wish);
            if (!bm_scheme_is_packed(to) || !would_load(&t, from, to))
                continue;
            bm_text_format(advice, " --format %s --scheme %s", t.target.format->name, bm_scheme_show(to).text);
            return true;
        }
    }
    t.target.format = bm_runtime_format(t.target.runtime);
    bm_scheme fp8 = bm_scheme_named("fp8-channel"); /* loaders hold its codes where they would hold floats */
    if (!would_load(&t, from, fp8))
        return false;
    bm_text_format(advice, " --format %s --scheme %s", t.target.format->name, bm_scheme_show(fp8).text);
    return true;
}

static void advise(trial t, const bm_entry *fault, bm_text *advice) {
    bm_error ignored;
    bm_scheme none = {0};
    bool is_main = !fault || bm_scheme_equal(fault->scheme, t.contents->base);
    const char *name = bm_targets_format(&t.target.family->targets, t.target.runtime->name);
    const bm_format *own = name ? bm_format_find(name, &ignored) : NULL;
    if (own && own != t.target.format && (!fault || fault->module->block))
        bm_text_format(advice, " --format %s --scheme %s", own->name, own->default_scheme);
    else if (is_main && bm_scheme_is_packed(t.contents->base))
        advise_scheme(t, t.contents->base, advice);
    if (!advice->length && fault && bm_scheme_is_packed(fault->scheme)) {
        bm_entry other = *fault;
        other.scheme = t.contents->base;
        bool fits = !is_main && bm_target_accepts(&t.target, &other, &ignored);
        bm_text_format(advice, " --set %s=%s", BM_ROLE_NAMES[fault->module->role],
                       fits ? bm_scheme_show(other.scheme).text : "bf16");
    }
    if (!advice->length && !bm_target_loads_model(&t.target, &ignored) && !bm_target_lacks_model(&t.target))
        bm_text_append(advice, " --format dense");
    while (--t.target.ranks >= 1) {
        if (would_load(&t, none, none)) {
            bm_text_format(advice, "%s --tp %d", advice->length ? ", or" : "", t.target.ranks);
            break;
        }
    }
}

static bool refuse(const trial *t, const bm_entry *fault, const bm_tally *tally, bm_error *err) {
    char cause[sizeof err->message];
    snprintf(cause, sizeof cause, "%s", err->message);
    bm_text advice = {0};
    if (t->advises)
        advise(*t, fault, &advice);
    bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "%s%s%s%s%s", tally->count ? bm_tally_show(tally).text : "",
                 tally->count ? ": " : "", cause, advice.length ? "; this would load:" : "", bm_text_string(&advice));
    bm_text_free(&advice);
    return false;
}

/* With GPTQ, transformers reads one scheme and one list of the modules that have it in every layer. */
static bool reads_one_setting(const trial *t) {
    return !bm_runtime_fuses_units(t->target.runtime) && t->target.format == &BM_FORMAT_GPTQ;
}

static const char *unit_of(const trial *t, const bm_entry *entry) {
    if (reads_one_setting(t))
        return bm_name_in_layer(entry);
    if (bm_runtime_joins_experts(t->target.runtime) && t->target.format == bm_runtime_format(t->target.runtime))
        return entry->module->block && bm_scheme_is_packed(entry->scheme) ? "the model's experts" : NULL;
    return !bm_runtime_fuses_units(t->target.runtime) ? NULL
           : entry->module->block                     ? entry->module->block
                                                      : entry->module->fused;
}

static bool units_agree(const trial *t, bm_error *err) {
    bm_map units = {0};
    bool ok = !reads_one_setting(t) || bm_is_uniform(t->contents, bm_main_scheme(t->contents)) ||
              bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                      "%s reads one scheme for a whole model in gptq; this would load: --format autoround",
                      bm_runtime_release(t->target.runtime));
    for (size_t i = 0; ok && i < t->contents->entry_count; i++) {
        const bm_entry *entry = &t->contents->entries[i];
        const char *unit = unit_of(t, entry);
        int64_t first = unit ? bm_map_get(&units, unit) : -1;
        const bm_entry *other = first < 0 ? entry : &t->contents->entries[first];
        if (unit && first < 0)
            ok = bm_map_put(&units, unit, (int64_t)i, err);
        else if (!bm_loads_alike(entry->scheme, other->scheme))
            ok =
                bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s is %s and %s is %s, but %s needs one scheme for %s; %s",
                        other->name, bm_scheme_show(other->scheme).text, entry->name,
                        bm_scheme_show(entry->scheme).text, bm_runtime_release(t->target.runtime), unit,
                        reads_one_setting(t) ? "this would load: --format autoround" : "give them the same with --set");
    }
    bm_map_free(&units);
    return ok;
}

static bool judge(const bm_target *target, const bm_contents *contents, bool advises, bm_error *err) {
    const bm_runtime *runtime = target->runtime;
    trial t = {*target, contents, advises};
    bm_tally tally = {0};
    if (!bm_heads_divide(target->config, target->ranks)) {
        bm_error_set(err, BITMILL_ERROR_UNSUPPORTED, "%s cannot share this model's attention heads among %d ranks",
                     runtime->release, target->ranks);
        return refuse(&t, NULL, &tally, err);
    }
    if ((bm_main_scheme(contents).kind || !bm_target_reads_format(target) || bm_target_lacks_model(target)) &&
        !bm_target_loads_model(target, err))
        return refuse(&t, NULL, &tally, err);
    const char *why = bm_targets_no_kv_scales(&target->family->targets, runtime->name);
    if (why && contents->fp8_kv_cache)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s does not load an FP8 KV cache's scales for %s models: %s; leave out --kv-cache",
                       runtime->release, target->family->name, why);
    const bm_entry *fault = NULL;
    for (size_t i = 0; i < contents->entry_count; i++) {
        bm_error later;
        if (bm_target_accepts(target, &contents->entries[i], fault ? &later : err))
            continue;
        fault = fault ? fault : &contents->entries[i];
        bm_tally_add(&tally, contents->entries[i].name);
    }
    if (fault)
        return refuse(&t, fault, &tally, err);
    return units_agree(&t, err) && (!runtime->takes_output || runtime->takes_output(target, contents, err));
}

bool bm_target_accepts_all(const bm_target *target, const bm_contents *contents, bm_error *err) {
    return judge(target, contents, true, err);
}

bool bm_target_loads_all(const bm_target *target, const bm_contents *contents, bm_error *err) {
    return judge(target, contents, false, err);
}
