#include "jobs/options.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "device/device.h"
#include "format/list.h"
#include "jobs/ladder_sizes.h"
#include "jobs/products.h"
#include "runtime/runtime.h"
#include "store/hub/repository.h"
#include "tune/effort.h"

#include <stdlib.h>

typedef enum value_kind { SWITCH, TEXT, WORD, LIST, INTEGER, TOKENS, SIZE, REAL } value_kind;

/* What an option changes. A row that does not say is ON_BYTES, so a forgotten one cannot mix two jobs in one output. */
typedef enum option_effect {
    ON_BYTES,  /* the weights, in a way that the plan does not show: the journal's digest takes its value */
    ON_PLAN,   /* the weights, but only through the plan, the pass or the statistics, which the digest takes whole */
    ON_ANSWER, /* no weight, but what is reported or refused */
    ON_RUN     /* only how and where the work is done, so the command that reproduces a result leaves it out */
} option_effect;

typedef struct option_row {
    bitmill_option shown;
    value_kind kind;
    size_t offset;
    int64_t least, most;                             /* INTEGER, TOKENS and SIZE */
    bool (*check)(const char *value, bm_error *err); /* TEXT and LIST; may be NULL */
    option_effect effect;
    bool unnamed; /* version 1 of the journal has its value without its name */
} option_row;

static bool is_scheme(const char *name) {
    bm_scheme scheme;
    bm_error ignored;
    return bm_scheme_parse(name, &scheme, &ignored);
}

static bool is_format(const char *name) {
    bm_error ignored;
    return bm_format_find(name, &ignored) != NULL;
}

static bool check_format(const char *value, bm_error *err) {
    if (!is_format(value) && is_scheme(value))
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "%s is a scheme, not a format; pass --scheme %s with a --runtime or a --format", value, value);
    return bm_format_find(value, err) != NULL;
}

static bool check_runtime(const char *value, bm_error *err) {
    return bm_runtime_find(value, err) != NULL;
}

static bool check_effort(const char *value, bm_error *err) {
    return bm_effort_find(value, err) != NULL;
}

static bool check_scheme(const char *value, bm_error *err) {
    if (!is_scheme(value) && is_format(value))
        return bm_fail(err, BITMILL_ERROR_USAGE, "%s is a format, not a scheme; pass --format %s", value, value);
    bm_scheme scheme;
    return bm_scheme_parse(value, &scheme, err);
}

static bool check_main_scheme(const char *value, bm_error *err) {
    return bm_preset_find(NULL, value) || check_scheme(value, err);
}

static bool check_assignment(const char *value, bm_error *err) {
    const char *scheme = bm_after_last(value, '=');
    if (scheme <= value + 1)
        return bm_fail(err, BITMILL_ERROR_USAGE, "expected SELECTOR=SCHEME, such as attention=int8-g128, not '%.200s'",
                       value);
    return check_scheme(scheme, err);
}

static bool check_sizes(const char *value, bm_error *err) {
    return bm_rung_sizes_read(&(bm_rung_sizes){0}, value, err);
}

static bool check_base_model(const char *value, bm_error *err) {
    return (bm_is_hub_name(value) && !strchr(value, '@')) ||
           bm_fail(err, BITMILL_ERROR_USAGE, "expected a model's name on the hub, as OWNER/NAME, not '%.200s'", value);
}

#define AT(member) .offset = offsetof(bm_options, member)
#define ONE_SIZE "plan quantize"
#define PLANNING ONE_SIZE " ladder"
#define SHAPING PLANNING " convert"

