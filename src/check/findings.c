#include "check/findings.h"

#include <stdarg.h>
#include <stdio.h>

#define NEW_CONFIG "check --fix writes the config anew from the tensors"
#define REQUANTIZE "quantize again from the source"
#define SCORE "bitmill eval --source tells which"
#define NOISE "the model loads, and its output is noise"
#define LOADER_STOPS "the loader allocates a tensor of another shape and stops, or skips the scales in silence"

static const struct {
    const char *kind, *consequence, *fix;
} FAULTS[BM_FAULT_COUNT] = {
    [BM_UNDECODABLE] = {"C1", "loaders stop, or use the codes without their scales", REQUANTIZE},
    [BM_UNDECLARED] = {"C1", "loaders take the codes for weights, or stop", NEW_CONFIG},
    [BM_FOREIGN_LAYOUT] = {"C1", "loaders stop, or skip the scales and produce noise",
                           "convert the checkpoint to one format that can declare the mix"},
    [BM_OTHER_SCHEME] = {"C1", LOADER_STOPS, NEW_CONFIG},
    [BM_COPIES_DIFFER] = {"C1", "runtimes read different copies, so some load it wrongly", NEW_CONFIG},
    [BM_STRAY_FIELD] = {"C1", "runtimes that use that parser refuse the config", "remove the field; or " NEW_CONFIG},
    [BM_WRONG_WIDTH] = {"C1", "the loader stops on the shape",
                        "correct bits and group_size in config.json: the tensors fix only their product"},
    [BM_WRONG_SHAPE_RECORD] = {"C1", "loaders unpack a matrix of the wrong shape", REQUANTIZE},
    [BM_UNDECLARED_ORDER] = {"C1", "kernels that trust the config ignore g_idx, and give columns the wrong scales",
                             "set \"desc_act\" to true and \"static_groups\" to false in every copy of the config"},
    [BM_FLOAT_NOT_EXCLUDED] = {"C2", "the loader expects packed tensors and stops", NEW_CONFIG},
    [BM_PACKED_EXCLUDED] = {"C2", "the loader expects a float weight and stops, or ignores the scales", NEW_CONFIG},
    [BM_TARGETS_MISLEAD] = {"C2", LOADER_STOPS, NEW_CONFIG},
    [BM_IDLE_ENTRY] = {"C2", "none, unless it is a misspelling", "remove it, or correct its name"},
    [BM_DRAFT_BY_PARTS] = {"C2", "none in SGLang 1.0; earlier releases are reported to leave it unloaded",
                           "add the fused name to \"ignore\""},
    [BM_OVERRIDE_WRONG] = {"C3", "mlx-lm up to 0.31 and mlx-vlm stop on a shape or an unexpected tensor", NEW_CONFIG},
    [BM_UNREAD_COPY_DIFFERS] = {"C3", "tools that read the second copy get it wrong", NEW_CONFIG},
    [BM_ROPE_UNREAD] = {"C3", "the loader stops, or takes its own default and places tokens wrongly without a word",
                        "check --fix adds the key"},
    [BM_EXPERT_NAMES] = {"C4", "the loader stops, or skips them in silence and runs on uninitialised weights",
                         "convert the checkpoint, which writes experts under the runtime's names"},
    [BM_UNIT_SCHEMES] = {"F1", "vLLM and SGLang join them into one product, and stop",
                         "quantize again with one scheme for the set: the widest loses nothing"},
    [BM_UNIT_TENSOR_SCALES] = {"F2", "vLLM applies one of the scales to all: output stays fluent, but is wrong",
                               "check --fix gives the set one scale and rounds the block scales again"},
    [BM_UNIT_INPUT_SCALES] = {"F2", "runtimes use one of them for the whole set", "calibrate the set together"},
    [BM_NO_INPUT_SCALE] = {"V1", "tokens that are routed to the expert become NaN, so only some prompts fail",
                           "calibrate again, or let check --fix take the widest range among its siblings"},
    [BM_NO_EXPERT] = {"V1", "vLLM leaves the slot uninitialised without a word", REQUANTIZE},
    [BM_BAD_SCALE] = {"V2", "it reaches the logits: one token repeats, or the server stops", REQUANTIZE},
    [BM_BAD_WEIGHT] = {"V2", "it reaches the logits: one token repeats, or the server stops",
                       REQUANTIZE "; check --fix --source restores a tensor that is not quantized"},
    [BM_INFINITE_PARAMETER] = {"V2", "none in a mask or a bound; anywhere else it reaches the logits",
                               "compare it with the source's"},
    [BM_ALL_SCALES_ZERO] = {"V2", "unless the matrix was pruned, its weights are lost",
                            "fetch the file again, or compare with --source"},
    [BM_ABSURD_WEIGHTS] = {"V2", NOISE, REQUANTIZE ": a scale was probably stored as its reciprocal"},
    [BM_ABSURD_INPUT_SCALE] = {"V2", "activations are rounded to zero, or clipped",
                               "calibrate again: the scale was probably stored as its reciprocal"},
    [BM_BLANK_MATRIX] = {"V2", "unless the matrix was pruned, its weights are lost",
                         "fetch the file again, or compare with --source"},
    [BM_FLUSHED_SCALES] = {"V2", "those blocks, which are tiny beside their matrix, count as zeros there",
                           "none is needed while they are few"},
    [BM_BAD_GROUP_INDEX] = {"V2", "kernels read scales outside the tensor", REQUANTIZE},
    [BM_ERASED_GROUP] = {"V2", "those weights are lost", REQUANTIZE},
    [BM_ZEROS_OFF_BY_ONE] = {"V3", "kernels that read zero points shift every weight by a step, and emit noise",
                             "check --fix makes label and values agree (for asymmetric weights, with --source)"},
    [BM_ZEROS_NOT_MIDDLE] = {"V3", "symmetric kernels ignore the zero points, and others use them",
                             "set \"sym\" to false if the weights are asymmetric; otherwise " REQUANTIZE},
    [BM_PACKED_ROUTER] = {"S1", "many models' loaders stop on it; elsewhere rounding changes which experts are chosen",
                          "quantize again with --set router=keep --set gate=keep: they are tiny"},
    [BM_NARROW_END] = {"S1", "it costs more quality for its bytes than other matrices",
                       "give it 6 or 8 bits with --set embedding=... or --set head=..."},
    [BM_PART_MISSING] = {"T1", "the loader stops, or the loss shows only when that part is first used",
                         "check --fix --source restores it; or remove it from config.json"},
    [BM_NO_MTP] = {"T1", "the model loads, and speculative decoding with its MTP layer does not",
                   "check --fix --source restores it; or set the count to 0 in config.json"},
    [BM_TENSOR_LOST] = {"T1", "the loader stops, or the loss shows only when that part is first used",
                        "check --fix --source restores it"},
    [BM_NORMS_TRAINED] = {"T1", "none if they were trained, as by --effort high; otherwise it is another model", SCORE},
    [BM_TENSOR_ALTERED] = {"T1", "unless it was smoothed or tuned on purpose, the model is not what it claims",
                           "check --fix --source restores it, if only a few differ"},
    [BM_CONFIG_DRIFT] = {"T2",
                         "unless it was changed on purpose, the model computes or stops otherwise than its source",
                         "check --fix --source puts back lost keys, and settings of the arithmetic"},
    [BM_TYPE_CHANGED] = {"T2", "precision or range is lost: in F16, activations may overflow",
                         "quantize again, with the source's types"},
    [BM_WRONG_SHAPE] = {"T3", "loaders stop on the shape",
                        "correct config.json, or fetch the one that belongs to these weights"},
    [BM_STRAY_TENSOR] = {"T3", "vLLM and mlx-lm stop; transformers passes over it, and may compute another model",
                         "correct config.json if the model needs the tensor; otherwise convert with --drop"},
    [BM_FOREIGN_PREFIX] = {"T3", "loaders stop, or start with random weights",
                           "rename the tensors, or quantize again from the source"},
    [BM_BAD_GROUP] = {"G1", "most kernels refuse it", "quantize again with a group size that divides the width"},
    [BM_CANNOT_CUT] = {"G1", "the server refuses to start",
                       "use a --tp that works, expert parallelism, or a smaller group size"},
    [BM_NO_KERNEL] = {"G2", "the runtime refuses the checkpoint, or misreads it",
                      "convert it, or quantize again with --runtime, which names a plan that loads"},
    [BM_STALE_CONFIG] = {"X1", "loaders expect codes and scales, and stop or cast the weights", NEW_CONFIG},
    [BM_SOURCE_MISREAD] = {"X1", NOISE, "quantize again: the source's scales were probably skipped or inverted"},
    [BM_CONVENTION_LOST] = {"X2", NOISE, "convert again from the original: a scale, an order or an offset was lost"},
    [BM_MOVED_FAR] = {"X2", "none if it was tuned to cancel earlier errors; otherwise the model is damaged", SCORE},
    [BM_NORMS_SHIFTED] = {"X3", NOISE, "convert again, changing the norms and the convolutions together, once"},
    [BM_MTP_SHIFTS_NORMS] = {"X3", "mlx-lm up to 0.31 then adds 1 to the norms a second time, and emits noise",
                             "move the MTP tensors out of model*.safetensors"},
    [BM_FILE_MISSING] = {"P1", "loaders stop, or start with weights missing", "fetch or copy the file again"},
    [BM_FILE_UNFINISHED] = {"P1", "the model loads, and the weights that are not yet there are zeros",
                            "finish the download, or fetch the file again"},
    [BM_NAMED_FILE_MISSING] = {"P1", "loaders that follow the config stop, or run without that part",
                               "fetch the file, or remove its key from config.json"},
    [BM_INDEX_WRONG] = {"P1", "loaders that follow the index and those that read every file get different models",
                        "check --fix writes the shards and their index anew"},
    [BM_SIDE_FILE_LOST] = {"P2", "servers cannot start, or tokenize or format chats wrongly",
                           "check --fix --source copies the source's"},
    [BM_SIDE_FILE_CHANGED] = {"P2", "none, if a tool only saved it again", "check --fix --source copies the source's"},
    [BM_TOKENIZER_CUTS] = {"P2", "inputs are cut or padded to the length that was used for calibration",
                           "set it to null in tokenizer.json, or let check --fix --source copy the source's"},
    [BM_TEMPLATES_DIFFER] = {"P2", "chats are formatted differently by different servers", "keep only one"},
};

