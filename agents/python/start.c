/* The Python agent's way in. An audit hook is the one thing that can be added before CPython has
 * initialised itself, and it is told when the script is about to run. */
#include "python.h"

/* Null until the script starts. Subinterpreters are not traced. */
static PyInterpreterState *traced_interpreter;

static bool starts_script(const char *event)
{
    return is_equal(event, "cpython.run_file") || is_equal(event, "cpython.run_module")
        || is_equal(event, "cpython.run_command") || is_equal(event, "cpython.run_stdin");
}

static void start(void)
{
    if (!prepare_code_infos()) {
        report_thread_gap("other tools have taken all of co_extra, so the script's lines are not "
                          "traced; use --lines native");
        is_tracing = false;
        return;
    }
    traced_interpreter = PyInterpreterState_Get();
    if (is_at_least(312))
        start_monitoring();
    else
        start_settrace();
}

static int on_audit(const char *event, PyObject *arguments, void *unused __attribute__((unused)))
{
    /* The arguments of `sys.excepthook` are the hook, the type, the value and the traceback. */
    enum { EXCEPTION = 2, TRACEBACK = 3 };
    if (!is_tracing)
        return 0;
    if (traced_interpreter == NULL) {
        if (starts_script(event))
            start();
        return 0;
    }
    bool is_uncaught = is_equal(event, "sys.excepthook");
    bool sets_trace = !is_at_least(312) && is_equal(event, "sys.settrace");
    if (!(is_uncaught || sets_trace) || PyInterpreterState_Get() != traced_interpreter)
        return 0;
    if (sets_trace)
        yield_trace_function();
    else if (PyTuple_Size(arguments) > TRACEBACK)
        report_uncaught(PyTuple_GetItem(arguments, EXCEPTION), PyTuple_GetItem(arguments, TRACEBACK));
    return 0;
}

/* Link-time optimisation may have inlined any function of CPython's, but not this one. */
WRAP(int, __libc_start_main, void *run, int argc, char **argv, void *init, void *fini,
     void *loader_fini, void *stack_end)
{
    PySys_AddAuditHook(on_audit, NULL);
    return original___libc_start_main(run, argc, argv, init, fini, loader_fini, stack_end);
}
