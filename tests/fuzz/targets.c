/* What is done with the files of an input, and what must hold whatever they are. */
#include "base/unicode.h"
#include "calls.h"
#include "engine/network.h"
#include "fuzz.h"
#include "measure/statistics.h"
#include "output/journal.h"
#include "source/source.h"
#include "text/characters.h"
#include "text/chat.h"
#include "text/corpus.h"
#include "text/jinja/jinja.h"

#include <math.h>

bool verbose;

static bool is_safe_on_a_terminal(const char *text) {
    for (; *text; text++)
        if ((unsigned char)*text < ' ' && *text != '\n' && *text != '\t')
            return false;
    return true;
}

static void run_words(const char *line) {
    char copy[256], *words[16];
    int count = 0;
    snprintf(copy, sizeof copy, "%s threads=1 memory=256MiB", line);
    for (char *rest = copy; rest;)
        words[count++] = strsep(&rest, " ");
    bitmill_job *job = bitmill_job_new();
    bitmill_status status = call_words(job, words, count);
    const char *error = bitmill_job_error(job), *result = bitmill_job_result(job);
    if (verbose)
        fprintf(stderr, "%s: %d %s\n", line, status, error);
    bm_error err;
    bm_json *json = bm_json_parse(result, strlen(result), "the result", &err);
    REQUIRE(json);
    REQUIRE((status == BITMILL_OK || status == BITMILL_UNSOUND) == !*error);
    REQUIRE(is_safe_on_a_terminal(error) && is_safe_on_a_terminal(bitmill_job_summary(job)));
    bm_json_free(json);
    bitmill_job_free(job);
}

void run_job(const fuzz_job *job) {
    if (job->run)
        job->run();
    else
        run_words(job->words);
}

/* ---- Parsers alone ---- */

static void read_store(bool tolerant) {
    bm_error err;
    bm_store *store = bm_store_open_with("./in", (bm_store_options){.tolerant = tolerant}, NULL, &err);
    if (!store)
        return;
    for (size_t i = 0; i < store->tensors.count; i++) {
        const bm_tensor *tensor = &store->tensors.items[i];
        char last = 0;
        REQUIRE(bm_store_find(store, tensor->name) == tensor);
        REQUIRE(tensor->bytes * 8 == bm_tensor_elements(tensor) * bm_dtype_bits(tensor->dtype));
        REQUIRE(!tensor->bytes || bm_store_read(store, tensor, tensor->bytes - 1, &last, 1, &err));
    }
    bm_names side_files = {0};
    bm_store_side_files(store, &store->arena, &side_files, &err);
    for (size_t i = 0; i < side_files.count; i++)
        REQUIRE(bm_path_is_contained(side_files.items[i]));
    free(side_files.items);
    bm_store_close(store);
}

static void read_store_strictly(void) {
    read_store(false);
}

static void read_store_tolerantly(void) {
    read_store(true);
}

static void build_network(void) {
    bm_error err;
    bm_source *source = bm_source_open("./in", NULL, NULL, &err);
    bm_network_free(source ? bm_network_build(source, &err) : NULL);
    bm_source_close(source);
}

static void encode_and_decode(bm_tokenizer *tokenizer, const bm_text *text) {
    bm_error err;
    bm_tokens tokens = {0};
    bm_text decoded = {0};
    bm_tokenizer_encode(tokenizer, bm_text_string(text), text->length, &tokens, &err);
    for (size_t i = 0; i < tokens.count; i++)
        REQUIRE(tokens.items[i] >= 0 && tokens.items[i] < bm_tokenizer_size(tokenizer));
    for (int32_t id = -1; id < 12; id++)
        REQUIRE(bm_tokenizer_is_special(tokenizer, id) || bm_tokens_append(&tokens, id, &err));
    if (bm_tokenizer_decode(tokenizer, tokens.items, tokens.count, &decoded, &err))
        REQUIRE(bm_is_utf8(bm_span_of(&decoded)));
    bm_text_free(&decoded);
    free(tokens.items);
}

static bm_store store_of_side_files(void) {
    return (bm_store){.path = "./in", .folder = "./in", .place = {.label = "./in", .folder = "./in"}};
}

static void read_tokenizer(void) {
    bm_error err;
    bm_text text = {0};
    const bm_store store = store_of_side_files();
    bm_tokenizer *tokenizer = bm_tokenizer_load(&store, &err);
    if (tokenizer && bm_read_file("in/text", BM_MIB, &text, &err))
        encode_and_decode(tokenizer, &text);
    bm_text_free(&text);
    bm_tokenizer_free(tokenizer);
}

