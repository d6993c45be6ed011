#include "commands.h"

#include <string.h>

static bitmill_status inspect(bitmill_job *job, const cli_request *request) {
    return bitmill_inspect(job, request->models[0]);
}

static bitmill_status plan(bitmill_job *job, const cli_request *request) {
    return bitmill_plan(job, request->models[0], request->output);
}

static bitmill_status quantize(bitmill_job *job, const cli_request *request) {
    return bitmill_quantize(job, request->models[0], request->output);
}

static bitmill_status ladder(bitmill_job *job, const cli_request *request) {
    return bitmill_ladder(job, request->models[0], request->output);
}

static bitmill_status convert(bitmill_job *job, const cli_request *request) {
    return bitmill_convert(job, request->models[0], request->output);
}

static bitmill_status check(bitmill_job *job, const cli_request *request) {
    return bitmill_check(job, request->models[0], request->output);
}

static bitmill_status calibrate(bitmill_job *job, const cli_request *request) {
    return bitmill_calibrate(job, request->models[0], request->output);
}

static bitmill_status evaluate(bitmill_job *job, const cli_request *request) {
    return bitmill_evaluate(job, request->models, request->model_count);
}

static bitmill_status run(bitmill_job *job, const cli_request *request) {
    return bitmill_run(job, request->models[0]);
}

static const cli_command COMMANDS[] = {
    {
        .name = "inspect",
        .arguments = "MODEL|RECIPE",
        .summary = "Show what a model or a recipe is, holds and weighs",
        .details = "Reads only headers, so it takes moments at any size.",
        .examples = {{"See what a model is made of", "./model"}, {"Get the same for a script", "./model --json"}},
        .run = inspect,
    },
    {
        .name = "plan",
        .arguments = "MODEL [-o PLAN]",
        .summary = "Show what quantize would write, to the byte",
        .details = "Gives each module's scheme, the reason for it, and the exact size of the result. A saved plan is a "
                   "recipe: edit it, then hand it to quantize with --recipe.",
        .output = "PLAN",
        .output_help = "Save the plan as an editable recipe.",
        .examples = {{"Learn the size before spending the time", "./model --format awq"},
                     {"See what fits a size", "./model --format mlx --target-size 40GB"},
                     {"Save a plan to edit", "./model --format mlx --bits 3 -o plan.json"}},
        .run = plan,
    },
    {
        .name = "quantize",
        .arguments = "MODEL -o OUT",
        .summary = "Write a smaller checkpoint that a runtime loads",
        .details = "Streams the model through a fixed amount of memory into a whole folder: shards, index, config and "
                   "side files. Say what to write with --format, --runtime or --recipe.",
        .output = "OUT",
        .output_help = "The folder to write.",
        .needs_output = true,
        .examples = {{"Make a 4-bit model for MLX", "HuggingFaceTB/SmolLM2-135M-Instruct --format mlx -o out"},
                     {"Fit a Mac; leave room for the system and the KV cache",
                      "./model --format mlx --target-size 40GB -o out"},
                     {"Make NVFP4 weights for vLLM on two GPUs", "./model --runtime vllm --scheme nvfp4 --tp 2 -o out"},
                     {"Lose less quality, by calibrating on text", "./model --format gptq --text sample.txt -o out"},
                     {"Give the experts fewer bits than the rest",
                      "./model --format mlx --bits 6 --set expert=affine3-g64 -o out"},
                     {"Follow a saved plan, or another tool's config", "./model --recipe plan.json -o out"}},
        .run = quantize,
    },
    {
        .name = "ladder",
        .arguments = "MODEL -o OUT --sizes S,S,...",
        .summary = "Write several sizes, scored and ready to publish",
        .details =
            "Does what quantize does for each size, from one download, one calibration and one set of measurements "
            "and gradients. Scores them in one pass, puts the scores into their cards and one report, and prints "
            "the commands that upload them. If it is stopped, the same command goes on.",
        .output = "OUT",
        .output_help = "The folder in which each size gets its own.",
        .needs_output = true,
        .examples = {{"Make four widths for MLX", "./model --format mlx --sizes 3,4,6,8 --text sample.txt -o out"},
                     {"Make the best file of each size",
                      "./model --format mlx --sizes 24GB,48GB --text sample.txt -o out"},
                     {"Make presets of llama.cpp",
                      "./model --format gguf --sizes Q3_K_M,Q4_K_M --text sample.txt -o out"}},
        .run = ladder,
    },
    {
        .name = "convert",
        .arguments = "MODEL -o OUT --format FORMAT",
        .summary = "Repack a quantized checkpoint for another runtime",
        .details = "Keeps the codes wherever the format can hold them, decodes both sides to prove it, and labels each "
                   "tensor exact, rounded or requantized. To make a model smaller, use quantize.",
        .output = "OUT",
        .output_help = "The folder to write.",
        .needs_output = true,
        .examples = {{"Run a GPTQ download on a Mac", "./model --format mlx -o out"},
                     {"Decode any checkpoint to plain floats", "./model --format dense -o out"}},
        .run = convert,
    },
    {
        .name = "check",
        .arguments = "MODEL [--source MODEL] [--fix -o OUT]",
        .summary = "Audit anyone's quantized checkpoint, and mend it",
        .details =
            "Compares the tensors with the config as a runtime reads it, and reads every scale. Each finding gives "
            "the tensor, the consequence and the fix. Exits with 1 if it finds an error.",
        .output = "OUT",
        .output_help = "With --fix, the folder for the mended copy.",
        .examples = {{"See whether it will load before renting GPUs", "./model --runtime vllm --tp 8 --headers"},
                     {"Also measure each tensor against the original", "out --source ./model"},
                     {"Mend it, and restore what was lost", "out --source ./model --fix -o mended"}},
        .run = check,
    },
    {
        .name = "calibrate",
        .arguments = "MODEL -o STATS [--text FILE]",
        .summary = "Save what each matrix is fed, for better rounding",
        .details = "Runs the model over text, or over text that it writes itself, and saves statistics for quantize "
                   "--stats. One file serves every format and width.",
        .output = "STATS",
        .output_help = "The statistics file to write.",
        .needs_output = true,
        .examples = {{"Gather statistics on your own text", "./model --text sample.txt -o statistics.safetensors"},
                     {"Let the model write the text", "./model -o statistics.safetensors"}},
        .run = calibrate,
    },
    {
        .name = "eval",
        .arguments = "MODEL... [--source MODEL] --text FILE",
        .summary = "Measure perplexity, and the damage against a source",
        .details = "Runs each model a layer at a time, so it need not fit in memory. With --source it also gives KL "
                   "divergence, top-1 agreement and the error after each layer.",
        .several_models = true,
        .examples = {{"See what quantizing cost", "out --source ./model --text sample.txt"},
                     {"Compare two in one pass, in little memory",
                      "out3 out4 --source ./model --text sample.txt --memory 1GiB"},
                     {"Put the score into the model's card", "out --source ./model --text sample.txt --card"}},
        .run = evaluate,
    },
    {
        .name = "run",
        .arguments = "MODEL --prompt TEXT",
        .summary = "Continue a prompt, to see that a model talks sense",
        .details =
            "Writes the likeliest tokens, until the model's end token or --tokens. It is a smoke test, not a server.",
        .examples = {{"Try a quantized model", "out --prompt 'The capital of France is'"},
                     {"Ask an instruct model", "out --chat --prompt 'What is the capital of France?'"}},
        .run = run,
    },
};

