/* Which safetensors files make up a checkpoint: the one given, those that the config or the index names, or those that
 * loaders would take. */
#include "store/index.h"
#include "store/named_files.h"
#include "store/safetensors.h"

#include <stdio.h>
#include <stdlib.h>

static bool is_safetensors(const char *name) {
    return bm_ends_with(name, ".safetensors") && name[0] != '.'; /* macOS leaves "._" twins on foreign disks */
}

static bool is_model_shard(const char *name) {
    return is_safetensors(name) && bm_starts_with(name, "model");
}

static bool has_any(const bm_place *place, bool (*fits)(const char *name)) {
    for (size_t i = 0; i < place->names.count; i++)
        if (fits(place->names.items[i]))
            return true;
    return false;
}

static bool is_open(const bm_store *store, const char *name) {
    for (size_t i = 0; i < store->files.count; i++)
        if (bm_equal(store->files.items[i].name, name))
            return true;
    return false;
}

/* "model-00002-of-00005.safetensors": the number starts at `stem` and has `digits`, and `tail` follows it. */
typedef struct {
    int stem, digits;
    const char *tail;
    long total;
} numbering;

static bool parse_numbering(const char *name, numbering *found) {
    const char *tail = strstr(name, "-of-"), *number = tail;
    if (!tail)
        return false;
    while (number > name && number[-1] >= '0' && number[-1] <= '9')
        number--;
    char *end = NULL;
    *found = (numbering){(int)(number - name), (int)(tail - number), tail, strtol(tail + 4, &end, 10)};
    return found->digits && found->total > 0 && found->total < 100000 && bm_equal(end, ".safetensors");
}

static bool has_shard(const bm_place *place, const char *like, const numbering *n, long number, char name[512]) {
    snprintf(name, 512, "%.*s%ld%s", n->stem, like, number, n->tail);
    if (bm_place_has(place, name))
        return true;
    snprintf(name, 512, "%.*s%0*ld%s", n->stem, like, n->digits, number, n->tail);
    return bm_place_has(place, name);
}

/* With no index, only the names can show that a shard is missing. A few publishers count from 0. */
static bool check_numbering(const bm_opening *opening, const char *like, const numbering *n, bm_error *err) {
    const bm_place *place = &opening->store->place;
    char name[512];
    long last = n->total - has_shard(place, like, n, 0, name);
    for (long number = 1; number <= last; number++)
        if (!has_shard(place, like, n, number, name) &&
            !bm_opening_flaw(opening, BM_FLAW_MISSING_FILE, name, err, "%s: the shard %s is missing; download it again",
                             place->label, name))
            return false;
    return true;
}

/* Frees the list. `chosen` tells whether making it went well. */
static bool read_chosen(const bm_opening *opening, bool chosen, bm_names *names, bm_error *err) {
    bool ok = chosen && bm_read_safetensors(opening, names->items, names->count, err) && bm_opening_sort(opening, err);
    free(names->items);
    return ok;
}

static bool read_without_index(const bm_opening *opening, bm_error *err) {
    const bm_place *place = &opening->store->place;
    bool (*fits)(const char *) = has_any(place, is_model_shard) ? is_model_shard : is_safetensors;
    const char *checked_tail = NULL;
    bm_names names = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < place->names.count; i++) {
        const char *name = place->names.items[i];
        numbering n;
        if (!fits(name))
            continue;
        if (parse_numbering(name, &n) && !bm_equal(n.tail, checked_tail)) {
            checked_tail = n.tail;
            ok = check_numbering(opening, name, &n, err);
        }
        ok = ok && bm_names_add(&names, name, err);
    }
    return read_chosen(opening, ok, &names, err);
}

/* An index that was copied from the model that this one was made from. Loaders that ignore it never notice. */
static bool is_stale(const bm_index *index, const bm_place *place) {
    for (size_t i = 0; i < index->files.count; i++)
        if (bm_place_has(place, index->files.items[i]))
            return false;
    return has_any(place, is_model_shard);
}

/* A shard of the same series that the index forgets is read too, so that its tensors are not lost. */
static bool add_forgotten(const bm_place *place, bm_names *names, bm_error *err) {
    numbering series, n;
    if (!names->count || !parse_numbering(names->items[0], &series))
        return true;
    for (size_t i = 0; i < place->names.count; i++) {
        const char *name = place->names.items[i];
        bool wanted = parse_numbering(name, &n) && n.stem == series.stem && bm_equal(n.tail, series.tail) &&
                      strncmp(name, names->items[0], (size_t)n.stem) == 0 && !bm_names_has(names, name);
        if (wanted && !bm_names_add(names, name, err))
            return false;
    }
    return true;
}

