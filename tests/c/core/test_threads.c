/* Calls from several threads at once; with the argument `fork`, from the child of a fork. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

enum { SIZE = 3 << 17, CALLERS = 4 };

static const int64_t shape[] = {SIZE};
static float input[SIZE], wanted[SIZE], outputs[CALLERS][SIZE];
static rdl_scheme *scheme;

static void round_into(rdl_context *context, float *output) {
    const rdl_tensor x = {input, RDL_FLOAT32, 1, shape, NULL};
    const rdl_tensor out = {output, RDL_FLOAT32, 1, shape, NULL};
    memset(output, 0, sizeof wanted);
    EXPECT_OK(rdl_round(context, scheme, &x, &out, NULL));
}

static void expect_right_result(rdl_context *context, float *output) {
    round_into(context, output);
    EXPECT(same_bytes(output, wanted, sizeof wanted));
}

static void *call_beside_others(void *output) {
    EXPECT_TEXT(rdl_last_error(), "");
    for (int round = 0; round < 4; round++) {
        EXPECT_OK(rdl_set_num_threads(NULL, 2 + round));
        expect_right_result(NULL, output);
    }
    EXPECT_INVALID(rdl_set_num_threads(NULL, -2), "-2");
    return NULL;
}

static void test_concurrent_calls(void) {
    EXPECT_INVALID(rdl_set_num_threads(NULL, -1), "-1");
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        EXPECT(pthread_create(&callers[i], NULL, call_beside_others, outputs[i]) == 0);
    }
    for (int i = 0; i < CALLERS; i++)
        EXPECT(pthread_join(callers[i], NULL) == 0);
    EXPECT(strstr(rdl_last_error(), "is -1"));
}

static void call_in_child(void) { expect_right_result(NULL, outputs[0]); }

static void call_in_child_and_grandchild(void) {
    call_in_child();
    run_in_child(call_in_child);
}

static atomic_bool started, stop;

static void *call_until_stopped(void *output) {
    while (!atomic_load(&stop)) {
        expect_right_result(NULL, output);
        atomic_store(&started, true);
    }
    return NULL;
}

static void test_fork_during_a_call(void) {
    pthread_t caller;
    EXPECT(pthread_create(&caller, NULL, call_until_stopped, outputs[1]) == 0);
    while (!atomic_load(&started))
        sched_yield();
    for (int round = 0; round < 10; round++)
        run_in_child(call_in_child);
    atomic_store(&stop, true);
    EXPECT(pthread_join(caller, NULL) == 0);
}

int main(int argc, char **argv) {
    const bool with_forks = argc > 1 && strcmp(argv[1], "fork") == 0;
    if (with_forks && getenv("UNDER_QEMU")) {
        puts("skipped: QEMU 7 aborts when the child of a threaded program starts a thread");
        return EXIT_SKIPPED;
    }
    scheme = parse_scheme("e4m3:group=tensor");
    fill_values(input, SIZE, 1);
    EXPECT_OK(rdl_set_num_threads(NULL, 1));
    round_into(NULL, wanted);

    if (with_forks) {
        EXPECT_OK(rdl_set_num_threads(NULL, 3));
        expect_right_result(NULL, outputs[0]);
        run_in_child(call_in_child_and_grandchild);
        test_fork_during_a_call();
    } else {
        test_concurrent_calls();
    }
    rdl_scheme_free(scheme);
    return EXIT_SUCCESS;
}
