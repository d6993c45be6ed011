#include "base/observer.h"

#include "base/quantity.h"
#include "base/system.h"

#include <stdarg.h>
#include <stdio.h>

enum { MESSAGE_BYTES = 2048 };
static const double SECONDS_BETWEEN_REPORTS = 0.05;

void bm_observer_init(bm_observer *observer) {
    *observer = (bm_observer){0};
    pthread_mutex_init(&observer->lock, NULL);
}

void bm_observer_free(bm_observer *observer) {
    bm_observer_collect(observer, NULL);
    pthread_mutex_destroy(&observer->lock);
}

static void keep(bm_json **said, const char *message) {
    if (!*said)
        *said = bm_json_new_array();
    bm_json_append(*said, bm_json_new_string(message));
}

static void say(bm_observer *observer, bitmill_event_kind kind, const char *format, va_list arguments) {
    if (!observer)
        return;
    char message[MESSAGE_BYTES];
    vsnprintf(message, sizeof message, format, arguments);
    bm_text printable = {0};
    bm_text_append_printable(&printable, message);
    pthread_mutex_lock(&observer->lock);
    keep(kind == BITMILL_EVENT_NOTE ? &observer->notes : &observer->warnings, message);
    if (observer->listener)
        observer->listener(&(bitmill_event){.kind = kind, .text = bm_text_string(&printable), .unit = ""},
                           observer->user);
    pthread_mutex_unlock(&observer->lock);
    bm_text_free(&printable);
}

void bm_note(bm_observer *observer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say(observer, BITMILL_EVENT_NOTE, format, arguments);
    va_end(arguments);
}

void bm_warn(bm_observer *observer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say(observer, BITMILL_EVENT_WARNING, format, arguments);
    va_end(arguments);
}

bool bm_unsound(bm_observer *observer, bm_error *err, bitmill_status status, const char *format, ...) {
    if (!observer)
        return true;
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (observer->refuses_unsound)
        return bm_fail(err, status, "%s (--allow-unsound writes it all the same)", message);
    bm_warn(observer, "%s", message);
    pthread_mutex_lock(&observer->lock);
    keep(&observer->unsound, message);
    pthread_mutex_unlock(&observer->lock);
    return true;
}

void bm_observer_collect(bm_observer *observer, bm_json *result) {
    if (observer->unsound)
        bm_json_put(result, "unsound", observer->unsound);
    bm_json_put(result, "notes", observer->notes ? observer->notes : bm_json_new_array());
    bm_json_put(result, "warnings", observer->warnings ? observer->warnings : bm_json_new_array());
    observer->notes = observer->warnings = observer->unsound = NULL;
}

/* With the lock held. */
static void report(bm_observer *observer) {
    observer->reported_at = bm_seconds();
    if (observer->listener && observer->stage)
        observer->listener(&(bitmill_event){BITMILL_EVENT_PROGRESS, observer->stage, observer->unit,
                                            atomic_load(&observer->done), observer->total},
                           observer->user);
}

void bm_progress_start(bm_observer *observer, const char *stage, const char *unit, int64_t total) {
    if (!observer)
        return;
    pthread_mutex_lock(&observer->lock);
    observer->stage = stage;
    observer->unit = unit;
    observer->total = total;
    atomic_store(&observer->done, 0);
    report(observer);
    pthread_mutex_unlock(&observer->lock);
}

bool bm_progress_add(bm_observer *observer, int64_t amount, bm_error *err) {
    if (!observer)
        return true;
    bool last = atomic_fetch_add(&observer->done, amount) + amount == observer->total && amount;
    /* Only a stage's end waits for the listener: no thread stands still behind a slow terminal. */
    if ((last ? pthread_mutex_lock(&observer->lock) : pthread_mutex_trylock(&observer->lock)) == 0) {
        if (last || bm_seconds() - observer->reported_at >= SECONDS_BETWEEN_REPORTS)
            report(observer);
        pthread_mutex_unlock(&observer->lock);
    }
    return !atomic_load(&observer->cancelled) || bm_fail(err, BITMILL_CANCELLED, "interrupted");
}

bm_tally_text bm_tally_show(const bm_tally *tally) {
    bm_tally_text shown;
    int used = snprintf(shown.text, sizeof shown.text, "%.200s", tally->count ? tally->first : "none");
    if (tally->count > 1)
        snprintf(shown.text + used, sizeof shown.text - (size_t)used, " and %s more",
                 bm_show_count(tally->count - 1).text);
    return shown;
}
