/* The thread pool, under concurrent and nested callers, and forks meanwhile. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "core/pool.h"
#include "support.h"

enum { MAX_TASKS = 8, CALLERS = 4 };

static void count_run(void *argument, int index) { ((int *)argument)[index]++; }

static void expect_each_task_runs_once(int count) {
    int runs[MAX_TASKS + 1] = {0};
    rdl_pool_run(NULL, count, count_run, runs);
    for (int i = 0; i <= MAX_TASKS; i++)
        EXPECT(runs[i] == (i < count));
}

static void run_nested(void *argument, int index) {
    expect_each_task_runs_once(index + 2);
    count_run(argument, index);
}

static atomic_int busy_callers;
static atomic_bool forks_done;

static void *call_repeatedly(void *unused) {
    for (int round = 0; round < 200 || !atomic_load(&forks_done); round++) {
        if (round == 100) atomic_fetch_add(&busy_callers, 1);
        expect_each_task_runs_once(round % (MAX_TASKS + 1));
        int runs[3] = {0};
        rdl_pool_run(NULL, 3, run_nested, runs);
        EXPECT(runs[0] == 1 && runs[1] == 1 && runs[2] == 1);
    }
    return unused;
}

static void call_in_child(void) { expect_each_task_runs_once(4); }

static void test_concurrent_callers(void) {
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        EXPECT(pthread_create(&callers[i], NULL, call_repeatedly, NULL) == 0);
    }
    while (atomic_load(&busy_callers) < CALLERS)
        sched_yield();
    /* QEMU 7 aborts when the child of a threaded program starts a thread. */
    for (int round = 0; round < 5 && !getenv("UNDER_QEMU"); round++)
        run_in_child(call_in_child);
    atomic_store(&forks_done, true);
    for (int i = 0; i < CALLERS; i++)
        EXPECT(pthread_join(callers[i], NULL) == 0);
}

typedef struct meeting {
    pthread_t caller;
    atomic_int absent;
    atomic_int finished;
} meeting;

static void pause_past_polling(void) { nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL); }

/* Returns only if every task has a thread of its own. */
static void meet(void *argument, int index) {
    (void)index;
    meeting *state = argument;
    atomic_fetch_sub(&state->absent, 1);
    while (atomic_load(&state->absent) > 0)
        sched_yield();

    const bool is_worker = !pthread_equal(pthread_self(), state->caller);
    sigset_t blocked;
    EXPECT(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0);
    EXPECT(sigismember(&blocked, SIGINT) == is_worker && !sigismember(&blocked, SIGSEGV));
    if (is_worker) pause_past_polling();
    atomic_fetch_add(&state->finished, 1);
}

static void test_sleepers_are_woken(void) {
    const int counts[] = {2, 5, 3, 5};
    for (size_t i = 0; i < COUNT(counts); i++) {
        meeting state = {.caller = pthread_self(), .absent = counts[i]};
        rdl_pool_run(NULL, counts[i], meet, &state);
        EXPECT(atomic_load(&state.finished) == counts[i]);
        pause_past_polling();
    }
}

/* This outranks the pool's own destructor, so it runs after the workers have gone. */
__attribute__((destructor(101))) static void test_call_after_shutdown(void) {
    expect_each_task_runs_once(4);
}

int main(void) {
    sigset_t none;
    sigemptyset(&none);
    EXPECT(pthread_sigmask(SIG_SETMASK, &none, NULL) == 0);
    test_sleepers_are_woken();
    test_concurrent_callers();
    return EXIT_SUCCESS;
}
