/* Memory, threads and the observer. */
#include "base/machine.h"
#include "base/map.h"
#include "base/memory.h"
#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"
#include "unit.h"

#include <stdlib.h>

static bm_error err;

static void impossible_sizes_are_refused(void **state) {
    (void)state;
    bm_arena arena = {0};
    assert_null(bm_allocate(-1, 1, &err));
    assert_null(bm_allocate(INT64_MAX / 2, 4, &err));
    assert_null(bm_arena_allocate(&arena, SIZE_MAX / 2, 4, &err));
    assert_int_equal(err.status, BITMILL_ERROR_MEMORY);
    void *empty = bm_allocate(0, 4, &err);
    assert_true(empty && (uintptr_t)empty % 64 == 0);
    free(empty);
}

static void arena_list_and_map_keep_what_they_are_given(void **state) {
    (void)state;
    enum { COUNT = 5000 };
    bm_arena arena = {0};
    bm_map map = {0};
    BM_LIST(const char *) keys = {0};
    assert_int_equal(bm_map_get(&map, "key"), -1);
    for (int i = 0; i < COUNT; i++) {
        const char **key = BM_PUSH(&keys, &err);
        assert_true(key && !*key && (*key = bm_arena_format(&arena, &err, "key.%d", i)));
        assert_true(key && bm_map_put(&map, *key, 0, &err) && bm_map_put(&map, *key, i, &err));
        size_t bytes = i % 1000 ? 3 : 100000;
        memset(bm_arena_allocate(&arena, bytes, 1, &err), 0xFF, bytes);
    }
    assert_int_equal(map.count, COUNT);
    for (size_t i = 0; i < keys.count; i++)
        assert_int_equal(bm_map_get(&map, keys.items[i]), i);
    assert_int_equal(bm_map_get_prefix(&map, "key.123.weight", 6), 12);
    assert_int_equal(bm_map_get(&map, "key."), -1);
    free(keys.items);
    bm_map_free(&map);
    bm_arena_free(&arena);
}

enum { THREADS = 4, TASKS = 300 };

typedef struct {
    atomic_int runs[TASKS], inside[THREADS], faults;
    int workers;
    int64_t first_failure;
} ledger;

static bool count_run(void *context, int64_t index, int worker, bm_error *task_err) {
    ledger *seen = context;
    seen->faults += worker >= seen->workers || seen->inside[worker]++;
    seen->runs[index]++;
    seen->inside[worker]--;
    return index < seen->first_failure || bm_fail(task_err, BITMILL_ERROR_INPUT, "task %d", (int)index);
}

static void the_pool_runs_each_task_once_and_reports_the_lowest_failure(void **state) {
    (void)state;
    bm_pool *pool = bm_pool_new(THREADS, &err);
    for (int round = 0; round < 200; round++) {
        ledger seen = {.workers = 1 + round % THREADS, .first_failure = round % 3 ? TASKS : 100};
        assert_int_equal(bm_pool_run_on(pool, seen.workers, TASKS, count_run, &seen, &err), round % 3 != 0);
        assert_int_equal(seen.faults, 0);
        for (int i = 0; i < seen.first_failure; i++)
            assert_int_equal(seen.runs[i], 1);
        if (round % 3 == 0) {
            assert_string_equal(err.message, "task 100");
            assert_int_equal(seen.runs[TASKS - 1], 0);
        }
    }
    assert_true(bm_pool_run(pool, 0, count_run, NULL, &err));
    bm_pool_free(pool);
}

typedef struct {
    bm_pool *pool;
    ledger inner[THREADS + 1];
} nest;

static bool run_inner(void *context, int64_t index, int worker, bm_error *task_err) {
    (void)worker;
    nest *n = context;
    return bm_pool_run(n->pool, TASKS, count_run, &n->inner[index], task_err);
}

