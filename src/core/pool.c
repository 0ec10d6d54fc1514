#define _POSIX_C_SOURCE 200809L

#include "core/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "core/clock.h"

enum {
    MAX_WORKERS = RDL_MAX_THREADS - 1,
    MIN_STACK_SIZE = 1 << 20,
    /* About what it costs to sleep and be woken, so polling this long at most doubles that cost. */
    POLL_NANOSECONDS = 50000,
    SERIES_NANOSECONDS = 3 * POLL_NANOSECONDS /* With the earlier call's own time. */
};

/* One call. It lives on its caller's stack, and is in the queue while it has unclaimed tasks. */
typedef struct job {
    rdl_task task;
    void *argument;
    int count;
    int claimed;
    atomic_bool finished;
    int unfinished;
    struct job *next;
} job;

/* `lock` guards all of this and the jobs; the atomics may also be polled without it. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t job_queued;
    pthread_cond_t job_finished;
    job *queue;
    atomic_bool has_work;
    bool stopping;
    int worker_count;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .job_queued = PTHREAD_COND_INITIALIZER,
          .job_finished = PTHREAD_COND_INITIALIZER};

static pthread_t workers[MAX_WORKERS];

static void poll_briefly(const atomic_bool *flag) {
    const int64_t deadline = rdl_nanoseconds() + POLL_NANOSECONDS;
    /* Yielding lets the thread that we wait for run, if it shares our processor. */
    while (!atomic_load(flag) && rdl_nanoseconds() < deadline)
        sched_yield();
}

/* The lock is held for a few instructions at a time, so it is rarely worth sleeping on. */
static void lock_pool(void) {
    for (int attempt = 0; attempt < 64; attempt++) {
        if (pthread_mutex_trylock(&pool.lock) == 0) return;
    }
    pthread_mutex_lock(&pool.lock);
}

static void unlock_pool(void) { pthread_mutex_unlock(&pool.lock); }

/* Where the queue points to `target`; NULL finds its end. */
static job **link_to(const job *target) {
    job **link = &pool.queue;
    while (*link && *link != target)
        link = &(*link)->next;
    return link;
}

/* Called with the lock, which it releases while the task runs. */
static void run_next_task(job *current) {
    const int index = current->claimed++;
    if (current->claimed == current->count) {
        *link_to(current) = current->next;
        atomic_store(&pool.has_work, pool.queue != NULL);
    }
    unlock_pool();
    current->task(current->argument, index);
    lock_pool();
    if (--current->unfinished == 0) {
        /* The job's caller may return as soon as it sees this. */
        atomic_store(&current->finished, true);
        pthread_cond_broadcast(&pool.job_finished);
    }
}

static void *work(void *unused) {
    lock_pool();
    while (!pool.stopping) {
        if (pool.queue) {
            run_next_task(pool.queue);
            continue;
        }
        unlock_pool();
        poll_briefly(&pool.has_work);
        lock_pool();
        if (!pool.queue && !pool.stopping) pthread_cond_wait(&pool.job_queued, &pool.lock);
    }
    unlock_pool();
    return unused;
}

/* Workers inherit a mask that leaves the program's signals to the program's threads. Faults stay
 * unblocked, so that its crash handlers still run. */
static void block_signals(sigset_t *previous) {
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &blocked, previous);
}

static void start_workers(int wanted) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return;
    size_t stack_size = 0;
    pthread_attr_getstacksize(&attributes, &stack_size);
    if (stack_size < MIN_STACK_SIZE) pthread_attr_setstacksize(&attributes, MIN_STACK_SIZE);

    sigset_t previous;
    block_signals(&previous);
    while (pool.worker_count < wanted &&
           pthread_create(&workers[pool.worker_count], &attributes, work, NULL) == 0) {
        pool.worker_count++;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
}

static void wait_until_finished(const job *own) {
    poll_briefly(&own->finished);
    if (atomic_load(&own->finished)) return;

    /* Cancellation would free the job while workers use it. */
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    lock_pool();
    while (!atomic_load(&own->finished))
        pthread_cond_wait(&pool.job_finished, &pool.lock);
    unlock_pool();
    pthread_setcancelstate(cancel_state, &cancel_state);
}

void rdl_pool_run(void *user, int count, rdl_task task, void *argument) {
    (void)user;
    if (count < 1) return;
    job own = {.task = task, .argument = argument, .count = count, .unfinished = count};
    const int helpers = count <= MAX_WORKERS ? count - 1 : MAX_WORKERS;

    lock_pool();
    if (pool.worker_count < helpers && !pool.stopping) start_workers(helpers);
    *link_to(NULL) = &own;
    atomic_store(&pool.has_work, true);
    if (helpers >= pool.worker_count) {
        pthread_cond_broadcast(&pool.job_queued);
    } else {
        for (int i = 0; i < helpers; i++)
            pthread_cond_signal(&pool.job_queued);
    }
    while (own.claimed < count)
        run_next_task(&own);
    unlock_pool();
    wait_until_finished(&own);
}

bool rdl_pool_note_call(void) {
    static _Atomic int64_t before;
    const int64_t now = rdl_nanoseconds();
    return now - atomic_exchange_explicit(&before, now, memory_order_relaxed) < SERIES_NANOSECONDS;
}

/* Only the forking thread exists in the child: the workers and the other callers are gone. */
static void reset_in_child(void) {
    pool.queue = NULL;
    atomic_store(&pool.has_work, false);
    pool.worker_count = 0;
    pthread_cond_init(&pool.job_queued, NULL);
    pthread_cond_init(&pool.job_finished, NULL);
    unlock_pool();
}

/* At load time, because registering on first use could race with a fork. */
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_pool, unlock_pool, reset_in_child);
}

/* No worker may outlive the library's code. Later calls run on their own thread. */
__attribute__((destructor)) static void stop_workers(void) {
    lock_pool();
    pool.stopping = true;
    const int count = pool.worker_count;
    pool.worker_count = 0;
    pthread_cond_broadcast(&pool.job_queued);
    unlock_pool();
    for (int i = 0; i < count; i++)
        pthread_join(workers[i], NULL);
}
