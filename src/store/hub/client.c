#include "store/hub/client.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/system.h"
#include "store/hub/exchange.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

enum { MOST_REDIRECTS = 10, REAL_PROGRESS_BYTES = 1024 };

/* In seconds. Backoff and patience both double with each attempt that brings nothing. */
static const double FIRST_BACKOFF = 0.25, LONGEST_BACKOFF = 30, FIRST_PATIENCE = 10, LONGEST_WAIT = 900,
                    WAIT_WORTH_A_NOTE = 3;

struct bm_client {
    const bm_curl *curl;
    const bm_hub_settings *settings;
    bm_observer *observer;
    atomic_bool stopped, token_refused;
    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t released;
    CURL *idle[BM_MOST_CONNECTIONS];
    int idle_count, busy_count, limit;
    double quiet_until; /* the hub asked every connection to wait */
    double noted_until;
};

bm_client *bm_client_new(const bm_hub_settings *settings, bm_observer *observer, bm_error *err) {
    const bm_curl *curl = bm_curl_load(err);
    bm_client *client = curl ? bm_allocate(1, sizeof *client, err) : NULL;
    if (!client)
        return NULL;
    *client = (bm_client){.curl = curl, .settings = settings, .observer = observer, .limit = BM_MOST_CONNECTIONS};
    pthread_mutex_init(&client->lock, NULL);
    pthread_cond_init(&client->released, NULL);
    return client;
}

void bm_client_free(bm_client *client) {
    if (!client)
        return;
    bm_client_limit(client, 0);
    pthread_cond_destroy(&client->released);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

void bm_client_stop(bm_client *client) {
    atomic_store(&client->stopped, true);
}

void bm_client_limit(bm_client *client, int count) {
    pthread_mutex_lock(&client->lock);
    client->limit = (int)bm_min(count, BM_MOST_CONNECTIONS);
    while (client->idle_count && client->idle_count + client->busy_count > client->limit)
        client->curl->cleanup(client->idle[--client->idle_count]);
    pthread_cond_broadcast(&client->released);
    pthread_mutex_unlock(&client->lock);
}

/* ---- One attempt ---- */

static CURL *take_connection(bm_client *client) {
    pthread_mutex_lock(&client->lock);
    while (client->busy_count >= client->limit)
        pthread_cond_wait(&client->released, &client->lock);
    CURL *handle = client->idle_count ? client->idle[--client->idle_count] : client->curl->init();
    client->busy_count += handle != NULL;
    pthread_mutex_unlock(&client->lock);
    return handle;
}

static void release_connection(bm_client *client, CURL *handle) {
    pthread_mutex_lock(&client->lock);
    client->idle[client->idle_count++] = handle;
    client->busy_count--;
    pthread_cond_signal(&client->released);
    pthread_mutex_unlock(&client->lock);
}

/* A hub reached by TLS may lead only to TLS. */
static bool may_follow(const bm_client *client, const char *url) {
    return strncasecmp(url, "https://", 8) == 0 ||
           (strncasecmp(url, "http://", 7) == 0 && bm_starts_with(client->settings->endpoint, "http://"));
}

/* Follows redirects from `url`, and leaves there the address that answered. */
static bool attempt(bm_client *client, bm_exchange *exchange, bm_text *url, bm_error *err) {
    for (int hops = 0; hops <= MOST_REDIRECTS; hops++) {
        if (!bm_text_check(url, err))
            return false;
        if (!may_follow(client, bm_text_string(url)))
            return bm_fail(err, BITMILL_ERROR_IO, "the hub leads on to an address that is not HTTPS");
        CURL *handle = take_connection(client);
        if (!handle)
            return bm_fail_memory(err);
        exchange->url = url->data;
        bm_exchange_run(exchange, handle);
        release_connection(client, handle);
        if (exchange->status / 100 != 3 || *exchange->fault || !exchange->next.length)
            return bm_text_check(&exchange->next, err);
        bm_text_clear(url);
        bm_text_append(url, exchange->next.data);
    }
    return bm_fail(err, BITMILL_ERROR_IO, "the hub redirects more than %d times", MOST_REDIRECTS);
}

/* ---- What an answer means ---- */

static const struct {
    const char *code, *advice;
} REFUSALS[] = {
    {"GatedRepo", "it is gated: accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"},
    {"RevisionNotFound", "it has no branch, tag or commit of that name"},
    {"EntryNotFound", "the hub lists this file, but does not have it"},
    {"EgressLimitReached", "the account has reached the hub's limit on downloads"},
};

/* Anything else from the hub itself is its last word. A signed address elsewhere may only have expired. */
static bool may_pass(const bm_client *client, const bm_exchange *exchange) {
    long status = exchange->status;
    if (*exchange->fault)
        return !exchange->final;
    return !bm_equal(exchange->code, "EgressLimitReached") &&
           (status == 206 || status == 408 || status == 429 || status >= 500 ||
            !bm_is_on_hub(client->settings, exchange->url));
}

/* The hub answers a token that is wrong or has expired with 401, even for a public model. "Invalid username or
 * password" is its answer for a model that it does not show. */
static bool explain_refusal(bm_client *client, const bm_exchange *exchange, bm_error *err) {
    const char *token = client->settings->token;
    bool quotable = *exchange->message && !(token && strstr(exchange->message, token));
    for (size_t i = 0; i < BM_COUNT(REFUSALS); i++)
        if (bm_equal(exchange->code, REFUSALS[i].code))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s", REFUSALS[i].advice);
    if (exchange->status == 401 && token && !bm_starts_with(exchange->message, "Invalid username")) {
        atomic_store(&client->token_refused, true);
        return bm_fail(err, BITMILL_ERROR_INPUT, "the hub does not accept the token%s%s; renew it with `hf auth login`",
                       quotable ? ": " : "", quotable ? exchange->message : "");
    }
    /* The hub gives one answer for a model that is private and one that does not exist. */
    if (exchange->wanted.document && (exchange->status == 401 || exchange->status == 404))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s on the hub; if it is private, %s",
                       client->settings->is_data_set ? "no such data set" : "no such folder or file, and no such model",
                       token ? "use a token that may read it" : "set HF_TOKEN or run `hf auth login`");
    return bm_fail(err, BITMILL_ERROR_INPUT, "%sthe hub refuses it with status %ld%s%s",
                   exchange->wanted.document ? "no such folder or file, and " : "", exchange->status,
                   quotable ? ": " : "", quotable ? exchange->message : "");
}

