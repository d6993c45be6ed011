#include "base/team.h"

#include "base/sizes.h"

#include <dlfcn.h>
#include <unistd.h>

#define LIBRARY "libbitmill-mpi.so"
#define MESSAGE_BYTES (1024 * BM_MIB) /* MPI counts in an int */

/* The library stays loaded, since it ends MPI when the process exits. */
bool bm_team_join(bm_team *team, bm_error *err) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    const bm_transport *transport = library ? dlsym(library, "bitmill_transport") : NULL;
    if (!transport)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "ranks share tuned rounding through MPI, which cannot be loaded (%s); build bitmill with "
                       "-DBITMILL_MPI=ON, or run one process",
                       dlerror());
    if (!bm_equal(transport->version, BITMILL_VERSION))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, LIBRARY " is of bitmill %s, not %s; install them together",
                       transport->version, BITMILL_VERSION);
    *team = (bm_team){transport->start(), transport, .lock = PTHREAD_MUTEX_INITIALIZER};
    return true;
}

/* ---- Agreeing ---- */

/* What one machine lacks is no reason to remove the work so far, so to the others it is a fault of input and output. */
static bool spread_failure(bm_team *team, int culprit, bool ok, bm_error *err) {
    struct {
        bm_error err;
        char host[256];
    } cause = {0};
    if (team->ranks.own == culprit) {
        cause.err = *err;
        gethostname(cause.host, sizeof cause.host - 1);
    }
    team->broken = true;
    team->transport->send(culprit, BM_ALL_RANKS, &cause, sizeof cause);
    if (!ok)
        return false;
    const bitmill_status status = cause.err.status == BITMILL_CANCELLED ? BITMILL_CANCELLED : BITMILL_ERROR_IO;
    return bm_team_follows(team) ? bm_fail(err, status, "rank %d stops, since rank %d has", team->ranks.own, culprit)
                                 : bm_fail(err, status, "rank %d on %s: %s", culprit, cause.host, cause.err.message);
}

/* `exchange` tells what comes next from anything else. Unless `ok`, `err` has this rank's failure. */
static bool agree(bm_team *team, bool ok, int64_t exchange, int64_t bytes, bm_error *err) {
    if (team->broken)
        return ok && bm_fail(err, BITMILL_ERROR_IO, "another rank has failed");
    int64_t values[] = {ok ? 0 : team->ranks.count - team->ranks.own, exchange, -exchange, bytes, -bytes};
    team->transport->highest(values, BM_COUNT(values));
    if (values[0])
        return spread_failure(team, team->ranks.count - (int)values[0], ok, err);
    team->broken = values[1] != -values[2] || values[3] != -values[4];
    return !team->broken || bm_fail(err, BITMILL_ERROR_IO,
                                    "the ranks are out of step; give each the same bitmill, the same command and the "
                                    "same model");
}

enum { LEAVING = -1, HIGHEST = -2, MERGING = -3 };

bool bm_team_leave(bm_team *team, bool ok, bm_error *err) {
    ok = agree(team, ok, LEAVING, 0, err);
    bm_file_close(&team->post);
    return ok;
}

/* ---- Exchanges ---- */

bool bm_team_send(bm_team *team, int from, int to, void *data, int64_t bytes, bm_error *err) {
    if (!agree(team, true, (int64_t)from * (team->ranks.count + 1) + to + 1, bytes, err))
        return false;
    for (int64_t done = 0; done < bytes; done += MESSAGE_BYTES)
        team->transport->send(from, to, data ? (char *)data + done : NULL, (int)bm_min(MESSAGE_BYTES, bytes - done));
    return true;
}

bool bm_team_tell(bm_team *team, void *data, int64_t bytes, bm_error *err) {
    return !team || bm_team_send(team, BM_LEADER, BM_ALL_RANKS, data, bytes, err);
}

bool bm_team_highest(bm_team *team, int64_t *value, bm_error *err) {
    if (team && !agree(team, true, HIGHEST, 0, err))
        return false;
    if (team)
        team->transport->highest(value, 1);
    return true;
}

bool bm_team_merge(bm_team *team, void *data, int64_t bytes, bm_error *err) {
    if (team && !agree(team, true, MERGING, bytes, err))
        return false;
    for (int64_t done = 0; team && done < bytes; done += MESSAGE_BYTES)
        team->transport->merge((char *)data + done, (int)bm_min(MESSAGE_BYTES, bytes - done));
    return true;
}

/* ---- Letters ---- */

bool bm_team_post(bm_team *team, bm_letter letter, const void *data, bm_error *err) {
    pthread_mutex_lock(&team->lock);
    const int64_t at = team->posted;
    team->posted += (int64_t)sizeof letter + letter.bytes;
    team->largest = bm_max(team->largest, bm_max(letter.bytes, letter.room));
    pthread_mutex_unlock(&team->lock);
    return bm_file_write(&team->post, at, &letter, sizeof letter, err) &&
           bm_file_write(&team->post, at + (int64_t)sizeof letter, data, letter.bytes, err);
}

static bool deliver_from(bm_team *team, int from, void *buffer, bm_receiver *receive, void *context, bm_error *err) {
    const bool sends = team->ranks.own == from;
    int64_t end = team->posted;
    bm_letter letter = {0};
    bool ok = bm_team_send(team, from, BM_ALL_RANKS, &end, sizeof end, err);
    for (int64_t at = 0; ok && at < end; at += (int64_t)sizeof letter + letter.bytes)
        ok = (!sends || (bm_file_read(&team->post, at, &letter, sizeof letter, err) &&
                         bm_file_read(&team->post, at + (int64_t)sizeof letter, buffer, letter.bytes, err))) &&
             bm_team_send(team, from, BM_ALL_RANKS, &letter, sizeof letter, err) &&
             bm_team_send(team, from, BM_LEADER, buffer, letter.bytes, err) &&
             (bm_team_follows(team) || receive(context, &letter, buffer, err));
    return ok;
}

bool bm_team_deliver(bm_team *team, void *buffer, bm_receiver *receive, void *context, bm_error *err) {
    bool ok = true;
    for (int from = BM_LEADER + 1; ok && from < team->ranks.count; from++)
        ok = deliver_from(team, from, buffer, receive, context, err);
    team->posted = team->largest = 0;
    return ok;
}
