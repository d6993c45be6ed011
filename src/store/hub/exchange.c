#include "store/hub/exchange.h"

#include "base/sizes.h"
#include "base/system.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { LONGEST_DOCUMENT = 32 << 20, LONGEST_IGNORED_BODY = 64 << 10, SIGN_OF_LIFE_BYTES = 1024 };

typedef struct {
    bm_exchange *exchange;
    bool ranged, checked, hung_up;
    char range[96], length[32], encoding[32], commit[80]; /* the answer's headers; empty if absent */
    int64_t expected, ignored;
    double alive_at;
    curl_off_t alive_bytes;
} transfer;

#define FAULT(exchange, ...) snprintf((exchange)->fault, sizeof(exchange)->fault, __VA_ARGS__)

bool bm_is_on_hub(const bm_hub_settings *settings, const char *url) {
    const char *host = strstr(settings->endpoint, "://") + strlen("://");
    size_t length = (size_t)(host - settings->endpoint) + strcspn(host, "/");
    return strncasecmp(url, settings->endpoint, length) == 0 && url[length] == '/';
}

bool bm_exchange_is_stopped(const bm_exchange *exchange) {
    return atomic_load(exchange->stop[0]) || (exchange->stop[1] && atomic_load(exchange->stop[1]));
}

/* ---- The answer's headers ---- */

/* Link: <https://...>; rel="prev", <https://...>; rel="next" */
static void read_link(bm_exchange *exchange, const char *value) {
    for (const char *start = strchr(value, '<'), *end; start && (end = strchr(start, '>'));) {
        const char *following = strchr(end, '<'), *relation = strstr(end, "rel=");
        if (relation && (!following || relation < following) &&
            (bm_starts_with(relation, "rel=\"next\"") || bm_starts_with(relation, "rel=next"))) {
            bm_text_clear(&exchange->next);
            bm_text_append_bytes(&exchange->next, start + 1, (size_t)(end - start - 1));
        }
        start = following;
    }
}

static void read_header(transfer *t, const char *name, const char *value) {
    bm_exchange *exchange = t->exchange;
    const struct {
        const char *name;
        char *to;
        size_t size;
    } kept[] = {
        {"content-range", t->range, sizeof t->range},
        {"content-length", t->length, sizeof t->length},
        {"content-encoding", t->encoding, sizeof t->encoding},
        {"x-repo-commit", t->commit, sizeof t->commit},
        {"x-error-code", exchange->code, sizeof exchange->code},
        {"x-error-message", exchange->message, sizeof exchange->message},
    };
    for (size_t i = 0; i < BM_COUNT(kept); i++)
        if (strcasecmp(name, kept[i].name) == 0)
            snprintf(kept[i].to, kept[i].size, "%s", value);
    if (strcasecmp(name, "link") == 0 && exchange->wanted.document)
        read_link(exchange, value);
    /* RateLimit: "api";r=0;t=55 says that no request remains for 55 seconds. */
    if (strcasecmp(name, "ratelimit") == 0 && strstr(value, "r=0") && strstr(value, "t="))
        exchange->wait = (double)strtol(strstr(value, "t=") + 2, NULL, 10);
}

/* curl_easy_header would do this, but libcurl 7.81, which Ubuntu 22.04 has, does not export it (7.88 does). It would
 * save this one function, and cost those machines the hub. */
static size_t on_header(char *bytes, size_t one, size_t length, void *user) {
    (void)one;
    transfer *t = user;
    bm_text line = {0};
    bm_text_append_bytes(&line, bytes, length);
    if (line.failed)
        return 0;
    line.data[strcspn(line.data, "\r\n")] = '\0';
    char *colon = strchr(line.data, ':'), *space = strchr(line.data, ' ');
    if (bm_starts_with(line.data, "HTTP/") && space) {
        t->exchange->status = strtol(space, NULL, 10);
    } else if (colon) {
        *colon = '\0';
        read_header(t, line.data, colon + 1 + strspn(colon + 1, " \t"));
    }
    bm_text_free(&line);
    return length;
}

