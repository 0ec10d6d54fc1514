/* Running a converted graph. */
#ifndef ROUNDEL_RUNNER_H
#define ROUNDEL_RUNNER_H

#include <roundel/graph.h>

/* Holds all the memory of a run, so it serves one run at a time. */
typedef struct rdl_runner rdl_runner;

/* Plans a converted graph's runs for the context's backend. The graph and all its runners share one
 * copy of the int8 weights, which lasts until the last of them is freed. The context must outlive
 * the runner. Runs use at most as many threads as the context has now. */
RDL_API rdl_status rdl_runner_create(rdl_context *context, const rdl_graph *converted,
                                     rdl_runner **runner);

/* Frees a runner. NULL is ignored. */
RDL_API void rdl_runner_free(rdl_runner *runner);

/* The arguments of a run. Arrays are dense and row-major, with `batch` samples. One that is written
 * must not overlap any other. */
typedef struct rdl_run {
    size_t struct_size;
    int64_t batch;
    const float *const *inputs; /* One for each input node, in order. */
    float *const *outputs;      /* One for each output node, in order. */
    /* Unless NULL, one for each node: NULL, or an array for its codes if it makes any. */
    void *const *codes;
    double *seconds; /* Unless NULL, gets the time that each node took. */
} rdl_run;

/* Runs the graph on a batch. It allocates nothing, though the library's pool starts its threads
 * when it first needs them. Fails with RDL_UNREPRESENTABLE, naming the index, if an input holds a
 * NaN; or naming the node, if a float tensor that is to be quantized does. */
RDL_API rdl_status rdl_runner_run(rdl_runner *runner, const rdl_run *run);

#endif
