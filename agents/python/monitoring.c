/* From 3.12 on, events come from `sys.monitoring`. It covers all threads, leaves `sys.settrace` to
 * the script, and stops calling us for code that is not traced. */
#include "python.h"

/* Of the six tool ids, only 3 and 4 have no customary owner. */
enum { TOOL_ID = 4 };

static PyObject *monitoring;
static PyObject *disable;
static bool has_tool_id;

static PyObject *answer(bool is_wanted)
{
    PyObject *result = is_wanted ? &_Py_NoneStruct : disable;
    Py_IncRef(result);
    return result;
}

/* Each callback is given the code, an offset or a line, and for some events a value. */
enum { VALUE_ARGUMENT = 2 };
#define CALLBACK(name) \
    static PyObject *name(PyObject *self __attribute__((unused)), \
                          PyObject *const *arguments __attribute__((unused)), \
                          ptrdiff_t count __attribute__((unused)))

CALLBACK(on_start)
{
    PyObject *frame = PyEval_GetFrame();
    return answer(frame == NULL || report_call(frame));
}

CALLBACK(on_line)
{
    PyObject *frame = PyEval_GetFrame();
    return answer(frame == NULL || report_line(frame));
}

CALLBACK(on_return)
{
    PyObject *frame = PyEval_GetFrame();
    return answer(frame == NULL || report_return(frame, arguments[VALUE_ARGUMENT]));
}

/* The three events of exceptions cannot be disabled. */

CALLBACK(on_throw)
{
    PyObject *frame = PyEval_GetFrame();
    if (frame != NULL)
        report_call(frame);
    return answer(true);
}

CALLBACK(on_raise)
{
    PyObject *frame = PyEval_GetFrame();
    if (frame != NULL)
        report_raise(frame, arguments[VALUE_ARGUMENT]);
    return answer(true);
}

CALLBACK(on_unwind)
{
    PyObject *frame = PyEval_GetFrame();
    if (frame != NULL)
        report_return(frame, NULL);
    return answer(true);
}

/* Each is named after its event in `sys.monitoring.events`. */
static PyMethodDef callbacks[] = {
    {"PY_START", on_start, METH_FASTCALL, NULL},   {"PY_RESUME", on_start, METH_FASTCALL, NULL},
    {"LINE", on_line, METH_FASTCALL, NULL},        {"PY_RETURN", on_return, METH_FASTCALL, NULL},
    {"PY_YIELD", on_return, METH_FASTCALL, NULL},  {"PY_THROW", on_throw, METH_FASTCALL, NULL},
    {"RAISE", on_raise, METH_FASTCALL, NULL},      {"PY_UNWIND", on_unwind, METH_FASTCALL, NULL},
};

/* Takes the result of a call, and returns whether that succeeded. */
static bool has_succeeded(PyObject *result)
{
    if (result == NULL)
        PyErr_Clear();
    Py_DecRef(result);
    return result != NULL;
}

/* Registers or removes all callbacks, and turns their events on or off. */
static bool set_callbacks(bool are_wanted)
{
    PyObject *events = PyObject_GetAttrString(monitoring, "events");
    bool is_fine = events != NULL;
    long all_events = 0;
    for (size_t index = 0; index < COUNT_OF(callbacks) && is_fine; index++) {
        PyObject *event = PyObject_GetAttrString(events, callbacks[index].ml_name);
        PyObject *callback = PyCMethod_New(&callbacks[index], NULL, NULL, NULL);
        is_fine = event != NULL && callback != NULL
            && has_succeeded(PyObject_CallMethod(monitoring, "register_callback", "iOO", TOOL_ID,
                                                 event, are_wanted ? callback : &_Py_NoneStruct));
        if (is_fine && are_wanted)
            all_events |= PyLong_AsLong(event);
        Py_DecRef(event);
        Py_DecRef(callback);
    }
    Py_DecRef(events);
    PyErr_Clear();
    return is_fine
        && has_succeeded(PyObject_CallMethod(monitoring, "set_events", "il", TOOL_ID, all_events));
}

static FastFunction *real_use_tool_id;

/* Takes the place of `sys.monitoring.use_tool_id`, which would fail for an id that we hold. */
static PyObject *give_up_tool_id(PyObject *self, PyObject *const *arguments, ptrdiff_t count)
{
    int overflow;
    if (has_tool_id && count > 0 && has_type_flag(arguments[0], Py_TPFLAGS_LONG_SUBCLASS)
        && PyLong_AsLongLongAndOverflow(arguments[0], &overflow) == TOOL_ID) {
        has_tool_id = false;
        set_callbacks(false);
        has_succeeded(PyObject_CallMethod(monitoring, "restart_events", NULL));
        has_succeeded(PyObject_CallMethod(monitoring, "free_tool_id", "i", TOOL_ID));
        report_thread_gap("the script has taken tool id 4 of sys.monitoring, so its lines are no "
                          "longer traced; have it use another id");
    }
    return real_use_tool_id(self, arguments, count);
}

void start_monitoring(void)
{
    monitoring = PySys_GetObject("monitoring");
    Py_IncRef(monitoring);
    disable = monitoring != NULL ? PyObject_GetAttrString(monitoring, "DISABLE") : NULL;
    has_tool_id = disable != NULL
        && has_succeeded(PyObject_CallMethod(monitoring, "use_tool_id", "is", TOOL_ID, "stepdiff"));
    if (has_tool_id && set_callbacks(true)) {
        static PyMethodDef replacement;
        real_use_tool_id = replace_builtin(monitoring, "use_tool_id", METH_FASTCALL, &replacement,
                                           give_up_tool_id);
        return;
    }
    PyErr_Clear();
    report_thread_gap("tool id 4 of sys.monitoring is in use, so the script's lines are not traced; "
                      "turn off the tool that has it, or use --lines native");
}