static bool explain_failure(const bm_exchange *exchange, int64_t attempts, bm_error *err) {
    const char *host = strstr(exchange->url, "://") + strlen("://");
    for (const char *at = host; *at && !strchr("/?#", *at); at++)
        host = *at == '@' ? at + 1 : host;
    int length = (int)strcspn(host, "/?#");
    if (*exchange->fault)
        bm_error_set(err, BITMILL_ERROR_IO, "%s", exchange->fault);
    else if (exchange->status == 429)
        bm_error_set(err, BITMILL_ERROR_IO, "too many requests (status 429); try later, or with a token in HF_TOKEN");
    else
        bm_error_set(err, BITMILL_ERROR_IO, "the server answered with status %ld", exchange->status);
    return bm_fail_within(err, "cannot fetch it from %.*s (%lld attempt%s)", length, host, (long long)attempts,
                          attempts == 1 ? "" : "s");
}

/* ---- Trying again ---- */

/* Sleeps until `until`, or for as long as the hub asked of anyone. */
static bool pause_until(bm_client *client, const bm_exchange *exchange, double until, bm_error *err) {
    while (!bm_exchange_is_stopped(exchange)) {
        pthread_mutex_lock(&client->lock);
        double left = fmax(until, client->quiet_until) - bm_seconds();
        pthread_mutex_unlock(&client->lock);
        if (left <= 0)
            return true;
        nanosleep(&(struct timespec){.tv_nsec = (long)(fmin(left, 0.05) * 1e9)}, NULL);
    }
    return bm_fail(err, BITMILL_CANCELLED, "interrupted");
}

/* When to try again after the `failures`th attempt that brought nothing. */
static double schedule_retry(bm_client *client, const bm_exchange *exchange, int64_t failures) {
    double now = bm_seconds(), jitter = 0.75 + fmod(now * 1e4, 0.5);
    double backoff = fmin(ldexp(FIRST_BACKOFF, (int)bm_min(failures - 1, 20)), LONGEST_BACKOFF) * jitter;
    double wait = fmax(backoff, exchange->wait);
    pthread_mutex_lock(&client->lock);
    client->quiet_until = fmax(client->quiet_until, now + exchange->wait);
    bool worth_a_note = wait >= WAIT_WORTH_A_NOTE && now >= client->noted_until;
    if (worth_a_note)
        client->noted_until = now + wait + LONGEST_BACKOFF;
    pthread_mutex_unlock(&client->lock);
    if (worth_a_note)
        bm_note(client->observer, "the hub %s; trying again in %s",
                exchange->wait >= 0 ? "asks for a pause" : "is not answering well", bm_show_seconds(wait).text);
    return now + wait;
}