/* "bytes 0-7/861". A server may send less than was asked, but from the right place in the right file. */
static bool read_range(transfer *t) {
    const bm_wanted *wanted = &t->exchange->wanted;
    char start[48], total[32], *end = NULL;
    size_t length = (size_t)snprintf(start, sizeof start, "bytes %" PRId64 "-", wanted->offset);
    snprintf(total, sizeof total, "/%" PRId64, wanted->size);
    if (strncasecmp(t->range, start, length) != 0)
        return false;
    int64_t last = strtoll(t->range + length, &end, 10);
    if (end == t->range + length || !bm_equal(end, total) || last < wanted->offset ||
        last - wanted->offset >= wanted->bytes)
        return false;
    t->expected = last - wanted->offset + 1;
    return true;
}

/* Whether the body that follows a 2xx status is what was asked for. */
static bool check_answer(transfer *t) {
    bm_exchange *exchange = t->exchange;
    const bm_wanted *wanted = &exchange->wanted;
    t->checked = true;
    t->expected = wanted->bytes;
    if (*t->encoding && strcasecmp(t->encoding, "identity") != 0)
        FAULT(exchange, "the server encoded its answer as %s unasked", t->encoding);
    else if (t->ranged && exchange->status != 206)
        FAULT(exchange,
              "the server ignores requests for a range of bytes (status %ld, not 206); fetch the model with "
              "`hf download` and give its folder",
              exchange->status);
    else if (!t->ranged && exchange->status != 200)
        FAULT(exchange, "the server answered with status %ld, not 200", exchange->status);
    else if (t->ranged && !read_range(t))
        FAULT(exchange, "asked for the range %" PRId64 "-%" PRId64 "/%" PRId64 ", the server sent '%s'", wanted->offset,
              wanted->offset + wanted->bytes - 1, wanted->size, t->range);
    else if (!wanted->document && *t->length && strtoll(t->length, NULL, 10) != t->expected)
        FAULT(exchange, "expected %" PRId64 " bytes, the server announced %s", t->expected, t->length);
    return !*exchange->fault;
}

/* ---- The body ---- */

static size_t on_body(char *bytes, size_t one, size_t length, void *user) {
    (void)one;
    transfer *t = user;
    bm_exchange *exchange = t->exchange;
    if (exchange->status / 100 != 2) { /* read on, to keep the connection */
        t->hung_up = (t->ignored += (int64_t)length) > LONGEST_IGNORED_BODY;
        return t->hung_up ? 0 : length;
    }
    if (!t->checked && !check_answer(t))
        return 0;
    bm_text *document = exchange->wanted.document;
    if (document ? document->length + length > LONGEST_DOCUMENT : exchange->received + (int64_t)length > t->expected) {
        FAULT(exchange, "the server sent more than was expected");
        exchange->received = 0;
        return 0;
    }
    if (document) {
        bm_text_append_bytes(document, bytes, length);
    } else {
        memcpy(exchange->wanted.data + exchange->received, bytes, length);
        exchange->received += (int64_t)length;
    }
    return length;
}

/* Cancelling needs this callback anyway. CURLOPT_LOW_SPEED_TIME averages over the last seconds: told 1 s, libcurl 7.88
 * takes 6 s to notice a stall that follows a burst. */
static int on_tick(void *user, curl_off_t total, curl_off_t received, curl_off_t to_send, curl_off_t sent) {
    (void)total, (void)to_send, (void)sent;
    transfer *t = user;
    if (received >= t->alive_bytes + SIGN_OF_LIFE_BYTES) {
        t->alive_bytes = received;
        t->alive_at = bm_seconds();
    }
    if (bm_seconds() - t->alive_at > t->exchange->patience)
        FAULT(t->exchange, "the connection stalled for %g s", t->exchange->patience);
    return *t->exchange->fault || bm_exchange_is_stopped(t->exchange);
}

/* ---- The request ---- */