/* transformers takes the single file and vLLM the shards, so nothing says which of the two is the model. */
static bool check_one_copy(const bm_opening *opening, const bm_index *index, bm_error *err) {
    static const char SINGLE[] = "model.safetensors";
    const bm_place *place = &opening->store->place;
    return !bm_place_has(place, SINGLE) || bm_names_has(&index->files, SINGLE) ||
           bm_opening_flaw(opening, BM_FLAW_DUPLICATE_TENSOR, SINGLE, err,
                           "%s: it holds both %s and the shards that %s names, and loaders differ on which they take; "
                           "remove whichever is left from an older save, the index with the shards",
                           place->label, SINGLE, index->input.name);
}

static bool read_indexed(const bm_opening *opening, bm_index *index, bm_error *err) {
    const bm_place *place = &opening->store->place;
    bool named = bm_equal(index->input.name, bm_named_main_file(opening->store->config));
    if (!named && is_stale(index, place))
        return bm_opening_flaw(opening, BM_FLAW_STALE_INDEX, index->input.name, err,
                               "%s: names %.300s and no file that is there, so the shards are read without it",
                               index->input.path, index->files.items[0]) &&
               read_without_index(opening, err);
    bm_names names = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < index->files.count; i++) {
        const char *name = index->files.items[i];
        if (bm_place_has(place, name))
            ok = bm_names_add(&names, name, err);
        else
            ok = bm_opening_flaw(opening, BM_FLAW_MISSING_FILE, name, err,
                                 "%s: the shard %.300s is missing, which should hold tensor %.512s; download it again",
                                 index->input.path, name, bm_index_example(index, name));
    }
    ok = ok && (named || check_one_copy(opening, index, err)) && add_forgotten(place, &names, err);
    return read_chosen(opening, ok, &names, err) && bm_index_compare(index, opening, err);
}

static const char *find_index(const bm_place *place) {
    if (bm_place_has(place, BM_SAFETENSORS_INDEX))
        return BM_SAFETENSORS_INDEX;
    for (size_t i = 0; i < place->names.count && !has_any(place, is_model_shard); i++)
        if (bm_ends_with(place->names.items[i], ".safetensors.index.json") && place->names.items[i][0] != '.')
            return place->names.items[i];
    return NULL;
}

static bool report_unused(const bm_opening *opening, bm_error *err) {
    const bm_place *place = &opening->store->place;
    for (size_t i = 0; i < place->names.count; i++) {
        const char *name = place->names.items[i];
        if (is_safetensors(name) && !is_open(opening->store, name) &&
            !bm_opening_flaw(opening, BM_FLAW_UNUSED_FILE, name, err,
                             "%s: %s is not among the model's shards, so it is left out", place->label, name))
            return false;
    }
    return true;
}

static bool read_lone_file(const bm_opening *opening, const char *name, bm_error *err) {
    numbering n;
    if (!bm_read_safetensors(opening, &name, 1, err) || !bm_opening_sort(opening, err))
        return false;
    return !parse_numbering(name, &n) || n.total == 1 ||
           bm_unsound(opening->observer, err, BITMILL_ERROR_INPUT,
                      "%s is one shard of %ld; give its folder to take the whole model", opening->store->path, n.total);
}

/* `named` is the file or index that the config names, or NULL. */
static bool read_main_files(const bm_opening *opening, const char *named, bm_error *err) {
    const bm_place *place = &opening->store->place;
    if (named && bm_ends_with(named, ".safetensors"))
        return read_lone_file(opening, named, err);
    const char *index_name = named ? named : find_index(place);
    bm_index index = {0};
    bool ok = index_name ? bm_index_load(&index, place, index_name, err) && read_indexed(opening, &index, err)
                         : read_without_index(opening, err);
    bm_index_free(&index);
    return ok;
}

/* A file that is named and absent shows as a tower that is promised and absent. */
static bool read_tower_files(const bm_opening *opening, bm_error *err) {
    const bm_store *store = opening->store;
    bm_names names = {0};
    bool ok = bm_named_tower_files(store->config, &names, err);
    for (size_t i = 0; ok && i < names.count; i++)
        if (bm_place_has(&store->place, names.items[i]) && !is_open(store, names.items[i]))
            ok = bm_read_safetensors(opening, &names.items[i], 1, err) && bm_opening_sort(opening, err);
    free(names.items);
    return ok;
}

bool bm_read_shards(const bm_opening *opening, bm_error *err) {
    const bm_place *place = &opening->store->place;
    if (place->only)
        return read_lone_file(opening, place->only, err);
    const char *named = bm_named_main_file(opening->store->config);
    bool absent = named && !bm_place_has(place, named);
    if (absent && !opening->tolerant &&
        !bm_unsound(opening->observer, err, BITMILL_ERROR_INPUT,
                    "%s: config.json names %.300s as the weights, but it is not there; fetch it, or remove "
                    "\"transformers_weights\" if the other files are the model",
                    place->label, named))
        return false;
    return read_main_files(opening, absent ? NULL : named, err) && read_tower_files(opening, err) &&
           report_unused(opening, err);
}