static void copy_location(bm_client *client, bm_text *to, const bm_text *from) {
    pthread_mutex_lock(&client->lock);
    bm_text_free(to);
    if (from && from->length)
        bm_text_append(to, from->data);
    pthread_mutex_unlock(&client->lock);
}

typedef struct {
    bm_exchange exchange;
    const char *url;
    bm_text *location; /* see bm_remote */
    bm_text current;
    int64_t retries;
} request;

static bool persist(bm_client *client, request *r, bm_error *err) {
    bm_exchange *exchange = &r->exchange;
    bm_wanted *wanted = &exchange->wanted;
    double not_before = 0;
    copy_location(client, &r->current, r->location);
    for (int64_t failures = 0; pause_until(client, exchange, not_before, err);) {
        bool remembered = r->current.length > 0;
        if (!remembered)
            bm_text_append(&r->current, r->url);
        exchange->patience = fmin(ldexp(FIRST_PATIENCE, (int)bm_min(failures, 20)), client->settings->timeout);
        if (!attempt(client, exchange, &r->current, err))
            return false;
        if (wanted->document ? exchange->status == 200 && !*exchange->fault : exchange->received == wanted->bytes) {
            copy_location(client, r->location, bm_equal(r->current.data, r->url) ? NULL : &r->current);
            return true;
        }
        if (exchange->received) {
            wanted->data += exchange->received;
            wanted->offset += exchange->received;
            wanted->bytes -= exchange->received;
        }
        if (exchange->received >= REAL_PROGRESS_BYTES || bm_exchange_is_stopped(exchange)) {
            failures = 0;
            continue;
        }
        if (!remembered && !may_pass(client, exchange))
            return *exchange->fault ? explain_failure(exchange, failures + 1, err)
                                    : explain_refusal(client, exchange, err);
        /* A remembered address may have expired, so its failure only sends us back to the hub. */
        if ((!remembered && ++failures > r->retries) || exchange->wait > LONGEST_WAIT)
            return explain_failure(exchange, bm_max(failures, 1), err);
        if (!remembered || exchange->wait >= 0)
            not_before = schedule_retry(client, exchange, failures);
        bm_text_clear(&r->current);
    }
    return false;
}

static bool run(bm_client *client, request *r, bm_error *err) {
    r->exchange.curl = client->curl;
    r->exchange.settings = client->settings;
    r->exchange.stop[0] = &client->stopped;
    r->exchange.stop[1] = client->observer ? &client->observer->cancelled : NULL;
    bool ok = persist(client, r, err);
    bm_text_free(&r->current);
    return ok;
}

bool bm_client_get(bm_client *client, const char *url, int64_t retries, bm_text *document, bm_text *next_page,
                   bm_error *err) {
    bm_text location = {0};
    request r = {.exchange.wanted.document = document, .url = url, .location = &location, .retries = retries};
    bool ok = run(client, &r, err) && bm_text_check(document, err);
    if (ok && next_page)
        bm_text_append(next_page, bm_text_string(&r.exchange.next));
    bm_text_free(&r.exchange.next);
    bm_text_free(&location);
    return ok && (!next_page || bm_text_check(next_page, err));
}

bool bm_client_token_was_refused(const bm_client *client) {
    return atomic_load(&client->token_refused);
}

bool bm_remote_read(bm_remote *remote, int64_t offset, void *data, int64_t bytes, bm_error *err) {
    request r = {.exchange.wanted = {NULL, data, offset, bytes, remote->size, remote->commit},
                 .url = remote->url,
                 .location = &remote->location,
                 .retries = remote->client->settings->retries};
    bool ok = !bytes || run(remote->client, &r, err);
    if (!ok && err->status == BITMILL_ERROR_INPUT) /* as when a token expires: the work so far is worth keeping */
        err->status = BITMILL_ERROR_IO;
    bm_text_free(&r.exchange.next);
    return ok;
}
