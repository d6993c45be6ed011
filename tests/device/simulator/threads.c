#include "threads.h"

#include <ucontext.h>

enum { MOST_THREADS = 256, STACK_BYTES = 64 << 10 };

typedef enum { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED } thread_state;

bool threads_run_backward;

static struct {
    void (*kernel)(void *context);
    void *context;
    unsigned running;
    ucontext_t scheduler;
    struct {
        ucontext_t place;
        thread_state state;
        unsigned shuffles;
        float offered[2]; /* by turns, since a thread may reach the next shuffle before others have read this one */
        char stack[STACK_BYTES];
    } threads[MOST_THREADS];
} block;

unsigned running_thread(void) {
    return block.running;
}

static void wait_as(thread_state state) {
    block.threads[block.running].state = state;
    swapcontext(&block.threads[block.running].place, &block.scheduler);
}

void meet_warp(void) {
    wait_as(AT_WARP_BARRIER);
}

void meet_block(void) {
    wait_as(AT_BLOCK_BARRIER);
}

float shuffle(float value, int lane) {
    const unsigned self = block.running, turn = block.threads[self].shuffles++ % 2;
    block.threads[self].offered[turn] = value;
    meet_warp();
    return block.threads[self - self % WARP_THREADS + (unsigned)lane].offered[turn];
}

static void run_thread(void) {
    block.kernel(block.context);
    wait_as(FINISHED);
}

static void start(unsigned thread) {
    ucontext_t *place = &block.threads[thread].place;
    getcontext(place);
    place->uc_stack = (stack_t){.ss_sp = block.threads[thread].stack, .ss_size = STACK_BYTES};
    makecontext(place, run_thread, 0);
    block.threads[thread].state = READY;
    block.threads[thread].shuffles = 0;
}

/* Gives whether all of these threads were in the state, and if so makes them ready. */
static bool release(unsigned first, unsigned count, thread_state state) {
    for (unsigned i = first; i < first + count; i++)
        if (block.threads[i].state != state)
            return false;
    for (unsigned i = first; i < first + count; i++)
        block.threads[i].state = READY;
    return true;
}

/* Until it waits for other warps. */
static void run_warp(unsigned first) {
    do {
        for (unsigned i = 0; i < WARP_THREADS; i++) {
            block.running = first + (threads_run_backward ? WARP_THREADS - 1 - i : i);
            swapcontext(&block.scheduler, &block.threads[block.running].place);
        }
    } while (release(first, WARP_THREADS, AT_WARP_BARRIER));
}

bool run_block(unsigned threads, void (*kernel)(void *context), void *context) {
    if (threads > MOST_THREADS || threads % WARP_THREADS)
        return false;
    block.kernel = kernel;
    block.context = context;
    for (unsigned i = 0; i < threads; i++)
        start(i);
    do {
        for (unsigned done = 0; done < threads; done += WARP_THREADS)
            run_warp(threads_run_backward ? threads - WARP_THREADS - done : done);
    } while (release(0, threads, AT_BLOCK_BARRIER));
    return release(0, threads, FINISHED);
}
