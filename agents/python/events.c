/* Turns what CPython tells of a frame into messages. The GIL lets one thread write at a time. */
#include "python.h"

/* Nothing from here to the end of the event may let another thread run, or start a collection. */
static void begin_frame_event(enum message_kind kind, struct place place)
{
    enter_thread(PyThreadState_GetID(PyThreadState_Get()));
    begin_event(kind, place);
}

static struct place place_of(PyObject *frame, const struct code_info *info)
{
    int line = PyFrame_GetLineNumber(frame);
    return (struct place){
        .function = info->function,
        .line = line > 0 ? (uint32_t)line : info->first_line,
        .frame = (uintptr_t)frame,
    };
}

static void put_variable(enum role role, const char *name, PyObject *object)
{
    if (object != NULL && begin_variable(role, name)) {
        put_object(object);
        end_variable();
    }
}

static PyObject *value_in_slot(PyObject *frame, const struct code_info *info, size_t index)
{
    PyObject *object = slot_of(frame, index);
    if (object != NULL && info->variables[index].is_cell && object->ob_type == &PyCell_Type)
        return ((PyCellObject *)object)->ob_ref;
    return object;
}

/* Null if it is not bound, or if only the script's own code could tell. */
static PyObject *value_by_name(PyObject *frame, const struct code_info *info, PyObject *name)
{
    PyObject *namespace = info->has_slots ? NULL : namespace_of(frame);
    if (namespace != NULL) {
        if (!has_type_flag(namespace, Py_TPFLAGS_DICT_SUBCLASS))
            return NULL;
        PyObject *object = PyDict_GetItem(namespace, name);
        if (object != NULL)
            return object;
    }
    return PyDict_GetItem(globals_of(frame), name);
}

/* Most globals are modules, classes and functions, which would only hide the data. */
static bool is_data(PyObject *object)
{
    const PyTypeObject *type = object->ob_type;
    return type != &PyModule_Type && type != &PyFunction_Type && type != &PyCFunction_Type
        && !has_type_flag(object, Py_TPFLAGS_TYPE_SUBCLASS);
}

/* All locals, and the globals that the code names. */
static void put_variables(PyObject *frame, const struct code_info *info)
{
    if (stepdiff_mailbox.value_depth == NO_VALUES)
        return;
    for (size_t index = 0; index < info->count; index++) {
        const struct code_variable *variable = &info->variables[index];
        if (index < info->slot_count) {
            put_variable(variable->role, variable->text, value_in_slot(frame, info, index));
        } else if (!starts_with(variable->text, "__") || !ends_with(variable->text, "__")) {
            PyObject *object = value_by_name(frame, info, variable->name);
            if (object != NULL && is_data(object))
                put_variable(GLOBAL, variable->text, object);
        }
    }
}

/* `os.environ.copy()` and `os.environ.items()` read every variable, and decide nothing by any. */
static bool is_reading_all(PyObject *frame)
{
    PyObject *caller = PyFrame_GetBack(frame);
    if (caller == NULL)
        return false;
    bool reads_all = is_in_function(caller, "copy") || is_in_function(caller, "__iter__");
    Py_DecRef(caller);
    return reads_all;
}

/* The frame is that of `__getitem__(self, key)`, and `self._data` maps bytes to bytes. */
static void report_environment(PyObject *frame)
{
    PyObject *self = slot_of(frame, 0);
    PyObject *key = slot_of(frame, 1);
    if (self == NULL || key == NULL || is_reading_all(frame))
        return;
    PyObject *data = attribute_named(self, "_data");
    if (data == NULL || !has_type_flag(data, Py_TPFLAGS_DICT_SUBCLASS))
        return;
    if (!has_type_flag(key, Py_TPFLAGS_UNICODE_SUBCLASS))
        return;
    PyObject *name = PyUnicode_EncodeFSDefault(key);
    if (name == NULL) {
        PyErr_Clear();
        return;
    }
    PyObject *value = PyDict_GetItem(data, name);
    if (value == NULL || has_type_flag(value, Py_TPFLAGS_BYTES_SUBCLASS)) {
        enter_thread(PyThreadState_GetID(PyThreadState_Get()));
        report_getenv(PyBytes_AsString(name), value != NULL ? PyBytes_AsString(value) : NULL);
    }
    Py_DecRef(name);
}

bool report_call(PyObject *frame)
{
    const struct code_info *info = code_info_of(frame);
    if (info->reads_environment)
        report_environment(frame);
    if (info->function == NOT_TRACED)
        return info->reads_environment;
    struct place place = {info->function, info->first_line, (uintptr_t)frame, 0};
    begin_frame_event(MESSAGE_CALL, place);
    for (size_t index = 0; index < info->slot_count; index++) {
        if (info->variables[index].role == PARAMETER)
            put_variable(PARAMETER, info->variables[index].text, value_in_slot(frame, info, index));
    }
    end_event();
    return true;
}

bool report_line(PyObject *frame)
{
    const struct code_info *info = code_info_of(frame);
    if (info->function == NOT_TRACED)
        return false;
    begin_frame_event(MESSAGE_STATEMENT, place_of(frame, info));
    put_variables(frame, info);
    end_event();
    return true;
}

/* It has the variables too, or what the last statement did to them would never show. */
bool report_return(PyObject *frame, PyObject *result)
{
    const struct code_info *info = code_info_of(frame);
    if (info->function == NOT_TRACED)
        return false;
    begin_frame_event(MESSAGE_RETURN, place_of(frame, info));
    put_variable(RESULT, "return", result);
    put_variables(frame, info);
    end_event();
    return true;
}

/* Loops and `await` end with these, and whether CPython tells of that depends on its version. */
static bool ends_iteration(PyObject *exception)
{
    PyObject *type = (PyObject *)exception->ob_type;
    return type == PyExc_StopIteration || type == PyExc_StopAsyncIteration
        || type == PyExc_GeneratorExit;
}

void report_raise(PyObject *frame, PyObject *exception)
{
    const struct code_info *info = code_info_of(frame);
    if (info->function == NOT_TRACED || ends_iteration(exception))
        return;
    begin_frame_event(MESSAGE_RAISE, place_of(frame, info));
    put_variable(RESULT, "error", exception);
    end_event();
}

/* It stands at the innermost traced line of the traceback. */
void report_uncaught(PyObject *exception, PyObject *traceback)
{
    struct place place = {.function = NOT_TRACED};
    Py_IncRef(traceback);
    while (traceback != NULL && is_equal(traceback->ob_type->tp_name, "traceback")) {
        PyObject *frame = PyObject_GetAttrString(traceback, "tb_frame");
        PyObject *line = frame != NULL ? PyObject_GetAttrString(traceback, "tb_lineno") : NULL;
        PyObject *next = line != NULL ? PyObject_GetAttrString(traceback, "tb_next") : NULL;
        if (next != NULL && has_type_flag(line, Py_TPFLAGS_LONG_SUBCLASS)) {
            function_id function = code_info_of(frame)->function;
            if (function != NOT_TRACED)
                place = (struct place){.function = function, .line = (uint32_t)PyLong_AsLong(line)};
        }
        Py_DecRef(frame);
        Py_DecRef(line);
        Py_DecRef(traceback);
        traceback = next;
    }
    Py_DecRef(traceback);
    PyErr_Clear();
    if (place.function != NOT_TRACED) {
        begin_frame_event(MESSAGE_UNCAUGHT, place);
        put_variable(RESULT, "error", exception);
        end_event();
    }
}

void report_thread_gap(const char *reason)
{
    enter_thread(PyThreadState_GetID(PyThreadState_Get()));
    report_gap(reason);
}