static void a_task_may_run_tasks_of_its_own(void **state) {
    (void)state;
    bm_pool *pool = bm_pool_new(THREADS, &err);
    for (int round = 0; round < 100; round++) {
        nest n = {.pool = pool};
        for (int i = 0; i <= THREADS; i++)
            n.inner[i] = (ledger){.workers = THREADS, .first_failure = i == THREADS && round % 2 ? 100 : TASKS};
        assert_int_equal(bm_pool_run_on(pool, 1 + round % THREADS, THREADS + 1, run_inner, &n, &err), !(round % 2));
        for (const ledger *seen = n.inner; seen <= n.inner + THREADS; seen++) {
            assert_int_equal(seen->faults, 0);
            for (int i = 0; i < seen->first_failure; i++)
                assert_int_equal(seen->runs[i], 1);
        }
        if (round % 2)
            assert_string_equal(err.message, "task 100");
    }
    bm_pool_free(pool);
}

static void write_event(const bitmill_event *event, void *user) {
    bm_text_format(user, "%d %s %d/%d;", event->kind, event->text, (int)event->done, (int)event->total);
}

static void the_observer_relays_collects_and_cancels(void **state) {
    (void)state;
    bm_text heard = {0};
    bm_observer observer;
    bm_observer_init(&observer);
    observer.listener = write_event;
    observer.user = &heard;
    bm_warn(&observer, "odd %s", "\033name");
    bm_progress_start(&observer, "stage", "bytes", 5);
    assert_true(bm_progress_add(&observer, 5, &err));
    assert_string_equal(heard.data, "2 odd \\x1bname 0/0;0 stage 0/5;0 stage 5/5;");
    observer.cancelled = true;
    assert_false(bm_progress_add(&observer, 0, &err));
    assert_int_equal(err.status, BITMILL_CANCELLED);
    bm_json *result = bm_json_new_object();
    bm_observer_collect(&observer, result);
    assert_string_equal(bm_json_string(bm_json_at(bm_json_get(result, "warnings"), 0)), "odd \033name");
    assert_int_equal(bm_json_type_of(bm_json_get(result, "notes")), BM_JSON_ARRAY);
    bm_json_free(result);
    bm_observer_free(&observer);
    bm_text_free(&heard);
    assert_string_equal(bm_tally_show(&(bm_tally){"gate", 1054}).text, "gate and 1,053 more");
}

static void a_refusal_names_a_cap_that_is_enough(void **state) {
    (void)state;
    bm_machine machine = {.pool = bm_pool_new(2, &err), .memory = 16 * BM_MIB};
    assert_false(bm_machine_require(&machine, 100 * BM_MIB, "this", &err));
    assert_int_equal(err.status, BITMILL_ERROR_MEMORY);
    char *advice = strstr(err.message, "--memory ") + strlen("--memory ");
    advice[strcspn(advice, " ")] = '\0';
    assert_true(bm_parse_size(advice, &machine.memory, &err));
    assert_true(bm_machine_require(&machine, 100 * BM_MIB, "this", &err));
    bm_pool_free(machine.pool);
}

static void resident_memory_follows_use(void **state) {
    (void)state;
    int64_t before = bm_resident_memory();
    void *memory = bm_allocate_zeroed(32 * BM_MIB, 1, &err);
    assert_true(bm_resident_memory() >= before + 24 * BM_MIB);
    free(memory);
    assert_true(bm_peak_memory() >= before + 24 * BM_MIB);
    assert_true(bm_available_memory() > 0 && bm_usable_cores() > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(impossible_sizes_are_refused),
        cmocka_unit_test(arena_list_and_map_keep_what_they_are_given),
        cmocka_unit_test(the_pool_runs_each_task_once_and_reports_the_lowest_failure),
        cmocka_unit_test(a_task_may_run_tasks_of_its_own),
        cmocka_unit_test(the_observer_relays_collects_and_cancels),
        cmocka_unit_test(a_refusal_names_a_cap_that_is_enough),
        cmocka_unit_test(resident_memory_follows_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
