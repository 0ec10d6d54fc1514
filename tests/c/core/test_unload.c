/* The shared library can be unloaded while its workers are alive. */
#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "support.h"

enum { SIZE = 1 << 20 };

static float values[SIZE];

/* ISO C has no cast from dlsym's result to a function pointer. */
static void look_up(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    EXPECT(address != NULL);
    memcpy(function, &address, sizeof address);
}

static void use_and_unload(void) {
    void *library = dlopen(SHARED_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    EXPECT(library != NULL);
    __typeof__(rdl_set_num_threads) *set_num_threads;
    __typeof__(rdl_scheme_parse) *scheme_parse;
    __typeof__(rdl_scheme_free) *scheme_free;
    __typeof__(rdl_round) *round_tensor;
    look_up(library, "rdl_set_num_threads", (void *)&set_num_threads);
    look_up(library, "rdl_scheme_parse", (void *)&scheme_parse);
    look_up(library, "rdl_scheme_free", (void *)&scheme_free);
    look_up(library, "rdl_round", (void *)&round_tensor);

    rdl_scheme *scheme = NULL;
    const rdl_tensor x = {values, RDL_FLOAT32, 1, (const int64_t[]){SIZE}, NULL};
    values[SIZE - 1] = 3.1f;
    EXPECT_OK(set_num_threads(NULL, 3));
    EXPECT_OK(scheme_parse("e5m2", &scheme));
    EXPECT_OK(round_tensor(NULL, scheme, &x, &x, NULL));
    scheme_free(scheme);
    EXPECT(dlclose(library) == 0);
    EXPECT(values[SIZE - 1] == 3);
}

static void do_nothing(void) {}

int main(void) {
    for (int round = 0; round < 3; round++)
        use_and_unload();
    /* A worker or a fork handler that was left behind would now run unmapped code. */
    nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    run_in_child(do_nothing);
    return EXIT_SUCCESS;
}