/* A WORD is held to the choices in its placeholder. */
static const option_row OPTIONS[] = {
    {{"format", BM_FORMAT_CHOICES, "The kind of checkpoint to write.", SHAPING, 0},
     TEXT,
     AT(format),
     .check = check_format,
     .effect = ON_PLAN},
    {{"sizes", "S,S,...",
      "Each is a width (4), bits a weight (4.5bpw), a size (24GB; with --context, a machine's memory) or a scheme "
      "(Q4_K_M).",
      "ladder", 0},
     TEXT,
     AT(sizes),
     .check = check_sizes,
     .effect = ON_PLAN},
    {{"scheme", "SCHEME", "The main scheme, such as int4-g128, affine3-g64, nvfp4, fp8-channel, W4A16 or Q4_K_M.",
      PLANNING, 0},
     TEXT,
     AT(scheme),
     .check = check_main_scheme,
     .effect = ON_PLAN},
    {{"bits", "B", "Bits per weight, in the format's own kind of scheme.", PLANNING, 0},
     INTEGER,
     AT(bits),
     2,
     8,
     .effect = ON_PLAN},
    {{"group-size", "G", "Weights that share a scale; -1 for a whole row.", PLANNING, 0},
     INTEGER,
     AT(group_size),
     -1,
     1 << 20,
     .effect = ON_PLAN},
    {{"set", "SELECTOR=SCHEME", "A scheme for a role, a glob over module names, or re:REGEX. The last match wins.",
      PLANNING, 1},
     LIST,
     AT(sets),
     .check = check_assignment,
     .effect = ON_PLAN},
    {{"drop", "SELECTOR", "Leave these tensors out, such as mtp or vision.", SHAPING, 1},
     LIST,
     AT(drops),
     .effect = ON_PLAN},
    {{"keep-experts", "N", "Prune each layer to its N most useful routed experts, as measured on text.", PLANNING, 0},
     INTEGER,
     AT(keep_experts),
     1,
     1 << 16,
     .effect = ON_PLAN},
    {{"recipe", "FILE", "A manifest, a quantization config, a quantized model's folder or a saved plan to follow.",
      PLANNING, 0},
     TEXT,
     AT(recipe),
     .effect = ON_PLAN},
    {{"target-size", "SIZE", "The most that the weight files may take; the bits go where they matter most.", ONE_SIZE,
      0},
     SIZE,
     AT(target_size),
     1,
     INT64_MAX,
     .effect = ON_PLAN},
    {{"target-bpw", "X", "A target in bits per weight, scales and floats included.", ONE_SIZE, 0},
     REAL,
     AT(target_bpw),
     .effect = ON_PLAN},
    {{"fit", "SIZE", "The memory of the machine, or of each GPU, in which weights, KV cache and runtime must fit.",
      ONE_SIZE, 0},
     SIZE,
     AT(fit),
     1,
     INT64_MAX,
     .effect = ON_PLAN},
    {{"context", "TOKENS",
      "The longest text, such as 32768 or 32k, for which to count the KV cache (with --fit, 8192).", PLANNING, 0},
     TOKENS,
     AT(context),
     1,
     1 << 30,
     .effect = ON_PLAN},
    {{"allocator", "rules|measured|optiq", "How to spend the target (rules; measured with --text or --measurements).",
      PLANNING, 0},
     WORD,
     AT(allocator),
     .effect = ON_PLAN},
    {{"measurements", "FILE", "The measured allocator's figures: read if the file exists, and otherwise saved there.",
      PLANNING, 0},
     TEXT,
     AT(measurements),
     .effect = ON_PLAN},
    {{"candidates", "S,S,...", "The schemes, or widths in bits, that the allocator chooses from.", PLANNING, 0},
     TEXT,
     AT(candidates),
     .effect = ON_PLAN},
    {{"runtime", "vllm|sglang|transformers|mlx|mlx-vlm|llama.cpp|ollama",
      "The runtime that must load it. For writing, it also implies a format.", SHAPING " check", 0},
     TEXT,
     AT(runtime),
     .check = check_runtime,
     .effect = ON_PLAN},
    {{"tp", "N", "It must load with tensor parallelism over this many GPUs.", SHAPING " check", 0},
     INTEGER,
     AT(tp),
     1,
     4096,
     .effect = ON_PLAN},
    {{"kv-cache", "fp8", "Declare an FP8 KV cache.", PLANNING, 0}, WORD, AT(kv_cache), .effect = ON_PLAN},
    {{"dtype", "bf16|f16|f32", "Cast the model's floats, but for those that it keeps in F32 on purpose.", SHAPING, 0},
     WORD,
     AT(dtype),
     .effect = ON_PLAN},
    {{"shard-size", "SIZE", "The most tensor data in one file (5GB; for gguf, no limit).", SHAPING, 0},
     SIZE,
     AT(shard_size),
     1,
     INT64_MAX,
     .effect = ON_PLAN},
    {{"rounding", "nearest|search|weighted|tuned|optiq",
      "How each weight gets its value (nearest; tuned with --text; weighted with --stats).", PLANNING, 0},
     WORD,
     AT(rounding),
     .effect = ON_PLAN},
    {{"effort", BM_EFFORT_CHOICES,
      "Tuned rounding's work: forward passes, gradients too (normal), or training as well.", PLANNING, 0},
     TEXT,
     AT(effort),
     .check = check_effort,
     .effect = ON_PLAN /* tuning names the effort of its pass, given or not */},
    {{"train-layers", "N", "Layers that --effort high trains together (as many as fit --memory).", PLANNING, 0},
     INTEGER,
     AT(train_layers),
     1,
     1 << 20,
     .effect = ON_BYTES},
    {{"products", BM_PRODUCTS_CHOICES,
      "The precision of tuned rounding's large matrix products (the fastest that the CPU or GPU has).", PLANNING, 0},
     WORD,
     AT(products),
     .effect = ON_BYTES,
     .unnamed = true},
    {{"stats", "FILE",
      "Statistics from `bitmill calibrate`, or an imatrix, for weighted rounding and activation scales.", PLANNING, 0},
     TEXT,
     AT(stats),
     .effect = ON_PLAN},
    {{"part", "I/N", "Do only share I, from 1, of N runs that write one output; or auto, under Slurm or mpirun.",
      "calibrate quantize convert", 0},
     TEXT,
     AT(part),
     .effect = ON_RUN},
    {{"allow-loss", NULL, "Round again what the format cannot hold exactly.", "convert", 0},
     SWITCH,
     AT(allow_loss),
     .effect = ON_PLAN},
    {{"allow-unsound", NULL, "Write the model even if it would be incomplete, unloadable or ruined.", SHAPING " check",
      0},
     SWITCH,
     AT(allow_unsound),
     .effect = ON_ANSWER},
    {{"report", "FILE", "Also write one HTML page that maps the bits, the bytes and the error.", PLANNING " eval", 0},
     TEXT,
     AT(report),
     .effect = ON_ANSWER},
    {{"base-model", "OWNER/NAME",
      "The source's name on the hub, for the card of a model that is made from a local copy.",
      "quantize ladder convert", 0},
     TEXT,
     AT(base_model),
     .check = check_base_model,
     .effect = ON_ANSWER},
    {{"markdown", NULL, "Give the scores as a Markdown table.", "eval", 0}, SWITCH, AT(markdown), .effect = ON_ANSWER},
    {{"card", NULL, "Write each model's score into the README.md of its folder.", "eval", 0},
     SWITCH,
     AT(card),
     .effect = ON_ANSWER},
    {{"force", NULL, "Replace the output if it exists.", SHAPING " calibrate check eval", 0},
     SWITCH,
     AT(force),
     .effect = ON_RUN},
    {{"source", "MODEL", "The model that it was made from, to compare with.", "eval check", 0},
     TEXT,
     AT(source),
     .effect = ON_ANSWER},
    {{"headers", NULL, "Check only configs and headers, which takes seconds at any size.", "check", 0},
     SWITCH,
     AT(headers),
     .effect = ON_ANSWER},
    {{"fix", NULL, "Write a mended copy into -o OUT.", "check", 0}, SWITCH, AT(fix), .effect = ON_ANSWER},
    {{"text", "FILE",
      "Text to calibrate on, or for eval to score: plain, or JSON records of text or conversations. "
      "It may be a folder, or hf://datasets/OWNER/NAME/FILE.",
      PLANNING " calibrate eval", 0},
     TEXT,
     AT(text),
     .effect = ON_PLAN},
    {{"more-text", "FILE", "Text to follow that. On the command line, a second --text means the same.",
      PLANNING " calibrate eval", 1},
     LIST,
     AT(more_text),
     .effect = ON_PLAN},
    {{"column", "KEY", "The key of each record that holds its text or conversation.", PLANNING " calibrate eval", 0},
     TEXT,
     AT(column),
     .effect = ON_PLAN},
    {{"own-text", "answers|free",
      "With no --text, whether half of the model's own answers built-in prompts (answers, given a chat template).",
      PLANNING " calibrate", 0},
     WORD,
     AT(own_text),
     .effect = ON_PLAN},
    {{"windows", "N", "Windows of text to use (eval: 16; calibration: 64, or more for many experts).",
      PLANNING " calibrate eval", 0},
     INTEGER,
     AT(windows),
     1,
     1 << 20,
     .effect = ON_PLAN},
    {{"window", "TOKENS", "Tokens in a window (512).", PLANNING " calibrate eval", 0},
     INTEGER,
     AT(window),
     2,
     1 << 20,
     .effect = ON_PLAN},
    {{"prompt", "TEXT", "The text to continue, or with --chat to answer.", "run", 0},
     TEXT,
     AT(prompt),
     .effect = ON_ANSWER},
    {{"chat", NULL, "Put the prompt to the model as a user's message, through its chat template.", "run", 0},
     SWITCH,
     AT(chat),
     .effect = ON_ANSWER},
    {{"tokens", "N", "The most tokens to write (32; 256 with --chat).", "run", 0},
     INTEGER,
     AT(tokens),
     1,
     1 << 20,
     .effect = ON_ANSWER},
    {{"adapter", "FOLDER", "A LoRA, as PEFT saves it, to merge into the model; with --source, into that one.", "", 0},
     TEXT,
     AT(adapter),
     .effect = ON_PLAN},
    {{"family", "FILE", "A description of a model family, added to those built in.", "", 1},
     LIST,
     AT(families),
     .effect = ON_PLAN},
    {{"threads", "N", "Threads to use (all cores).", "", 0}, INTEGER, AT(threads), 1, 1024, .effect = ON_RUN},
    {{"memory", "SIZE",
      "The most memory that bitmill itself may use (512MiB; with a forward pass, half of what is available).", "", 0},
     SIZE,
     AT(memory),
     1,
     INT64_MAX,
     .effect = ON_RUN},
    {{"cpu", "scalar|avx2|avx512|neon", "The kernels to run (the best that the CPU has).", "", 0},
     WORD,
     AT(cpu),
     .effect = ON_RUN},
    {{"device", BM_DEVICE_CHOICES, "Where a forward pass multiplies, and tuned rounding runs (cpu).",
      PLANNING " calibrate eval", 0},
     WORD,
     AT(device),
     .effect = ON_RUN},
};

