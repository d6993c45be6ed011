/* One file at the door: safetensors headers and the aligned manifest. */
#include "base/sizes.h"
#include "checkpoints.h"

static void tensors_are_found_sorted_and_read(void **state) {
    (void)state;
    put_safetensors("m.safetensors",
                    "{'l.10':{'dtype':'U8','shape':[3],'data_offsets':[4,7],'extra':{'x':[']']}}, "
                    "'\\u00e9\\n':{'shape':[0,9],'dtype':'F32','data_offsets':[4,4]},'__metadata__':{'format':'mlx'},"
                    "'l.2':{'dtype':'F32','shape':[],'data_offsets':[0,4]}}  ",
                    7);
    bm_store *store = opened("m.safetensors");
    assert_int_equal(store->tensors.count, 3);
    assert_string_equal(store->tensors.items[0].name, "l.2");
    assert_string_equal(store->framework, "mlx");
    assert_non_null(bm_store_find(store, "é\n"));
    assert_null(bm_store_find(store, "l"));
    char data[3];
    assert_true(bm_store_read(store, bm_store_find(store, "l.10"), 1, data, 2, &err));
    assert_memory_equal(data, "\5\6", 2);
    assert_false(bm_store_read(store, bm_store_find(store, "l.2"), 2, data, 3, &err));
    bm_store_close(store);
}

#define U8(name, shape, span) "'" name "':{'dtype':'U8','shape':[" shape "],'data_offsets':[" span "]}"

static const struct {
    const char *header;
    size_t data_bytes;
    const char *message;
} BAD_HEADERS[] = {
    {"[]", 0, "expected an object"},
    {"{}", 0, "holds no tensors"},
    {"{" U8("a", "4", "0,4"), 4, "ends too early"},
    {"{" U8("a", "4", "0,4") ",}", 4, "expected a string"},
    {"{" U8("a", "4", "0,4") "}x", 4, "expected nothing more"},
    {"{" U8("a", "4", "0,4") "}", 3, "which cuts tensor a"},
    {"{" U8("a", "4", "0,4") "}", 5, "1 bytes follow the last tensor"},
    {"{" U8("a", "4", "1,5") "}", 5, "a gap of 1 bytes lies before tensor a"},
    {"{" U8("a", "4", "0,4") "," U8("b", "4", "2,6") "}", 6, "tensor b overlaps tensor a"},
    {"{" U8("a", "4", "0,4") "," U8("\\u0061", "4", "4,8") "}", 8, "tensor a is listed twice"},
    {"{" U8("a", "2,3", "0,4") "}", 4, "tensor a: U8 [2, 3] takes 6 bytes, but it is given 4"},
    {"{" U8("a", "4", "4,0") "}", 4, "tensor a: expected \"data_offsets\""},
    {"{" U8("a", "4", "0,2,4") "}", 4, "tensor a: expected \"data_offsets\""},
    {"{" U8("my.w", "-4", "0,4") "}", 4, "after the key \"shape\" of tensor my.w"},
    {"{" U8("a", "4.0", "0,4") "}", 4, "expected a whole number"},
    {"{" U8("a", "18446744073709551620", "0,4") "}", 4, "expected a whole number"},
    {"{" U8("a", "4294967296,4294967296", "0,0") "}", 0, "too large"},
    {"{" U8("a", "0,4294967296,4294967296", "0,0") "}", 0, "too large"},
    {"{" U8("a", "1", "9223372036854775806,9223372036854775807") "}", 1, "too large"},
    {"{" U8("a", "1,1,1,1,1,1,1,1,1", "0,1") "}", 1, "limit of 8 dimensions"},
    {"{" U8("a\\u0000b", "1", "0,1") "}", 1, "zero byte"},
    {"{" U8("\xff", "1", "0,1") "}", 1, "not valid JSON"},
    {"{'a':{'dtype':'Q4','shape':[1],'data_offsets':[0,1]}}", 1, "tensor a has the unknown dtype 'Q4'"},
    {"{'a':{'dtype':'F4','shape':[3],'data_offsets':[0,2]}}", 2, "does not fill whole bytes"},
    {"{'a':{'dtype':'U8','data_offsets':[0,1]}}", 1, "tensor a has no \"shape\""},
    {"{'a':{'dtype':'U8','dtype':'I8','shape':[1],'data_offsets':[0,1]}}", 1, "\"dtype\" twice"},
    {"{'__metadata__':{'format':1}}", 0, "to be a string"},
    {"{'__metadata__':}", 0, "expected a value"},
};

static void bad_headers_name_file_tensor_and_cause(void **state) {
    (void)state;
    for (size_t i = 0; i < BM_COUNT(BAD_HEADERS); i++) {
        put_safetensors("m.safetensors", BAD_HEADERS[i].header, BAD_HEADERS[i].data_bytes);
        assert_refused("m.safetensors", BAD_HEADERS[i].message);
        assert_contains(err.message, "m.safetensors: ");
    }
}

static void other_files_are_recognised(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"", "truncated"},
        {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"},
        {"GGUF\3...............", "GGUF versions 2 and 3"},
        {"PK\3\4..............", "pickle"},
        {"<!DOCTYPE html>", "web page"},
        {"anything else", "from 2 to 100,000,000"},
    };
    for (size_t i = 0; i < BM_COUNT(CASES); i++) {
        put_file("m.safetensors", CASES[i][0]);
        assert_refused("m.safetensors", CASES[i][1]);
    }
}

