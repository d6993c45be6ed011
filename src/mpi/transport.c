#include "base/transport.h"

#include "bitmill.h"

#include <mpi.h>
#include <stdlib.h>
#include <time.h>

enum { EAGER_POLLS = 2000, LONGEST_NAP_NANOSECONDS = 2000000 };

/* A process can start MPI only once, so it stays up for later jobs. */
static void finalize(void) {
    MPI_Finalize();
}

/* MPI_COMM_WORLD may be in use by a program that embeds us. */
static MPI_Comm world;

static bm_ranks start(void) {
    static bm_ranks ranks;
    if (ranks.count)
        return ranks;
    int started = 0, level = 0;
    MPI_Initialized(&started);
    if (!started) {
        MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
        atexit(finalize);
    }
    MPI_Comm machine;
    MPI_Comm_dup(MPI_COMM_WORLD, &world);
    MPI_Comm_set_errhandler(world, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_rank(world, &ranks.own);
    MPI_Comm_size(world, &ranks.count);
    MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_size(machine, &ranks.neighbours);
    MPI_Comm_free(&machine);
    return ranks;
}

/* MPI's own waiting takes a core, and this wait may last for minutes. Naps grow with the time waited so far. */
static void highest(int64_t *values, int count) {
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_MAX, world, &request);
    long nap = 20000;
    for (int done = 0, polls = 0; !done;) {
        MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
        if (done || polls < EAGER_POLLS) {
            polls++;
            continue;
        }
        nanosleep(&(struct timespec){.tv_nsec = nap}, NULL);
        nap += nap < LONGEST_NAP_NANOSECONDS ? nap / 64 : 0;
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void send_bytes(int from, int to, void *data, int bytes) {
    int own = 0;
    MPI_Comm_rank(world, &own);
    if (to == BM_ALL_RANKS)
        MPI_Bcast(data, bytes, MPI_BYTE, from, world);
    else if (own == from)
        MPI_Send(data, bytes, MPI_BYTE, to, 0, world);
    else if (own == to)
        MPI_Recv(data, bytes, MPI_BYTE, from, 0, world, MPI_STATUS_IGNORE);
}

static void merge(void *data, int bytes) {
    MPI_Allreduce(MPI_IN_PLACE, data, bytes, MPI_BYTE, MPI_BOR, world);
}

__attribute__((visibility("default")))
const bm_transport bitmill_transport = {BITMILL_VERSION, start, highest, send_bytes, merge};
