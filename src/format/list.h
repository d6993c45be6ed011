/* Every format and dialect. The declarations, the tables and the help for --format are all made from these lists. */
#pragma once

/* clang-format off */
#define BM_EACH_FORMAT(X)                       \
    X(MLX, "mlx")                               \
    X(AUTOROUND, "autoround")                   \
    X(GPTQ, "gptq")                             \
    X(AWQ, "awq")                               \
    X(COMPRESSED_TENSORS, "compressed-tensors") \
    X(MODELOPT, "modelopt")                     \
    X(MXFP4, "mxfp4")                           \
    X(INT4_MAP, "int4-map")                     \
    X(ALIGNED, "aligned")                       \
    X(DENSE, "dense")                           \
    X(GGUF, "gguf")

/* In the order in which they are tried: those that say what they are come before those that are told by their keys. */
#define BM_EACH_DIALECT(X) \
    X(MODELOPT) X(COMPRESSED_TENSORS) X(AUTOROUND) X(AWQ) X(GPTQ) X(FP8) X(MXFP4) X(ALIGNED) X(OPTIQ) X(MLX) X(INT4_MAP)
/* clang-format on */

#define BM_DECLARE_FORMAT(id, name) extern const struct bm_format BM_FORMAT_##id;
#define BM_DECLARE_DIALECT(id) extern const struct bm_dialect BM_DIALECT_##id;
BM_EACH_FORMAT(BM_DECLARE_FORMAT)
BM_EACH_DIALECT(BM_DECLARE_DIALECT)

/* "mlx|autoround|…" */
#define BM_FORMAT_CHOICE(id, name) "|" name
#define BM_FORMAT_CHOICES (&(BM_EACH_FORMAT(BM_FORMAT_CHOICE))[1])