static void names_may_have_512_bytes(void **state) {
    (void)state;
    char name[BM_MAX_NAME_BYTES + 2] = {0};
    put_shard("m.safetensors", memset(name, 'n', BM_MAX_NAME_BYTES));
    bm_store_close(opened("m.safetensors"));
    put_shard("m.safetensors", memset(name, 'n', BM_MAX_NAME_BYTES + 1));
    assert_refused("m.safetensors", "limit of 512 bytes");
}

/* Under the sanitizers, this is also a search for reads out of bounds. */
static void no_cut_or_changed_byte_puts_a_tensor_outside_its_file(void **state) {
    (void)state;
    put_shard("good.safetensors", "a.weight b\"\\é");
    bm_text good = {0};
    assert_true(bm_read_file("good.safetensors", 1000, &good, &err));
    for (size_t at = 0; at < good.length; at++) {
        put_bytes("m.safetensors", good.data, at);
        assert_refused("m.safetensors", "truncated");
        char original = good.data[at];
        static const char REPLACEMENTS[] = "\"\\{}[],:9 \xff";
        for (size_t i = 0; i < sizeof REPLACEMENTS; i++) {
            good.data[at] = REPLACEMENTS[i];
            put_bytes("m.safetensors", good.data, good.length);
            bm_store *store = bm_store_open("m.safetensors", NULL, &err);
            for (size_t t = 0; store && t < store->tensors.count; t++)
                assert_in_range(store->tensors.items[t].offset + store->tensors.items[t].bytes, 8, good.length);
            bm_store_close(store);
        }
        good.data[at] = original;
    }
    bm_text_free(&good);
}

static void headers_and_indexes_are_written_as_the_vendor_writes_them(void **state) {
    (void)state;
    const bm_tensor tensors[] = {{.name = "b.2", .dtype = BM_BF16, .bytes = 12, .rank = 2, .shape = {2, 3}, .file = 1},
                                 {.name = "b.10", .dtype = BM_F32, .bytes = 4, .offset = 999}};
    bm_json *metadata = bm_json_new_object();
    bm_json_put_string(metadata, "format", "pt");
    bm_text text = {0};
    bm_text_append(&text, "abc");
    bm_safetensors_header(tensors, 2, metadata, &text);
    assert_memory_equal(text.data, "abc\x98\0\0\0\0\0\0\0", 11);
    assert_string_equal(text.data + 11,
                        "{\"__metadata__\":{\"format\":\"pt\"},\"b.2\":{\"dtype\":\"BF16\",\"shape\":[2,3],\"data_"
                        "offsets\":[0,12]},\"b.10\":{\"dtype\":\"F32\",\"shape\":[],\"data_offsets\":[12,16]}}    ");
    bm_text_clear(&text);
    bm_safetensors_index(tensors, 2, (const char *[]){"x", "y"}, 7, &text);
    assert_string_equal(text.data, "{\n  \"metadata\": {\n    \"total_parameters\": 7,\n    \"total_size\": 16\n  },\n"
                                   "  \"weight_map\": {\n    \"b.10\": \"x\",\n    \"b.2\": \"y\"\n  }\n}\n");
    bm_text_free(&text);
    bm_json_free(metadata);
}

#define MANIFEST(version, file, offset)                                                                               \
    "{'schemaVersion':" version ",'alignment':8,'quantizedLinears':{'a':{'bits':4}},'tensors':{'b':{'offset':" offset \
    ",'bytes':2,'shape':[1],'dtype':'bfloat16'},'a':{'offset':0,'bytes':4,'shape':[1],'dtype':'uint32'}},'file':"     \
    "'" file "'}"

static void the_aligned_container_is_followed_by_its_offsets(void **state) {
    (void)state;
    put_file("weights.bin", "AAAA....BB......");
    assert_refused(".", "without its manifest.json");
    put_json("manifest.json", MANIFEST("1", "weights.bin", "8"));
    bm_store *store = opened(".");
    assert_true(store->container == &BM_CONTAINER_ALIGNED && store->alignment == 8);
    char data[2];
    const bm_tensor *tensor = bm_store_find(store, "b");
    assert_true(tensor->dtype == BM_BF16 && bm_store_read(store, tensor, 0, data, 2, &err));
    assert_memory_equal(data, "BB", 2);
    assert_side_files(store, "");
    bm_store_close(store);
    static const char *const BAD[][2] = {
        {MANIFEST("2", "weights.bin", "8"), "schemaVersion is 2"},
        {MANIFEST("1", "../weights.bin", "8"), "leaves the model's folder"},
        {MANIFEST("1", "other.bin", "8"), "other.bin is missing"},
        {MANIFEST("1", "weights.bin", "4"), "tensor b starts at byte 4"},
        {MANIFEST("1", "weights.bin", "0"), "overlaps"},
        {MANIFEST("1", "weights.bin", "16"), "cuts tensor b"},
        {"{'name':'an app'}", "expected \"schemaVersion\""},
    };
    for (size_t i = 0; i < BM_COUNT(BAD); i++) {
        put_json("manifest.json", BAD[i][0]);
        assert_refused(".", BAD[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        sandboxed_test(tensors_are_found_sorted_and_read),
        sandboxed_test(bad_headers_name_file_tensor_and_cause),
        sandboxed_test(other_files_are_recognised),
        sandboxed_test(names_may_have_512_bytes),
        sandboxed_test(no_cut_or_changed_byte_puts_a_tensor_outside_its_file),
        cmocka_unit_test(headers_and_indexes_are_written_as_the_vendor_writes_them),
        sandboxed_test(the_aligned_container_is_followed_by_its_offsets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
