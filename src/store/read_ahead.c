#include "store/read_ahead.h"

#include "base/sizes.h"
#include "base/thread.h"
#include "store/hub/client.h"

#include <stdlib.h>

/* A connection's buffers, certificates and thread. */
static const int64_t CONNECTION_BYTES = 3 * BM_MIB / 2;
static const int64_t SMALLEST_PIECE = 64 * BM_KIB, LARGEST_PIECE = 4 * BM_MIB;

enum { REMEMBERED_MISSES = 8 };

typedef struct {
    bm_stretch stretch;
    int64_t first_piece; /* pieces are numbered through all the stretches */
} listed_stretch;

typedef struct {
    bm_stretch piece; /* of no input while the slot is empty */
    int64_t number;
    char *data;
    bool ready;
    bool ahead;     /* no reader has got this far, so it must stay */
    int users;      /* threads that fill it, wait for it or copy from it */
    uint64_t stamp; /* when it was last of interest */
} slot;

struct bm_read_ahead {
    bm_read_ahead_shape shape;
    listed_stretch *stretches;
    size_t stretch_count;
    int64_t piece_count;
    char *memory;
    pthread_t threads[BM_MOST_CONNECTIONS];
    int thread_count;

    pthread_mutex_t lock;         /* guards what follows */
    pthread_cond_t room, arrival; /* fetchers wait for the one, readers for the other */
    slot *slots;
    slot *recent; /* most reads continue the one before */
    int64_t next; /* the piece to fetch next; -1 before the first read */
    int64_t misses[REMEMBERED_MISSES];
    uint64_t clock, miss_count;
    bool closing, failed;
    bm_error failure;
};

bm_read_ahead_shape bm_read_ahead_shape_for(int64_t memory, int64_t kept, int readers) {
    memory = bm_min(bm_max(memory - kept, BM_LEAST_READ_AHEAD), BM_MOST_READ_AHEAD);
    int64_t fetchers = bm_min(memory / 2 / CONNECTION_BYTES, BM_MOST_CONNECTIONS);
    memory -= fetchers * CONNECTION_BYTES;
    int64_t slots_ahead = 2 * fetchers, least_slots = slots_ahead + bm_max(3 * (int64_t)readers + 4, slots_ahead);
    int64_t piece = bm_min(bm_max(bm_round_down(memory / least_slots, SMALLEST_PIECE), SMALLEST_PIECE), LARGEST_PIECE);
    return (bm_read_ahead_shape){piece, (int)((memory + kept) / piece), (int)slots_ahead, (int)fetchers};
}

/* ---- Pieces ---- */

static bool holds(const bm_stretch *stretch, const bm_input *input, int64_t offset) {
    return stretch->input == input && offset >= stretch->offset && offset - stretch->offset < stretch->bytes;
}

static size_t stretch_of(const bm_read_ahead *ahead, int64_t number) {
    size_t low = 0;
    for (size_t high = ahead->stretch_count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(ahead->stretches[middle].first_piece <= number ? &low : &high) = middle;
    }
    return low;
}

static bm_stretch piece_at(const bm_read_ahead *ahead, int64_t number) {
    const listed_stretch *listed = &ahead->stretches[stretch_of(ahead, number)];
    int64_t skipped = (number - listed->first_piece) * ahead->shape.piece_bytes;
    return (bm_stretch){listed->stretch.input, listed->stretch.offset + skipped,
                        bm_min(listed->stretch.bytes - skipped, ahead->shape.piece_bytes)};
}

/* The piece that holds this byte, or -1. Of several, the one in the stretch nearest to the fetchers. */
static int64_t piece_holding(const bm_read_ahead *ahead, const bm_input *input, int64_t offset) {
    size_t centre = stretch_of(ahead, ahead->next);
    for (size_t step = 0; step < 2 * ahead->stretch_count; step++) {
        size_t i = step % 2 ? centre - step / 2 - 1 : centre + step / 2; /* below 0, it wraps out of range */
        if (i < ahead->stretch_count && holds(&ahead->stretches[i].stretch, input, offset))
            return ahead->stretches[i].first_piece +
                   (offset - ahead->stretches[i].stretch.offset) / ahead->shape.piece_bytes;
    }
    return -1;
}