const bitmill_option *bitmill_option_at(size_t index) {
    return index < BM_COUNT(OPTIONS) ? &OPTIONS[index].shown : NULL;
}

static bool check_word(const char *choices, const char *value, bm_error *err) {
    size_t length = strlen(value);
    for (const char *at = choices; *at;) {
        size_t span = strcspn(at, "|");
        if (span == length && strncmp(at, value, span) == 0)
            return true;
        at += span + (at[span] != 0);
    }
    return bm_fail(err, BITMILL_ERROR_USAGE, "expected %s, not '%.100s'", choices, value);
}

static bool set_switch(bool *field, const char *value, bm_error *err) {
    if (value && !check_word("true|false", value, err))
        return false;
    *field = !bm_equal(value, "false");
    return true;
}

/* As people say of contexts, 32k is 32,768. */
static bool parse_tokens(const option_row *row, const char *value, int64_t *number, bm_error *err) {
    const size_t digits = strspn(value, "0123456789");
    const int64_t unit = bm_has_word("k K", value + digits) ? BM_KIB : bm_has_word("m M", value + digits) ? BM_MIB : 1;
    if (unit == 1 || !digits || !value[digits])
        return bm_parse_integer(value, row->least, row->most, number, err);
    if (!bm_parse_integer(bm_name_of("%.*s", (int)digits, value).text, 1, row->most / unit, number, err))
        return false;
    *number *= unit;
    return true;
}