const cli_command *cli_command_at(size_t index) {
    return index < sizeof COMMANDS / sizeof *COMMANDS ? &COMMANDS[index] : NULL;
}

const cli_command *cli_command_find(const char *name) {
    for (size_t i = 0; cli_command_at(i); i++)
        if (strcmp(COMMANDS[i].name, name) == 0)
            return &COMMANDS[i];
    return NULL;
}

static const struct {
    char letter;
    bitmill_option option;
} OWN_OPTIONS[CLI_OWN_OPTIONS] = {
    [CLI_OUTPUT] = {'o', {.name = "output", .value = "PATH", .help = "Where to write.", .commands = ""}},
    [CLI_JSON] = {0, {.name = "json", .help = "Print the result as one JSON object.", .commands = ""}},
    [CLI_QUIET] = {'q', {.name = "quiet", .help = "Print no progress and no notes.", .commands = ""}},
    [CLI_HELP] = {'h', {.name = "help", .help = "Show help, with examples.", .commands = ""}},
    [CLI_VERSION] = {0, {.name = "version", .help = "Show the version.", .commands = ""}},
};

const bitmill_option *cli_option_at(size_t index) {
    return index < CLI_OWN_OPTIONS ? &OWN_OPTIONS[index].option : bitmill_option_at(index - CLI_OWN_OPTIONS);
}

char cli_option_letter(size_t index) {
    return index < CLI_OWN_OPTIONS ? OWN_OPTIONS[index].letter : '\0';
}

bool cli_reads_option(const cli_command *command, size_t index) {
    if (index == CLI_OUTPUT)
        return command->output != NULL;
    const char *readers = cli_option_at(index)->commands;
    size_t length = strlen(command->name);
    for (const char *at = readers; (at = strstr(at, command->name)); at++)
        if ((at == readers || at[-1] == ' ') && (at[length] == ' ' || !at[length]))
            return true;
    return !*readers;
}

bool cli_option_is_common(size_t index) {
    return index != CLI_OUTPUT && !*cli_option_at(index)->commands;
}

bitmill_option cli_option_for(const cli_command *command, size_t index) {
    bitmill_option option = *cli_option_at(index);
    if (index == CLI_OUTPUT && command) {
        option.value = command->output;
        option.help = command->output_help;
    }
    return option;
}