/* ---- Slots, with the lock held ---- */

static slot *slot_holding(const bm_read_ahead *ahead, const bm_input *input, int64_t offset) {
    for (int i = 0; i < ahead->shape.slots; i++)
        if (holds(&ahead->slots[i].piece, input, offset))
            return &ahead->slots[i];
    return NULL;
}

static slot *stalest_slot(const bm_read_ahead *ahead) {
    slot *stalest = NULL;
    for (slot *s = ahead->slots; s < ahead->slots + ahead->shape.slots; s++)
        if (!s->users && !s->ahead && (!stalest || s->stamp < stalest->stamp))
            stalest = s;
    return stalest;
}

static int count_ahead(const bm_read_ahead *ahead) {
    int count = 0;
    for (int i = 0; i < ahead->shape.slots; i++)
        count += ahead->slots[i].ahead;
    return count;
}

/* The readers have got to this piece, so those up to it may go once they are stale. */
static void reach(bm_read_ahead *ahead, int64_t number) {
    for (slot *s = ahead->slots; s < ahead->slots + ahead->shape.slots; s++) {
        if (s->ahead && s->number <= number) {
            s->ahead = false;
            s->stamp = ++ahead->clock;
        }
    }
    pthread_cond_broadcast(&ahead->room);
}

/* Lets go of the lock meanwhile. */
static void fill(bm_read_ahead *ahead, slot *s, int64_t number, bool early) {
    *s = (slot){piece_at(ahead, number), number, s->data, false, early, 1, ++ahead->clock};
    bm_stretch piece = s->piece;
    bm_error err;
    pthread_mutex_unlock(&ahead->lock);
    bool ok = bm_input_read(piece.input, piece.offset, s->data, piece.bytes, &err);
    pthread_mutex_lock(&ahead->lock);
    if (!ok && !ahead->failed)
        ahead->failure = err;
    ahead->failed |= !ok;
    s->ready = ok;
    s->users--;
    pthread_cond_broadcast(&ahead->arrival);
}

static void *fetch_ahead(void *argument) {
    bm_read_ahead *ahead = argument;
    bm_thread_make_plain();
    pthread_mutex_lock(&ahead->lock);
    while (!ahead->closing && !ahead->failed) {
        bool wanted =
            ahead->next >= 0 && ahead->next < ahead->piece_count && count_ahead(ahead) < ahead->shape.slots_ahead;
        slot *spare = wanted ? stalest_slot(ahead) : NULL;
        if (!spare) {
            pthread_cond_wait(&ahead->room, &ahead->lock);
            continue;
        }
        int64_t number = ahead->next++;
        bm_stretch piece = piece_at(ahead, number);
        slot *held = slot_holding(ahead, piece.input, piece.offset);
        if (held && holds(&held->piece, piece.input, piece.offset + piece.bytes - 1))
            held->stamp = ++ahead->clock;
        else
            fill(ahead, spare, number, true);
    }
    pthread_mutex_unlock(&ahead->lock);
    return NULL;
}

/* A reader wants a piece that is in no slot. One such miss may be a straggler's, but after two in sequence the readers
 * have moved, to go on with an interrupted job or for a second reading, and the fetchers follow. */
static void note_miss(bm_read_ahead *ahead, int64_t number) {
    bool near = ahead->next >= 0 && number >= ahead->next && number - ahead->next < ahead->shape.slots_ahead;
    bool moved = ahead->next < 0;
    for (uint64_t i = 0; i < REMEMBERED_MISSES && i < ahead->miss_count; i++)
        moved |= ahead->misses[i] == number - 1;
    if (near) {
        reach(ahead, number);
    } else if (moved) {
        reach(ahead, INT64_MAX);
        ahead->next = number + 1;
        ahead->miss_count = 0;
    } else {
        ahead->misses[ahead->miss_count++ % REMEMBERED_MISSES] = number;
    }
}

/* The ready slot that holds this byte, for the caller to release. NULL if it is in no stretch or every slot is in use.
 */