/* Zero stands for "not given", so it is never a value. */
static bool set_number(const option_row *row, int64_t *field, const char *value, bm_error *err) {
    int64_t number = 0;
    if (!(row->kind == SIZE     ? bm_parse_size(value, &number, err)
          : row->kind == TOKENS ? parse_tokens(row, value, &number, err)
                                : bm_parse_integer(value, row->least, row->most, &number, err)))
        return false;
    if (!number)
        return bm_fail(err, BITMILL_ERROR_USAGE, "expected more than 0");
    *field = number;
    return true;
}

static bool set_text(bm_options *options, const option_row *row, void *field, const char *value, bm_error *err) {
    if ((row->kind == WORD && !check_word(row->shown.value, value, err)) || (row->check && !row->check(value, err)))
        return false;
    const char *copy = bm_arena_copy(&options->arena, value, err);
    const char **place = !copy ? NULL : row->kind == LIST ? BM_PUSH((bm_names *)field, err) : field;
    if (place)
        *place = copy;
    return place != NULL;
}

static bool set_value(bm_options *options, const option_row *row, const char *value, bm_error *err) {
    void *field = (char *)options + row->offset;
    if (row->kind == SWITCH)
        return set_switch(field, value, err);
    if (!value || !*value)
        return bm_fail(err, BITMILL_ERROR_USAGE, "expected a value: %s", row->shown.value);
    if (row->kind == INTEGER || row->kind == TOKENS || row->kind == SIZE)
        return set_number(row, field, value, err);
    return row->kind == REAL ? bm_parse_positive(value, field, err) : set_text(options, row, field, value, err);
}