static const char *const SEVERITIES[BM_SEVERITY_COUNT] = {"error", "warning", "note"};

const char *bm_fault_kind(bm_fault_id fault) {
    return FAULTS[fault].kind;
}

void bm_report(bm_findings *findings, bm_fault_id fault, bm_severity severity, const char *tensor, const char *format,
               ...) {
    bm_finding *finding = &findings->found[fault][severity];
    if (finding->count < BM_NAMED_TENSORS)
        bm_text_append(&finding->tensors[finding->count], tensor);
    if (finding->count++)
        return;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    bm_text_append(&finding->message, message);
}

void bm_report_skipped(bm_findings *findings, const char *check, const char *reason) {
    if (!findings->skipped)
        findings->skipped = bm_json_new_array();
    bm_json *row = bm_json_append(findings->skipped, bm_json_new_object());
    bm_json_put_string(row, "check", check);
    bm_json_put_string(row, "reason", reason);
}

int bm_findings_count(const bm_findings *findings, bm_severity severity) {
    int count = 0;
    for (int fault = 0; fault < BM_FAULT_COUNT; fault++)
        count += findings->found[fault][severity].count > 0;
    return count;
}

/* A lost shard shows as many faults, none of which a repair should paper over. */
static const char *fix_for(const bm_findings *findings, int fault) {
    bool follows = fault == BM_PART_MISSING || fault == BM_NO_MTP || fault == BM_TENSOR_LOST || fault == BM_NO_EXPERT ||
                   fault == BM_INDEX_WRONG;
    if (follows && findings->found[BM_FILE_MISSING][BM_ERROR].count)
        return "first fetch the file that is missing or short, since this may only follow from that";
    if (findings->header_only && bm_is_header_fault((bm_fault_id)fault))
        return fault == BM_NO_KERNEL ? "check --fix widens it" : "check --fix --source writes the source's";
    return findings->header_only && strstr(FAULTS[fault].fix, "--fix") ? REQUANTIZE : FAULTS[fault].fix;
}