static void read_corpus(void) {
    enum { VOCABULARY = 400 };
    bm_error err;
    bm_corpus corpus;
    const bm_store store = store_of_side_files();
    if (!bm_corpus_read(&corpus, &(bm_corpus_request){"in/text", .memory = 64 * BM_MIB}, &store, VOCABULARY, &err))
        return;
    for (size_t i = 0; i < corpus.tokens.count; i++)
        REQUIRE(corpus.tokens.items[i] >= 0 && corpus.tokens.items[i] < VOCABULARY);
    bm_corpus_free(&corpus);
}

/* Whatever a template does, its output is UTF-8 and within the limit. */
static void render_template(void) {
    bm_error err;
    bm_text source = {0}, text = {0};
    bm_json *variables = bm_json_load("in/variables.json", &err);
    bm_jinja *jinja = variables && bm_read_text("in/chat_template.jinja", BM_MIB, &source, &err)
                          ? bm_jinja_parse(bm_span_of(&source), &err)
                          : NULL;
    if (jinja && bm_jinja_render(jinja, variables, &BM_FIXED_DAY, 16 * BM_MIB, &text, &err))
        REQUIRE(text.length <= BM_JINJA_MOST_OUTPUT && bm_valid_utf8_length(bm_span_of(&text)) == text.length);
    bm_jinja_free(jinja);
    bm_json_free(variables);
    bm_text_free(&source);
    bm_text_free(&text);
}

static void query_statistics(const bm_statistics *statistics, const bm_module *module) {
    bm_error err;
    float keys = 0, values = 0, *importance = bm_allocate(module->cols, sizeof(float), &err);
    REQUIRE(importance && bm_statistics_importance(statistics, module, module->expert, importance, &err));
    for (int64_t column = 0; column < module->cols; column++)
        REQUIRE(importance[column] >= 0 && isfinite(importance[column]));
    REQUIRE(isfinite(bm_statistics_input_peak(statistics, module)));
    REQUIRE(!bm_statistics_cache_peaks(statistics, module->layer, &keys, &values) || (keys > 0 && isfinite(values)));
    free(importance);
}

static void read_statistics(void) {
    static bm_source *source;
    bm_error err;
    REQUIRE(source || (source = bm_source_open("./mixtral", NULL, NULL, &err)));
    bm_statistics *statistics = bm_statistics_open("./in/statistics.safetensors", source, NULL, &err);
    for (size_t i = 0; statistics && i < source->weights.count; i++)
        if (source->weights.items[i].module.is_matrix)
            query_statistics(statistics, &source->weights.items[i].module);
    bm_statistics_close(statistics);
}

static void read_journal(void) {
    bm_error err;
    bm_file file = {0};
    bm_journal_header header;
    bm_progress_record record;
    if (bm_file_open(&file, "in/" BM_UNFINISHED_FILE, &err) && bm_journal_read_header(&file, &header, &err)) {
        REQUIRE(header.parts >= 0 && header.parts <= BM_MOST_PARTS);
        for (int part = 0; part < bm_min(header.parts, 8); part++)
            REQUIRE(bm_journal_read(&file, &header, part, &record, &err));
    }
    bm_file_close(&file);
}

/* ---- The targets ---- */

#define HEADERS(line) \
    { .words = (line) }
#define WEIGHTS(line) \
    { .words = (line), .reads_weights = true }
#define ALONE(parser) \
    { .run = (parser) }

static const fuzz_job SAFETENSORS[] = {ALONE(read_store_strictly), ALONE(read_store_tolerantly)};

static const fuzz_job GGUF[] = {
    ALONE(read_store_strictly),
    ALONE(read_store_tolerantly),
    HEADERS("inspect ./in"),
    HEADERS("check ./in headers=true"),
    HEADERS("check ./in headers=true source=./llama"),
    WEIGHTS("check ./in"),
    WEIGHTS("eval ./in text=./ids.jsonl windows=1 window=6"),
    WEIGHTS("run ./in prompt=ab tokens=1"),
    HEADERS("plan ./llama recipe=./in format=mlx"),
    HEADERS("plan ./in recipe=./in"),
    HEADERS("plan ./in runtime=ollama target-bpw=6"),
    WEIGHTS("quantize ./in ./out format=gguf scheme=q8_0"),
    WEIGHTS("convert ./in ./out format=mlx allow-loss=true"),
    WEIGHTS("check ./in ./out fix=true"),
};

