#include "report/loading.h"

#include "base/sizes.h"
#include "plan/steps.h"
#include "source/purpose.h"

typedef struct loader {
    const char *runtime;
    const char *before, *after; /* the path */
    const char *ranks;          /* the option for tensor parallelism, or NULL */
    bool only_generates;        /* the command has no use for a classifier or an embedder */
    enum { FOLDER, FIRST_FILE, INDEX } takes;
} loader;

static const loader LOADERS[] = {
    {"vllm", "vllm serve ", "", "--tensor-parallel-size", false, FOLDER},
    {"sglang", "python -m sglang.launch_server --model-path ", "", "--tp-size", false, FOLDER},
    {"transformers", "transformers chat ", "", NULL, true, FOLDER},
    {"mlx", "mlx_lm.generate --model ", " --prompt Hello", NULL, true, FOLDER},
    {"mlx-vlm", "mlx_vlm.generate --model ", " --prompt Hello", NULL, true, FOLDER},
    {"llama.cpp", "llama-cli -m ", "", NULL, true, FIRST_FILE},
    {"ollama", "ollama create my-model -f ", "", NULL, true, INDEX}};

/* Plain floats are every runtime's, and transformers is the one that defines them. */
static const loader *loader_of(const bm_plan *plan) {
    const bm_runtime *runtime = bm_plan_runtime(plan);
    const char *name = runtime                                 ? bm_runtime_name(runtime)
                       : plan->format == bm_format_of_floats() ? "transformers"
                                                               : NULL;
    for (size_t i = 0; i < BM_COUNT(LOADERS); i++)
        if (bm_equal(LOADERS[i].runtime, name))
            return &LOADERS[i];
    return NULL;
}

static bool append_doubt(const bm_plan *plan, const loader *target, bm_text *out) {
    const bm_family *family = plan->source->family;
    const bm_convention *convention = bm_convention_find(target->runtime);
    const bm_runtime *runtime = bm_plan_tower_runtime(plan);
    const bm_naming *naming =
        convention && convention->has_loaders && !runtime ? bm_family_naming(family, convention) : NULL;
    size_t before = out->length;
    if ((!family->known || family->wrapped) && !plan->source->as_stored)
        bm_text_append(out, "Loading is unverified: this model's family is new to bitmill");
    else if ((runtime && !bm_tower_runtime(plan->format, family, plan->source->config)) ||
             bm_targets_flag(&family->targets, target->runtime, "unverified"))
        bm_text_format(out, "Loading is unverified: no test has loaded this type of model in %s", target->runtime);
    else if (naming && !naming->loader)
        bm_text_format(out, "Loading is unverified: no %s loader is known for this type of model", convention->library);
    else if (naming && !bm_equal(naming->loader, convention->runtime))
        bm_text_format(out, "%s alone does not load this family; %s does", convention->runtime, naming->loader);
    else if (target->only_generates && bm_source_purpose(plan->source) != BM_PREDICTS_TOKENS)
        bm_text_append(out, "It writes no text, so load it as you would the base model");
    return out->length > before;
}

/* These size their cache as they start, and by default for all that the model can take. */
static void append_context(const bm_plan *plan, const loader *target, bm_text *out) {
    static const char *const OPTIONS[][2] = {
        {"vllm", "--max-model-len"}, {"sglang", "--context-length"}, {"llama.cpp", "-c"}};
    for (size_t i = 0; plan->options->context && i < BM_COUNT(OPTIONS); i++)
        if (bm_equal(OPTIONS[i][0], target->runtime))
            bm_text_format(out, " %s %lld", OPTIONS[i][1], (long long)plan->options->context);
}

bool bm_describe_loading(const bm_plan *plan, const char *folder, bm_text *out) {
    const loader *target = loader_of(plan);
    const bm_runtime *usual = bm_format_runtime(plan->format);
    if (!target && usual)
        bm_text_format(out, "Loading is unverified: %s has no such model", bm_runtime_release(usual));
    else if (!target)
        bm_text_append(out, "No stock runtime loads this format. `bitmill convert` turns it into one that they do");
    if (!target || append_doubt(plan, target, out))
        return false;
    bm_text_append(out, target->before);
    bm_text path = {0};
    const char *lone = plan->options->lone_file;
    bm_text_append_bytes(&path, folder, lone ? (size_t)(bm_after_last(folder, '/') - folder) : strlen(folder));
    if (lone)
        bm_text_append(&path, target->takes == INDEX ? bm_name_of("%s.%s", lone, plan->format->container->index).text
                                                     : plan->files.items->name);
    else if (target->takes != FOLDER)
        bm_text_format(&path, "%s%s", bm_ends_with(folder, "/") ? "" : "/",
                       target->takes == INDEX ? plan->format->container->index : plan->files.items->name);
    bm_text_append_quoted_path(out, bm_text_string(&path));
    out->failed |= path.failed;
    bm_text_free(&path);
    bm_text_append(out, target->after);
    append_context(plan, target, out);
    if (plan->options->ranks > 1 && target->ranks)
        bm_text_format(out, " %s %d", target->ranks, plan->options->ranks);
    return true;
}

bool bm_loads_from_hub(const bm_plan *plan) {
    const loader *target = loader_of(plan);
    return target && target->takes == FOLDER;
}