static bool write_finding(const bm_findings *findings, int fault, int severity, bm_json *row, bm_error *err) {
    const bm_finding *finding = &findings->found[fault][severity];
    bm_json_put_string(row, "kind", FAULTS[fault].kind);
    bm_json_put_string(row, "severity", SEVERITIES[severity]);
    bm_json_put_string(row, "tensor", bm_text_string(&finding->tensors[0]));
    bm_json_put_integer(row, "count", finding->count);
    bm_json_put_string(row, "message", bm_text_string(&finding->message));
    bm_json_put_string(row, "consequence", FAULTS[fault].consequence);
    bm_json_put_string(row, "fix", fix_for(findings, fault));
    bm_json *tensors = bm_json_put(row, "tensors", bm_json_new_array());
    for (int i = 0; i < BM_NAMED_TENSORS && finding->tensors[i].length; i++)
        bm_json_append(tensors, bm_json_new_string(finding->tensors[i].data));
    return bm_text_check(&finding->message, err) && bm_text_check(&finding->tensors[0], err);
}

bool bm_findings_write(const bm_findings *findings, bm_json *result, bm_error *err) {
    bm_json *list = bm_json_put(result, "findings", bm_json_new_array());
    for (int severity = 0; severity < BM_SEVERITY_COUNT; severity++) {
        for (int fault = 0; fault < BM_FAULT_COUNT; fault++) {
            if (findings->found[fault][severity].count &&
                !write_finding(findings, fault, severity, bm_json_append(list, bm_json_new_object()), err))
                return false;
        }
    }
    bm_json_put_integer(result, "errors", bm_findings_count(findings, BM_ERROR));
    bm_json_put(result, "skipped", findings->skipped ? bm_json_copy(findings->skipped) : bm_json_new_array());
    return bm_json_check(result, err);
}

void bm_findings_free(bm_findings *findings) {
    for (int fault = 0; fault < BM_FAULT_COUNT; fault++) {
        for (int severity = 0; severity < BM_SEVERITY_COUNT; severity++) {
            bm_finding *finding = &findings->found[fault][severity];
            bm_text_free(&finding->message);
            for (int i = 0; i < BM_NAMED_TENSORS; i++)
                bm_text_free(&finding->tensors[i]);
        }
    }
    bm_json_free(findings->skipped);
    *findings = (bm_findings){0};
}