static slot *acquire(bm_read_ahead *ahead, const bm_input *input, int64_t offset) {
    bool again = ahead->recent && holds(&ahead->recent->piece, input, offset);
    slot *s = again ? ahead->recent : slot_holding(ahead, input, offset);
    if (!s) {
        int64_t number = piece_holding(ahead, input, offset);
        if (number >= 0)
            note_miss(ahead, number);
        if (number < 0 || !(s = stalest_slot(ahead)))
            return NULL;
        fill(ahead, s, number, false);
    }
    s->users++;
    ahead->recent = s;
    if (s->ahead)
        reach(ahead, s->number);
    while (!s->ready && !ahead->failed)
        pthread_cond_wait(&ahead->arrival, &ahead->lock);
    s->stamp = ++ahead->clock;
    return s;
}

bool bm_read_ahead_read(bm_read_ahead *ahead, const bm_input *input, int64_t offset, void *data, int64_t bytes,
                        bm_error *err) {
    for (int64_t done = 0, taken = 0; done < bytes; done += taken) {
        int64_t at = offset + done;
        pthread_mutex_lock(&ahead->lock);
        slot *s = ahead->failed ? NULL : acquire(ahead, input, at);
        bool failed = ahead->failed;
        if (failed)
            *err = ahead->failure;
        pthread_mutex_unlock(&ahead->lock);
        if (failed || !s)
            return !failed && bm_input_read(input, at, (char *)data + done, bytes - done, err);
        taken = bm_min(bytes - done, s->piece.offset + s->piece.bytes - at);
        memcpy((char *)data + done, s->data + (at - s->piece.offset), (size_t)taken);
        pthread_mutex_lock(&ahead->lock);
        s->users--;
        pthread_mutex_unlock(&ahead->lock);
    }
    return true;
}

/* ---- Starting and ending ---- */

static void number_pieces(bm_read_ahead *ahead, const bm_stretch *stretches, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!stretches[i].bytes)
            continue;
        ahead->stretches[ahead->stretch_count++] = (listed_stretch){stretches[i], ahead->piece_count};
        ahead->piece_count += bm_ceil_div(stretches[i].bytes, ahead->shape.piece_bytes);
    }
}

bm_read_ahead *bm_read_ahead_new(const bm_stretch *stretches, size_t count, bm_read_ahead_shape shape, bm_error *err) {
    bm_read_ahead *ahead = bm_allocate_zeroed(1, sizeof *ahead, err);
    if (!ahead)
        return NULL;
    ahead->shape = shape;
    ahead->next = -1;
    pthread_mutex_init(&ahead->lock, NULL);
    pthread_cond_init(&ahead->room, NULL);
    pthread_cond_init(&ahead->arrival, NULL);
    bool ok = (ahead->stretches = bm_allocate((int64_t)count, sizeof *ahead->stretches, err)) &&
              (ahead->slots = bm_allocate_zeroed(shape.slots, sizeof *ahead->slots, err)) &&
              (ahead->memory = bm_allocate(shape.slots, (size_t)shape.piece_bytes, err));
    if (ok)
        number_pieces(ahead, stretches, count);
    for (int i = 0; ok && i < shape.slots; i++)
        ahead->slots[i].data = ahead->memory + i * shape.piece_bytes;
    for (; ok && ahead->thread_count < shape.fetchers; ahead->thread_count += ok) {
        int cause = pthread_create(&ahead->threads[ahead->thread_count], NULL, fetch_ahead, ahead);
        ok = !cause || bm_fail_system(err, cause, "cannot start a thread to fetch with");
    }
    if (!ok)
        bm_read_ahead_free(ahead);
    return ok ? ahead : NULL;
}

void bm_read_ahead_free(bm_read_ahead *ahead) {
    if (!ahead)
        return;
    pthread_mutex_lock(&ahead->lock);
    ahead->closing = true;
    pthread_cond_broadcast(&ahead->room);
    pthread_mutex_unlock(&ahead->lock);
    for (int i = 0; i < ahead->thread_count; i++)
        pthread_join(ahead->threads[i], NULL);
    pthread_cond_destroy(&ahead->arrival);
    pthread_cond_destroy(&ahead->room);
    pthread_mutex_destroy(&ahead->lock);
    free(ahead->memory);
    free(ahead->slots);
    free(ahead->stretches);
    free(ahead);
}
