/* What the files of the Python agent offer each other. */
#pragma once

#include "api.h"

static inline bool is_at_least(uint64_t version)
{
    return stepdiff_mailbox.version >= version;
}

/* objects.c: values, read without running any of the script's code. */

void put_object(PyObject *object);
/* The text of a `str` that serves as a name. It lasts as long as the object. */
const char *text_of_name(PyObject *name);

/* attributes.c */

/* A walk over an instance's own attributes, which are in `dict` or else in `names` and `values`. */
struct attributes {
    PyObject *dict;
    const PyDictUnicodeEntry *names;
    PyObject **values;
    ptrdiff_t count;
    ptrdiff_t position;
};

struct attributes attributes_of(PyObject *object);
bool next_attribute(struct attributes *attributes, const char **name, PyObject **value);
/* Null if the instance has none of that name. */
PyObject *attribute_named(PyObject *object, const char *name);

/* Has a module's built-in function call `ours` from now on, under its old name and for all who hold
 * it. `definition` must last. Returns the old function, or null if it is not called as `flags` say. */
void *replace_builtin(PyObject *module, const char *name, int flags, PyMethodDef *definition, void *ours);

/* code.c: what is remembered of each code object. */

struct code_variable {
    /* The code object keeps it alive. */
    PyObject *name;
    const char *text;
    enum role role;
    /* Its slot in the frame holds a cell, which holds the value. */
    bool is_cell;
};

struct code_info {
    function_id function;
    uint32_t first_line;
    /* It is `os.environ.__getitem__`, through which every read of the environment goes. */
    bool reads_environment;
    /* It is a function's, and so keeps its locals in slots and not in a dictionary. */
    bool has_slots;
    /* `variables` has one entry for each slot of a frame, and then one for each other name. */
    size_t slot_count;
    size_t count;
    struct code_variable variables[];
};

/* Returns false if the interpreter has no room for more data in its code objects. */
bool prepare_code_infos(void);
/* Never null. */
const struct code_info *code_info_of(PyObject *frame);
/* Whether the frame's function has this name. */
bool is_in_function(PyObject *frame, const char *name);

/* frames.c: where a frame keeps its variables. */

PyObject *globals_of(PyObject *frame);
/* Null, or the dictionary in which a module's or a class's body keeps its names. */
PyObject *namespace_of(PyObject *frame);
/* Null if the slot is unbound. */
PyObject *slot_of(PyObject *frame, size_t index);

/* events.c: each returns whether such events of this code are of any interest. */

bool report_call(PyObject *frame);
bool report_line(PyObject *frame);
/* `result` is null if an exception ends the call. */
bool report_return(PyObject *frame, PyObject *result);
void report_raise(PyObject *frame, PyObject *exception);
void report_uncaught(PyObject *exception, PyObject *traceback);
void report_thread_gap(const char *reason);

/* monitoring.c and settrace.c: the two ways of being told of events. */

void start_monitoring(void);
void start_settrace(void);
/* The script is about to set its own trace function. */
void yield_trace_function(void);