/* A quantized model: its config, its manifests and its tensors. */
static const fuzz_job MANIFEST[] = {
    HEADERS("inspect ./in"),
    HEADERS("check ./in headers=true"),
    HEADERS("check ./in headers=true runtime=vllm tp=2"),
    HEADERS("check ./in headers=true source=./llama runtime=transformers"),
    HEADERS("plan ./llama recipe=./in"),
    HEADERS("plan ./in format=compressed-tensors scheme=keep"),
    HEADERS("plan ./in ./out recipe=./in"),
    WEIGHTS("check ./in ./out fix=true"),
    WEIGHTS("convert ./in ./out format=mlx allow-loss=true"),
    WEIGHTS("convert ./in ./out format=compressed-tensors"),
    WEIGHTS("quantize ./in ./out format=dense"),
};

/* A manifest alone, a saved plan, or measurements. */
static const fuzz_job RECIPE[] = {
    HEADERS("inspect ./in/recipe.json"),
    HEADERS("plan ./llama recipe=./in/recipe.json"),
    HEADERS("plan ./llama ./out recipe=./in/recipe.json"),
    HEADERS("plan ./mixtral recipe=./in/recipe.json"),
    HEADERS("plan ./mixtral ./out recipe=./in/recipe.json set=attention=keep"),
    HEADERS("plan ./mixtral recipe=./in/recipe.json format=mlx"),
    HEADERS("plan ./llama recipe=./in/recipe.json runtime=vllm tp=2"),
    HEADERS("plan ./llama measurements=./in/recipe.json format=mlx target-bpw=5"),
};

/* A model in floats: its config, its family file and its tensors' names and shapes. */
static const fuzz_job CONFIG[] = {
    HEADERS("inspect ./in family=./in/family.json"),
    HEADERS("check ./in headers=true"),
    HEADERS("plan ./in format=mlx family=./in/family.json"),
    HEADERS("plan ./in format=mlx target-bpw=5"),
    HEADERS("plan ./in allocator=optiq"),
    HEADERS("plan ./in ./out format=gptq family=./in/family.json"),
    HEADERS("plan ./in runtime=vllm scheme=nvfp4 tp=2 kv-cache=fp8"),
    HEADERS("plan ./in format=modelopt report=./out"),
    WEIGHTS("quantize ./in ./out format=mlx group-size=32 family=./in/family.json"),
    WEIGHTS("quantize ./in ./out format=autoround dtype=f16"),
    WEIGHTS("eval ./in text=./ids.jsonl windows=1 window=6"),
    ALONE(build_network),
};

static const fuzz_job TOKENIZER[] = {ALONE(read_tokenizer), ALONE(read_tokenizer), ALONE(read_corpus)};

static const fuzz_job TEMPLATE[] = {ALONE(render_template), ALONE(render_template), ALONE(read_corpus)};

#define QUANTIZE_WITH_STATISTICS "quantize ./mixtral ./out stats=./in/statistics.safetensors "
static const fuzz_job STATISTICS[] = {
    ALONE(read_statistics),
    ALONE(read_statistics),
    ALONE(read_statistics),
    ALONE(read_statistics),
    ALONE(read_statistics),
    WEIGHTS(QUANTIZE_WITH_STATISTICS "format=modelopt scheme=fp8 kv-cache=fp8"),
    WEIGHTS(QUANTIZE_WITH_STATISTICS "format=compressed-tensors scheme=keep set=*.o_proj=nvfp4-a4 set=*.w2=int4-g32"),
};

/* ./in is an unfinished output of one of these jobs: see seeds.py. */
static const fuzz_job JOURNAL[] = {
    ALONE(read_journal),
    WEIGHTS("quantize ./llama ./in format=gptq"),
    WEIGHTS("quantize ./llama ./in format=gptq part=2/3"),
    WEIGHTS("quantize ./llama ./in format=gptq part=1/3 force=true"),
    WEIGHTS("convert ./gptq ./in format=mlx part=1/2"),
};

#define TARGET(name, jobs) \
    { name, jobs, BM_COUNT(jobs) }

const fuzz_target *find_target(const char *name) {
    static const fuzz_target TARGETS[] = {
        TARGET("safetensors", SAFETENSORS), TARGET("manifest", MANIFEST),   TARGET("recipe", RECIPE),
        TARGET("config", CONFIG),           TARGET("tokenizer", TOKENIZER), TARGET("statistics", STATISTICS),
        TARGET("journal", JOURNAL),         TARGET("template", TEMPLATE),   TARGET("gguf", GGUF),
    };
    for (size_t i = 0; i < BM_COUNT(TARGETS); i++)
        if (bm_equal(name, TARGETS[i].name))
            return &TARGETS[i];
    return NULL;
}
