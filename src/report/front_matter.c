#include "report/front_matter.h"

#include "base/json.h"
#include "model/naming.h"
#include "store/hub/repository.h"

#include <ctype.h>

/* The source's scores, its successor and whoever quantized it. */
static const char STALE_KEYS[] = "model-index eval_results new_version quantized_by";

/* Tags that tell how the source is stored, or which other files lie beside it. */
static const char STALE_TAGS[] =
    "2-bit 3-bit 4-bit 5-bit 6-bit 8-bit 2bit 3bit 4bit 5bit 6bit 8bit int2 int3 int4 int8 fp4 fp8 nvfp4 mxfp4 mxfp8 "
    "bf16 fp16 w4a16 w4a4 w4a8 w8a8 w8a16 gptq gptqmodel awq autoround auto-round compressed-tensors llm-compressor "
    "llmcompressor modelopt bitsandbytes bnb exl2 exl3 optiq gguf ggml llama.cpp llama-cpp onnx transformers.js "
    "openvino coreml tflite tf jax tensorboard";
static const char TAGS_OF_CONTAINERS[] = "safetensors";
static const char TAGS_OF_PUBLISHED[] = "transformers pytorch vllm sglang text-generation-inference";
static const char TAGS_OF_LIBRARIES[] = "mlx mlx-lm mlx-vlm";

static bool is_fence(bm_excerpt line) {
    return bm_excerpt_begins(line, "---") && bm_excerpt_is_blank((bm_excerpt){line.start + strlen("---"), line.end});
}

bm_excerpt bm_front_matter_take(bm_excerpt *text) {
    bm_excerpt line = bm_excerpt_line(text->start, text->end);
    while (line.end < text->end && bm_excerpt_is_blank(line))
        line = bm_excerpt_line(line.end, text->end);
    const char *first = line.end;
    for (bool open = is_fence(line); open && line.end < text->end;) {
        line = bm_excerpt_line(line.end, text->end);
        if (is_fence(line)) {
            text->start = line.end;
            return (bm_excerpt){first, line.start};
        }
    }
    return (bm_excerpt){0};
}

static bool starts_entry(bm_excerpt line) {
    return !bm_excerpt_is_blank(line) && !strchr(" \t-#]", *line.start);
}

/* A key or a scalar, unquoted and in lower case. */
typedef struct word {
    char text[64];
} word;

static word word_of(bm_excerpt text) {
    word found = {{0}};
    text = bm_excerpt_trim(text, " \t\r\n\"'");
    for (size_t i = 0; i + 1 < sizeof found.text && text.start + i < text.end; i++)
        found.text[i] = (char)tolower((unsigned char)text.start[i]);
    return found;
}

/* Takes the next item, as it is spelt, off a list in either style or off a lone scalar. False past the last. */
static bool take_item(bm_excerpt *list, bool flow, bm_excerpt *item) {
    while (list->start < list->end) {
        const char *at = bm_excerpt_trim(*list, flow ? " \t\r\n[," : " \t\r\n-").start, *end = at;
        const char *closing =
            at < list->end && strchr("\"'", *at) ? memchr(at + 1, *at, (size_t)(list->end - at - 1)) : NULL;
        for (end = closing ? closing : end; end < list->end && !strchr(flow ? ",]\n" : "\n", *end); end++)
            if (*end == '#' && (end == at || isspace((unsigned char)end[-1])))
                break;
        list->start = end == list->end ? end : *end == '#' ? bm_excerpt_line(end, list->end).end : end + 1;
        *item = bm_excerpt_trim((bm_excerpt){at, end}, " \t\r");
        if (item->start < item->end)
            return true;
    }
    return false;
}

/* `entry` is all of the source's "tags", and `list` its value; both may be empty. */
static void append_tags(bm_excerpt entry, bm_excerpt list, const bm_card_facts *facts, bm_text *out) {
    const char *library = facts->library;
    bool flow = bm_excerpt_begins(bm_excerpt_trim(list, " \t\r\n"), "["), tagged = false, changed = false;
    bm_text kept = {0};
    for (bm_excerpt item; take_item(&list, flow, &item);) {
        word tag = word_of(item);
        bool stale = bm_has_word(STALE_TAGS, tag.text) || (library && bm_has_word(TAGS_OF_PUBLISHED, tag.text)) ||
                     (bm_has_word(TAGS_OF_CONTAINERS, tag.text) && !bm_equal(tag.text, facts->container)) ||
                     (bm_has_word(TAGS_OF_LIBRARIES, tag.text) && !(library && bm_starts_with(tag.text, library)));
        tagged |= !stale && bm_equal(tag.text, library);
        changed |= stale;
        if (stale)
            continue;
        bm_text_append(&kept, "- ");
        bm_excerpt_append(item, &kept);
        bm_text_append(&kept, "\n");
    }
    if (library && !tagged)
        bm_text_format(&kept, "- %s\n", library);
    if (!changed && (!library || tagged))
        bm_excerpt_append(entry, out);
    else if (kept.length)
        bm_text_format(out, "tags:\n%s", kept.data);
    out->failed |= kept.failed;
    bm_text_free(&kept);
}

/* From `at` up to the next line that starts an entry. */
static bm_excerpt entry_at(const char *at, const char *end) {
    bm_excerpt entry = bm_excerpt_line(at, end);
    while (entry.end < end && !starts_entry(bm_excerpt_line(entry.end, end)))
        entry.end = bm_excerpt_line(entry.end, end).end;
    return entry;
}

