#include "store/file_kinds.h"

#include "base/pattern.h"
#include "store/manifests.h"
#include "store/store.h"

#include <ctype.h>
#include <stdio.h>

/* Each list holds globs in lower case, with spaces between. */

static const char LOADED[] =
    "tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v[0-9] tokenizer.tiktoken tiktoken.model "
    "vocab.json vocab.txt merges.txt special_tokens_map.json added_tokens.json spiece.model sentencepiece.bpe.model "
    "tekken.json chat_template.jinja chat_template.json generation_config.json preprocessor_config.json "
    "video_preprocessor_config.json processor_config.json audio_tokenizer_config.json modules.json "
    "config_sentence_transformers.json sentence_bert_config.json";

static const char PRIVATE[] =
    ".* *secret* *credential* *password* token token.* *[_-]token *[_-]token.* *api[_-]key* *[_-]key *[_-]key.* "
    "*[_-]keys.* *.env *.pem *.key id_rsa* id_ed25519* train train[._-]* trainer* training* *[_-]train[._-]* "
    "optimizer* scheduler.* scaler.pt rng_state* checkpoint-* global_step* wandb runs logs *.log *tfevents* "
    "*_results.json *.jsonl *.csv *.parquet *.arrow *.ipynb adapter_config.json *.safetensors.[!i]* *.partial *.bak "
    "*.orig *.old *.rej *.sw[op] *.tmp *~ __pycache__";

static const char ABOUT[] =
    "readme readme.* readme_*.md *licen[cs]e *licen[cs]e[!a-z]* *licen[cs]es *licen[cs]es[!a-z]* copying copying.* "
    "notice notice.* *notices.* *use[_-]policy* *usage[_-]policy* acceptable[_-]use* *terms[_-]of[_-]use* citation.*";

static const char COMPANIONS[] =
    "*tokenizer*.json *.model *.tiktoken *.spm *.bpe *.vocab bpe.codes dict.txt *vocab*.json *vocab*.txt tekken*.json "
    "normalizer.json *.jinja chat_template*.json *processor*.json generation_config*.json sentence_*_config.json "
    "router_config.json configuration.json voices.* modeling*.py configuration_*.py tokenization*.py processing_*.py "
    "image_processing_*.py video_processing_*.py feature_extraction_*.py *tool*parser*.py *reasoning*parser*.py "
    "__init__.py";

static const char WEIGHT_EXTENSIONS[] = "safetensors gguf ggml h5 msgpack onnx onnx_data ot tflite mlmodel ckpt nemo "
                                        "keras pdparams llamafile";

/* These hold weights, but also small things that a model needs, such as a table of voices. */
static const char AMBIGUOUS_EXTENSIONS[] = "bin pt pth npz pkl data";
static const char *const WEIGHT_WORDS[] = {"model", "weights", "consolidated", "checkpoint", "optimizer", NULL};

typedef struct segment {
    char text[256];
} segment;

/* The start of `text` up to `end`, in lower case. */
static segment take(const char **text, char end) {
    segment taken = {{0}};
    for (size_t length = 0; **text && **text != end; ++*text)
        if (length + 1 < sizeof taken.text)
            taken.text[length++] = (char)tolower((unsigned char)**text);
    *text += **text != '\0';
    return taken;
}

static bool fits_any(const char *globs, const char *name) {
    while (*globs)
        if (bm_glob_match(take(&globs, ' ').text, name))
            return true;
    return false;
}

bool bm_is_hidden(const char *name) {
    return *name == '.' || strstr(name, "/.");
}

bool bm_is_manifest_file(const char *name) {
    for (const bm_manifest_file *file = BM_MANIFEST_FILES; file->name; file++)
        if (bm_equal(name, file->name))
            return true;
    return bm_equal(name, "config.json") || bm_glob_match("*.safetensors.index.json", name) ||
           bm_glob_match("*model.*.index.json", name);
}

bool bm_is_checkpoint_file(const char *name) {
    const char *extension = bm_after_last(name, '.');
    return bm_is_manifest_file(name) || bm_has_word(WEIGHT_EXTENSIONS, extension) ||
           (bm_has_word(AMBIGUOUS_EXTENSIONS, extension) && bm_contains_any(name, WEIGHT_WORDS));
}

bool bm_is_output_weights(const char *name) {
    return fits_any("model.safetensors model-[0-9]*-of-[0-9]*.safetensors unloaded.safetensors weights.bin", name);
}

bm_file_kind bm_file_kind_of(const char *name) {
    segment last = take(&name, '/');
    for (; *name; last = take(&name, '/'))
        if (fits_any(PRIVATE, last.text))
            return BM_FILE_PRIVATE;
    return fits_any(LOADED, last.text)        ? BM_FILE_LOADED
           : fits_any(PRIVATE, last.text)     ? BM_FILE_PRIVATE
           : bm_is_checkpoint_file(last.text) ? BM_FILE_CHECKPOINT
           : fits_any(ABOUT, last.text)       ? BM_FILE_ABOUT
           : fits_any(COMPANIONS, last.text)  ? BM_FILE_COMPANION
                                              : BM_FILE_UNKNOWN;
}
