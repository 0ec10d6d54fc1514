/* Python's signal handlers run during long calls, so that Ctrl-C ends them. */
#ifndef RDL_PYTHON_SIGNALS_H
#define RDL_PYTHON_SIGNALS_H

#include <Python.h>
#include <stdbool.h>

/* Serves the default context. It is the module's Py_mod_exec. */
int watch_signals(PyObject *module);

/* An rdl_interrupt_check. If it returns true, a handler's exception is set. */
bool handler_raised(void *user);

#endif
