/* Which files of a folder make the model, and how they can disagree. */
#include "base/sizes.h"
#include "checkpoints.h"

#define FIRST "model-00001-of-00002.safetensors"
#define SECOND "model-00002-of-00002.safetensors"
#define INDEX(more) "{'metadata':{'total_size':12},'weight_map':{'a':'" FIRST "','b':'./" SECOND "'" more "}}"

static void put_model(void) {
    put_shard(FIRST, "a");
    put_shard(SECOND, "c b");
    put_json(BM_SAFETENSORS_INDEX, INDEX(",'c':'" SECOND "'"));
}

/* A checker sees the flaw and the remaining tensors. Anyone else is refused, or warned once. */
static void assert_flaw(bm_flaw_kind kind, const char *subject, size_t tensors) {
    bm_store *store = bm_store_open_with(".", (bm_store_options){.tolerant = true}, NULL, &err);
    assert_non_null(store);
    assert_int_equal(store->flaws[kind].count, 1);
    assert_string_equal(store->flaws[kind].subject, subject);
    assert_contains(store->flaws[kind].message, subject);
    assert_int_equal(store->tensors.count, tensors);
    bm_observer observer;
    bm_observer_init(&observer);
    bm_store *strict = bm_store_open(".", &observer, &err);
    assert_int_equal(strict == NULL, kind <= BM_FLAW_DUPLICATE_TENSOR);
    if (!strict)
        assert_string_equal(err.message, store->flaws[kind].message);
    assert_int_equal(bm_json_count(observer.warnings), strict && kind != BM_FLAW_TOTAL_SIZE);
    bm_store_close(strict);
    bm_store_close(store);
    bm_observer_free(&observer);
}

static void a_sound_model_has_no_flaw_with_or_without_its_index(void **state) {
    (void)state;
    put_model();
    for (int round = 0; round < 2; round++) {
        bm_store *store = opened("./");
        assert_int_equal(store->tensors.count, 3);
        assert_string_equal(bm_store_file_of(store, bm_store_find(store, "b")), "./" SECOND);
        for (int kind = 0; kind < BM_FLAW_KINDS; kind++)
            assert_int_equal(store->flaws[kind].count, 0);
        bm_store_close(store);
        unlink(BM_SAFETENSORS_INDEX);
    }
}

static void damaged_shards_are_refused(void **state) {
    (void)state;
    put_model();
    struct stat status;
    assert_true(stat(SECOND, &status) == 0 && truncate(SECOND, status.st_size - 1) == 0);
    assert_flaw(BM_FLAW_SHORT_FILE, SECOND, 2);
    put_shard(SECOND, "b");
    assert_flaw(BM_FLAW_MISSING_TENSOR, "c", 2);
    put_shard(SECOND, "a b c");
    assert_flaw(BM_FLAW_DUPLICATE_TENSOR, "a", 3);
    unlink(SECOND);
    assert_flaw(BM_FLAW_MISSING_FILE, SECOND, 1);
    unlink(BM_SAFETENSORS_INDEX);
    assert_flaw(BM_FLAW_MISSING_FILE, SECOND, 1);
}

static void an_inexact_index_loses_nothing(void **state) {
    (void)state;
    put_model();
    put_json(BM_SAFETENSORS_INDEX, INDEX(""));
    assert_flaw(BM_FLAW_UNINDEXED_TENSOR, "c", 3);
    put_json(BM_SAFETENSORS_INDEX, INDEX(",'c':'" FIRST "'"));
    assert_flaw(BM_FLAW_MISPLACED_TENSOR, "c", 3);
    put_json(BM_SAFETENSORS_INDEX, "{'weight_map':{'a':'model-00001-of-00009.safetensors'}}");
    assert_flaw(BM_FLAW_STALE_INDEX, BM_SAFETENSORS_INDEX, 3);
    put_json(BM_SAFETENSORS_INDEX,
             "{'metadata':{'total_size':5},'weight_map':{'a':'" FIRST "','b':'" SECOND "','c':'" SECOND "'}}");
    assert_flaw(BM_FLAW_TOTAL_SIZE, BM_SAFETENSORS_INDEX, 3);
    put_model();
    put_shard("consolidated.safetensors", "a b c d");
    assert_flaw(BM_FLAW_UNUSED_FILE, "consolidated.safetensors", 3);
}

