/* Before 3.12, events come from the trace function, of which each thread has one.
 *
 * Ours has no Python object, so `sys.gettrace()` stays `None`. A thread can only set its own, and
 * CPython tells nobody when a new thread starts to run. So while we await one, we take the place of
 * the function that evaluates frames (PEP 523). We give that back at once, because in 3.11 it makes
 * each Python call use the C stack. */
#include "python.h"

/* The key in a thread's private dictionary that says that we have looked at its trace function. */
static const char SEEN[] = "stepdiff";

static size_t awaited_threads;
static bool is_setting_trace;

static int on_event(PyObject *unused __attribute__((unused)), PyObject *frame, int what,
                    PyObject *argument)
{
    if (what == PyTrace_LINE)
        report_line(frame);
    else if (what == PyTrace_CALL)
        report_call(frame);
    else if (what == PyTrace_RETURN)
        report_return(frame, argument);
    else if (what == PyTrace_EXCEPTION)
        report_raise(frame, PyTuple_GetItem(argument, 1));
    return 0;
}

static bool has_trace_function(void)
{
    PyObject *gettrace = PySys_GetObject("gettrace");
    if (gettrace == NULL || gettrace->ob_type != &PyCFunction_Type)
        return true;
    PyObject *function = PyObject_CallNoArgs(gettrace);
    Py_DecRef(function);
    return function != &_Py_NoneStruct;
}

static void report_foreign_trace_function(void)
{
    report_thread_gap("the script has called sys.settrace, as coverage and pdb do, and its lines are "
                      "not traced while that function is set; Python 3.12 can run both");
}

/* Returns whether the running thread had not been looked at. */
static bool trace_this_thread(void)
{
    PyObject *dict = PyThreadState_GetDict();
    if (dict == NULL || PyDict_GetItemString(dict, SEEN) != NULL)
        return false;
    PyDict_SetItemString(dict, SEEN, &_Py_TrueStruct);
    if (has_trace_function()) {
        report_foreign_trace_function();
    } else {
        is_setting_trace = true;
        PyEval_SetTrace(on_event, NULL);
        is_setting_trace = false;
    }
    PyErr_Clear();
    return true;
}

static void stop_awaiting_thread(void)
{
    if (awaited_threads > 0 && --awaited_threads == 0)
        _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), _PyEval_EvalFrameDefault);
}

static PyObject *evaluate_frame(PyThreadState *thread, void *frame, int is_throwing)
{
    /* An exception that is being thrown into a generator must not be disturbed. */
    if (!is_throwing && trace_this_thread())
        stop_awaiting_thread();
    return _PyEval_EvalFrameDefault(thread, frame, is_throwing);
}

static void await_thread(void)
{
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    EvalFunction *current = _PyInterpreterState_GetEvalFrameFunc(interpreter);
    if (current != evaluate_frame && current != _PyEval_EvalFrameDefault) {
        report_thread_gap("another tool evaluates Python's frames, so new threads are not traced; "
                          "Python 3.12 can run both");
        return;
    }
    awaited_threads++;
    _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate_frame);
}

/* The script may only be clearing the function, so the thread is looked at again at its next call. */
void yield_trace_function(void)
{
    PyObject *dict = PyThreadState_GetDict();
    if (is_setting_trace || dict == NULL || PyDict_GetItemString(dict, SEEN) == NULL)
        return;
    report_foreign_trace_function();
    PyDict_DelItemString(dict, SEEN);
    await_thread();
}

typedef PyObject *TupleFunction(PyObject *self, PyObject *arguments);
static TupleFunction *real_start_new_thread;

/* 3.9 and 3.10 have no audit event for this. */
static PyObject *start_new_thread(PyObject *self, PyObject *arguments)
{
    /* A subinterpreter's function is another object, so this is the traced interpreter. */
    bool is_awaited = is_tracing;
    if (is_awaited)
        await_thread();
    PyObject *thread = real_start_new_thread(self, arguments);
    if (is_awaited && thread == NULL)
        stop_awaiting_thread();
    return thread;
}

void start_settrace(void)
{
    static PyMethodDef replacement;
    PyObject *modules = PySys_GetObject("modules");
    PyObject *module = modules != NULL ? PyDict_GetItemString(modules, "_thread") : NULL;
    real_start_new_thread = replace_builtin(module, "start_new_thread", METH_VARARGS, &replacement,
                                            start_new_thread);
    trace_this_thread();
    if (real_start_new_thread == NULL)
        report_thread_gap("_thread.start_new_thread has been replaced, so new threads are not traced");
}