/* The entry's key, which is empty for a comment; and in `value`, all that follows the colon. */
static word key_of(bm_excerpt entry, bm_excerpt *value) {
    const char *colon = starts_entry(entry) ? memchr(entry.start, ':', (size_t)(entry.end - entry.start)) : NULL;
    *value = (bm_excerpt){colon ? colon + 1 : entry.end, entry.end};
    return word_of((bm_excerpt){entry.start, colon ? colon : entry.start});
}

static bool is_other_library(const char *name) {
    for (int i = 0; i < BM_CONVENTION_COUNT; i++)
        if (bm_starts_with(name, BM_CONVENTIONS[i].framework))
            return true;
    return false;
}

static bool tells_of_quantization(bm_excerpt matter) {
    for (bm_excerpt entry = {0, matter.start}, value; entry.end != matter.end;) {
        entry = entry_at(entry.end, matter.end);
        if (bm_equal(key_of(entry, &value).text, "base_model_relation"))
            return bm_starts_with(word_of(value).text, "quantized");
    }
    return false;
}

/* The source's `base_model` is what the source was made from, and a hub would list this model under that one. That is
 * right only if the source is that model, quantized. */
static void append_entries(bm_excerpt matter, const bm_card_facts *facts, bm_text *out) {
    bool names_base = bm_is_hub_name(facts->base), has_tags = false;
    bool keeps_base = !names_base && tells_of_quantization(matter);
    for (bm_excerpt entry = {0, matter.start}; entry.end != matter.end;) {
        entry = entry_at(entry.end, matter.end);
        bm_excerpt value;
        word key = key_of(entry, &value);
        bool library = bm_equal(key.text, "library_name");
        bool replaced =
            (library && facts->library) || (!keeps_base && bm_has_word("base_model base_model_relation", key.text));
        has_tags |= bm_equal(key.text, "tags");
        if (bm_equal(key.text, "tags"))
            append_tags(entry, value, facts, out);
        else if (library && !facts->library && is_other_library(word_of(value).text))
            bm_text_append(out, "library_name: transformers\n");
        else if (!*key.text || !(replaced || bm_has_word(STALE_KEYS, key.text)))
            bm_excerpt_append(entry, out);
    }
    if (facts->library && !has_tags)
        bm_text_format(out, "tags:\n- %s\n", facts->library);
    if (facts->library)
        bm_text_format(out, "library_name: %s\n", facts->library);
    if (names_base)
        bm_text_format(out, "base_model: %s\n%s", facts->base,
                       facts->quantized ? "base_model_relation: quantized\n" : "");
}

/* Whether entries can be taken out and added line by line: each starts its line, and none that may go or change is an
 * anchor for another or refers to one. */
static bool is_editable(bm_excerpt matter) {
    for (bm_excerpt entry = {0, matter.start}, value; entry.end != matter.end;) {
        entry = entry_at(entry.end, matter.end);
        const word key = key_of(entry, &value);
        for (bm_excerpt line = {0, entry.start}; !starts_entry(entry) && line.end != entry.end;) {
            line = bm_excerpt_line(line.end, entry.end);
            if (!bm_excerpt_is_blank(line) && *bm_excerpt_trim(line, " \t").start != '#')
                return false;
        }
        value = bm_excerpt_trim(value, " \t");
        bool changes = bm_has_word(STALE_KEYS, key.text) || bm_has_word("tags library_name base_model", key.text);
        bool linked = bm_excerpt_begins(value, "&") || (bm_equal(key.text, "tags") && bm_excerpt_begins(value, "*"));
        if (starts_entry(entry) && (strchr("{}[?.", *entry.start) || (changes && linked)))
            return false;
    }
    return true;
}

/* JSON is YAML too. This gives each of its members a line. */
static bool unfold_json(bm_excerpt matter, bm_text *lines) {
    bm_error other;
    matter = bm_excerpt_trim(matter, " \t\r\n");
    bm_json *object = bm_excerpt_begins(matter, "{")
                          ? bm_json_parse(matter.start, (size_t)(matter.end - matter.start), "", &other)
                          : NULL;
    bool ok = object != NULL;
    for (bm_json_member m = bm_json_first(object); ok && m.key; m = bm_json_next(m)) {
        bm_json_write_string(m.key, lines);
        bm_text_append(lines, m.value ? ": " : ": null");
        ok = !m.value || bm_json_write(m.value, (bm_json_style){0}, lines, &other);
        bm_text_append(lines, "\n");
    }
    bm_json_free(object);
    return ok;
}

bool bm_front_matter_append(bm_excerpt matter, const bm_card_facts *facts, bm_text *out) {
    if (!matter.start && !facts->library && !bm_is_hub_name(facts->base))
        return true;
    bm_text lines = {0};
    if (!matter.start || unfold_json(matter, &lines))
        matter = (bm_excerpt){bm_text_string(&lines), bm_text_string(&lines) + lines.length};
    const bool editable = is_editable(matter);
    bm_text_append(out, "---\n");
    if (editable)
        append_entries(matter, facts, out);
    else
        bm_excerpt_append(matter, out);
    bm_text_append(out, "---\n\n");
    out->failed |= lines.failed;
    bm_text_free(&lines);
    return editable;
}