static void shards_may_count_from_zero(void **state) {
    (void)state;
    put_shard("model-00000-of-00002.safetensors", "z");
    put_shard(FIRST, "a");
    bm_store_close(opened("."));
    unlink(FIRST);
    assert_refused(".", FIRST " is missing");
}

static void no_index_leads_out_of_its_folder(void **state) {
    (void)state;
    put_shard("outside.safetensors", "a");
    assert_int_equal(mkdir("m", 0700), 0);
    put_json("m/" BM_SAFETENSORS_INDEX, "{'weight_map':{'a':'../outside.safetensors'}}");
    assert_refused("m", "tensor a is put in '../outside.safetensors', which leaves");
    put_json("m/" BM_SAFETENSORS_INDEX, "{'weight_map':{'a':'/outside.safetensors'}}");
    assert_refused("m", "leaves the model's folder");
    put_json("m/" BM_SAFETENSORS_INDEX, "{'weight_map':{'a':7}}");
    assert_refused("m", "expected a string");
    put_json("m/" BM_SAFETENSORS_INDEX, "{}");
    assert_refused("m", "expected a \"weight_map\"");
}

static void a_caches_links_are_followed(void **state) {
    (void)state;
    assert_true(mkdir("snapshot", 0700) == 0 && symlink("../0a1b", "snapshot/model.safetensors") == 0);
    assert_refused("snapshot", "a symbolic link that leads nowhere");
    put_shard("0a1b", "a");
    put_json("snapshot/config.json", "{'model_type':'llama'}");
    bm_store *store = opened("snapshot/model.safetensors");
    assert_string_equal(bm_json_get_string(store->config, "model_type"), "llama");
    bm_store_close(store);
}

static void folders_without_a_whole_model_say_what_they_are(void **state) {
    (void)state;
    assert_refused("./absent", "no such folder or file");
    put_file("training_args.bin", "");
    assert_refused(".", "holds no .safetensors file");
    put_file("pytorch_model.bin", "");
    assert_refused(".", "pickles");
    assert_int_equal(err.status, BITMILL_ERROR_UNSUPPORTED);
    put_file("m.gguf", "");
    assert_refused("m.gguf", "GGUF");
    put_model();
    put_file("config.json", "{");
    assert_refused(".", "config.json: line 1");
    put_file(BM_UNFINISHED_FILE, "");
    assert_refused(".", "an unfinished output");
    assert_refused(FIRST, "an unfinished output");
}

static void side_files_are_what_a_model_needs(void **state) {
    (void)state;
    static const char *const FILES[] = {".gitattributes",  "consolidated.00.pth", "hf_quant_config.json",
                                        "m.gguf",          "pytorch_model.bin",   "pytorch_model.bin.index.json",
                                        "tokenizer.model", "voices.pt",           "large.pt",
                                        "code/net.py",     "code/other.py",       "net.py"};
    put_model();
    assert_int_equal(mkdir("code", 0700), 0);
    for (size_t i = 0; i < BM_COUNT(FILES); i++)
        put_file(FILES[i], "x");
    assert_int_equal(truncate("large.pt", 100 * BM_MIB), 0);
    bm_store *store = opened(FIRST);
    assert_side_files(store, "");
    bm_store_close(store);
    put_json("config.json", "{'auto_map':{'A':'code.net.Net','B':[null,'net.T'],'C':'a/b--far.C','D':'../up.D'}}");
    store = opened(".");
    assert_side_files(store, "tokenizer.model voices.pt code/net.py net.py ");
    put_file("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n");
    bm_arena arena = {0};
    bm_names names = {0};
    assert_false(bm_store_side_files(store, &arena, &names, &err));
    assert_contains(err.message, "tokenizer.model: this is a Git LFS pointer");
    free(names.items);
    bm_arena_free(&arena);
    bm_store_close(store);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(a_sound_model_has_no_flaw_with_or_without_its_index),
        sandboxed_test(damaged_shards_are_refused),
        sandboxed_test(an_inexact_index_loses_nothing),
        sandboxed_test(shards_may_count_from_zero),
        sandboxed_test(no_index_leads_out_of_its_folder),
        sandboxed_test(a_caches_links_are_followed),
        sandboxed_test(folders_without_a_whole_model_say_what_they_are),
        sandboxed_test(side_files_are_what_a_model_needs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
