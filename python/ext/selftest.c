/* One backend's self-test: its name, verdict and detail, or None past the last. */
#include "arguments.h"
#include "functions.h"

PyObject *core_selftest(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count) {
    static const char *const verdicts[] = {[RDL_VERDICT_PASSED] = "passed",
                                           [RDL_VERDICT_FAILED] = "FAILED",
                                           [RDL_VERDICT_ABSENT] = "absent"};
    uint64_t index = 0;
    if (!expect_count(count, 1) || !read_integer(arguments[0], "the index", 0, INT32_MAX, &index))
        return NULL;
    rdl_selftest_outcome outcome = {.struct_size = sizeof outcome};
    PyThreadState *state = release_interpreter(PY_SSIZE_T_MAX);
    const rdl_status status = rdl_selftest((size_t)index, &outcome);
    resume_interpreter(state);
    if (status != RDL_OK || outcome.verdict == RDL_VERDICT_END) return none_or_raise(status);
    return Py_BuildValue("sss", outcome.backend, verdicts[outcome.verdict], outcome.detail);
}