static void configure(transfer *t, CURL *handle) {
    const bm_exchange *exchange = t->exchange;
    const bm_hub_settings *settings = exchange->settings;
    const bm_curl *curl = exchange->curl;
    curl->set(handle, CURLOPT_URL, exchange->url);
    curl->set(handle, CURLOPT_USERAGENT, "bitmill/" BITMILL_VERSION);
    curl->set(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1); /* HTTP/2 buffers outside our memory plan */
    curl->set(handle, CURLOPT_NOSIGNAL, 1L);
    curl->set(handle, CURLOPT_BUFFERSIZE, 128L * 1024);
    curl->set(handle, CURLOPT_MAXCONNECTS, 2L); /* the hub, and where it redirects */
    curl->set(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl->set(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl->set(handle, CURLOPT_HEADERDATA, t);
    curl->set(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl->set(handle, CURLOPT_WRITEDATA, t);
    curl->set(handle, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl->set(handle, CURLOPT_XFERINFODATA, t);
    curl->set(handle, CURLOPT_NOPROGRESS, 0L);
    if (settings->certificate_file ||
        settings->certificate_folder) { /* libcurl has a default for each; NULL clears it */
        curl->set(handle, CURLOPT_CAINFO, settings->certificate_file);
        curl->set(handle, CURLOPT_CAPATH, settings->certificate_folder);
    }
    if (settings->plain_proxy && bm_starts_with(exchange->url, "http://"))
        curl->set(handle, CURLOPT_PROXY, settings->plain_proxy);
    if (t->ranged) {
        char range[48];
        snprintf(range, sizeof range, "%" PRId64 "-%" PRId64, exchange->wanted.offset,
                 exchange->wanted.offset + exchange->wanted.bytes - 1);
        curl->set(handle, CURLOPT_RANGE, range);
    }
}

static CURLcode perform(transfer *t, CURL *handle) {
    const bm_exchange *exchange = t->exchange;
    const bm_curl *curl = exchange->curl;
    struct curl_slist *headers = curl->list_append(NULL, "Accept-Encoding: identity");
    bm_text line = {0};
    bool ready = headers != NULL;
    if (ready && exchange->settings->token && bm_is_on_hub(exchange->settings, exchange->url)) {
        bm_text_format(&line, "Authorization: Bearer %s", exchange->settings->token);
        ready = !line.failed && curl->list_append(headers, line.data);
    }
    curl->set(handle, CURLOPT_HTTPHEADER, headers);
    CURLcode result = ready ? curl->perform(handle) : CURLE_OUT_OF_MEMORY;
    curl->list_free(headers);
    bm_text_free(&line);
    return result;
}

static void conclude(transfer *t, CURL *handle, CURLcode result) {
    bm_exchange *exchange = t->exchange;
    const bm_wanted *wanted = &exchange->wanted;
    const char *target = NULL;
    curl_off_t retry_after = 0;
    exchange->curl->info(handle, CURLINFO_RETRY_AFTER, &retry_after);
    if (retry_after > 0)
        exchange->wait = (double)retry_after;
    if (exchange->status / 100 == 3) {
        exchange->curl->info(handle, CURLINFO_REDIRECT_URL, &target);
        bm_text_clear(&exchange->next);
        bm_text_append(&exchange->next, target ? target : "");
    }
    if (wanted->commit && *t->commit && !bm_equal(t->commit, wanted->commit)) {
        FAULT(exchange, "asked for commit %s, the server sent %s", wanted->commit, t->commit);
        exchange->received = 0;
    }
    if (*exchange->fault)
        return;
    /* libcurl's longer texts can hold a proxy's password or a signed address. */
    if (result != CURLE_OK && !t->hung_up)
        FAULT(exchange, "%s", exchange->curl->describe(result));
    else if (exchange->status / 100 == 2 && (t->checked || check_answer(t)) && !wanted->document &&
             exchange->received < t->expected)
        FAULT(exchange, "the answer ended after %" PRId64 " of %" PRId64 " bytes", exchange->received, t->expected);
    /* With no length and no range, a short answer may be an error page and not the file's start. */
    if (*exchange->fault && !t->ranged && !*t->length)
        exchange->received = 0;
    exchange->final =
        result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE || result == CURLE_URL_MALFORMAT;
}

void bm_exchange_run(bm_exchange *exchange, CURL *handle) {
    const bm_wanted *wanted = &exchange->wanted;
    transfer t = {
        .exchange = exchange, .ranged = !wanted->document && wanted->bytes < wanted->size, .alive_at = bm_seconds()};
    exchange->status = exchange->received = 0;
    exchange->wait = -1;
    *exchange->fault = *exchange->code = *exchange->message = '\0';
    bm_text_clear(&exchange->next);
    if (wanted->document)
        bm_text_clear(wanted->document);
    configure(&t, handle);
    conclude(&t, handle, perform(&t, handle));
    exchange->curl->reset(handle);
}