bool bm_options_set(bm_options *options, const char *name, const char *value, bm_error *err) {
    bm_suggestion suggestion = {.typed = name};
    for (size_t i = 0; i < BM_COUNT(OPTIONS); i++) {
        if (bm_equal(name, OPTIONS[i].shown.name))
            return set_value(options, &OPTIONS[i], value, err) || bm_fail_within(err, "--%s", name);
        bm_suggestion_offer(&suggestion, OPTIONS[i].shown.name);
    }
    if (suggestion.best)
        return bm_fail(err, BITMILL_ERROR_USAGE, "unknown option '%.100s'; did you mean '%s'?", name, suggestion.best);
    return bm_fail(err, BITMILL_ERROR_USAGE, "unknown option '%.100s'", name);
}

static size_t count_values(const bm_options *options, const option_row *row) {
    const void *field = (const char *)options + row->offset;
    switch (row->kind) {
    case LIST:
        return ((const bm_names *)field)->count;
    case SWITCH:
        return *(const bool *)field;
    case REAL:
        return *(const double *)field > 0;
    case INTEGER:
    case TOKENS:
    case SIZE:
        return *(const int64_t *)field != 0;
    default:
        return *(const char *const *)field != NULL;
    }
}

static bool refuse_unread(const bitmill_option *option, const char *command, bm_error *err) {
    bm_text readers = {0};
    for (const char *at = option->commands; *at; at++)
        bm_text_format(&readers, *at == ' ' ? ",%c" : "%c", *at);
    bm_error_set(err, BITMILL_ERROR_USAGE, "%s does not take --%s; it is for %s", command, option->name,
                 bm_text_string(&readers));
    bm_text_free(&readers);
    return false;
}

bool bm_options_check_for(const bm_options *options, const char *command, bm_error *err) {
    for (const option_row *row = OPTIONS; row < OPTIONS + BM_COUNT(OPTIONS); row++)
        if (count_values(options, row) && *row->shown.commands && !bm_has_word(row->shown.commands, command))
            return refuse_unread(&row->shown, command, err);
    return options->text || !(options->column || options->more_text.count) ||
           bm_fail(err, BITMILL_ERROR_USAGE, "--%s needs --text", options->column ? "column" : "more-text");
}

bool bm_options_spell(const bm_options *options, size_t index, size_t nth, bm_text *value) {
    value_kind kind = OPTIONS[index].kind;
    const void *field = (const char *)options + OPTIONS[index].offset;
    bm_text_clear(value);
    if (nth >= count_values(options, &OPTIONS[index]))
        return false;
    if (kind == LIST)
        bm_text_append(value, ((const bm_names *)field)->items[nth]);
    else if (kind == SWITCH)
        bm_text_append(value, "true");
    else if (kind == REAL)
        bm_text_format(value, "%.15g", *(const double *)field);
    else if (kind == INTEGER || kind == TOKENS || kind == SIZE)
        bm_text_format(value, "%lld", (long long)*(const int64_t *)field);
    else
        bm_text_append(value, *(const char *const *)field);
    return true;
}

bool bm_option_is_reproduced(size_t index) {
    return OPTIONS[index].effect != ON_RUN;
}

void bm_options_spell_unplanned(const bm_options *options, bm_text *out) {
    bm_text value = {0};
    for (size_t i = 0; i < BM_COUNT(OPTIONS); i++) {
        for (size_t n = 0; OPTIONS[i].effect == ON_BYTES && bm_options_spell(options, i, n, &value); n++) {
            if (!OPTIONS[i].unnamed)
                bm_text_format(out, "\n%s=", OPTIONS[i].shown.name);
            bm_text_append(out, bm_text_string(&value));
        }
    }
    out->failed |= value.failed;
    bm_text_free(&value);
}

void bm_options_free(bm_options *options) {
    for (size_t i = 0; i < BM_COUNT(OPTIONS); i++)
        if (OPTIONS[i].kind == LIST)
            free(((bm_names *)((char *)options + OPTIONS[i].offset))->items);
    bm_arena_free(&options->arena);
}
