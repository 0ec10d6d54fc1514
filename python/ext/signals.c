#include "signals.h"

#include <roundel/context.h>

static unsigned long main_thread;

/* No other thread runs handlers, and one that asks for the lock at shutdown never returns. */
bool handler_raised(void *Py_UNUSED(user)) {
    if (PyThread_get_thread_ident() != main_thread) return false;
    const PyGILState_STATE state = PyGILState_Ensure();
    const bool raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return raised;
}

int watch_signals(PyObject *Py_UNUSED(module)) {
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident) main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    rdl_set_interrupt_check(NULL, handler_raised, NULL);
    return PyErr_Occurred() ? -1 : 0;
}
