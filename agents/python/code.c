/* What is remembered of each code object. It is kept in the object's `co_extra`, which exists for
 * this, and is freed with it. */
#include "python.h"

static ptrdiff_t extra_index;
static int (*get_extra)(PyObject *code, ptrdiff_t index, void **extra);
static int (*set_extra)(PyObject *code, ptrdiff_t index, void *extra);

/* Shared by all code that has no variables to show. */
static struct code_info untraced;

static void free_info(void *info)
{
    if (info != &untraced)
        PyMem_RawFree(info);
}

bool prepare_code_infos(void)
{
    if (is_at_least(312)) {
        get_extra = PyUnstable_Code_GetExtra;
        set_extra = PyUnstable_Code_SetExtra;
        extra_index = PyUnstable_Eval_RequestCodeExtraIndex(free_info);
    } else {
        get_extra = _PyCode_GetExtra;
        set_extra = _PyCode_SetExtra;
        extra_index = _PyEval_RequestCodeExtraIndex(free_info);
    }
    return extra_index >= 0;
}

static long number_attribute(PyObject *code, const char *name)
{
    PyObject *attribute = PyObject_GetAttrString(code, name);
    if (attribute == NULL) {
        PyErr_Clear();
        return 0;
    }
    long number = PyLong_AsLong(attribute);
    Py_DecRef(attribute);
    return number;
}

/* The text lasts as long as the code object, which holds the attribute. */
static const char *text_attribute(PyObject *code, const char *name)
{
    PyObject *attribute = PyObject_GetAttrString(code, name);
    if (attribute == NULL) {
        PyErr_Clear();
        return "";
    }
    const char *text = text_of_name(attribute);
    Py_DecRef(attribute);
    return text;
}

bool is_in_function(PyObject *frame, const char *name)
{
    PyObject *code = PyFrame_GetCode(frame);
    bool is_named = is_equal(text_attribute(code, "co_name"), name);
    Py_DecRef(code);
    return is_named;
}

static struct code_variable *find_variable(struct code_info *info, const char *text)
{
    for (size_t index = 0; index < info->count; index++) {
        if (is_equal(info->variables[index].text, text))
            return &info->variables[index];
    }
    return NULL;
}

/* The attributes that list a code object's names. The first three are in the order of the slots. */
enum name_list { VARNAMES, CELLVARS, FREEVARS, NAMES, NAME_LISTS };
static const char *const NAME_ATTRIBUTES[] = {"co_varnames", "co_cellvars", "co_freevars", "co_names"};

static void add_name(struct code_info *info, enum name_list list, PyObject *name, size_t parameters)
{
    struct code_variable variable = {
        .name = name,
        .text = text_of_name(name),
        .role = info->count < parameters ? PARAMETER : LOCAL,
        .is_cell = list == CELLVARS || list == FREEVARS,
    };
    if (list == NAMES) {
        if (info->has_slots && find_variable(info, variable.text) != NULL)
            return;
        variable.role = GLOBAL;
    } else if (list == FREEVARS) {
        variable.role = GLOBAL;
    } else if (list == CELLVARS) {
        /* A parameter that a closure uses is in both lists. From 3.11 on it has one slot. Before, it
         * has two, of which the first is emptied. */
        struct code_variable *parameter = find_variable(info, variable.text);
        if (parameter != NULL && is_at_least(311)) {
            parameter->is_cell = true;
            return;
        }
        if (parameter != NULL)
            variable.role = parameter->role;
    }
    info->variables[info->count++] = variable;
    if (list != NAMES)
        info->slot_count = info->count;
}

/* Null if memory has run out. */
static struct code_info *list_variables(PyObject *code)
{
    PyObject *lists[NAME_LISTS];
    size_t count = 0;
    bool has_all = true;
    for (enum name_list list = 0; list < NAME_LISTS; list++) {
        lists[list] = has_all ? PyObject_GetAttrString(code, NAME_ATTRIBUTES[list]) : NULL;
        has_all = lists[list] != NULL;
        if (has_all)
            count += (size_t)PyTuple_Size(lists[list]);
    }
    struct code_info *info = NULL;
    if (has_all)
        info = PyMem_RawCalloc(1, sizeof *info + count * sizeof info->variables[0]);
    if (info != NULL) {
        long flags = number_attribute(code, "co_flags");
        long parameters = number_attribute(code, "co_argcount")
            + number_attribute(code, "co_kwonlyargcount") + ((flags & CO_VARARGS) != 0)
            + ((flags & CO_VARKEYWORDS) != 0);
        info->has_slots = (flags & CO_OPTIMIZED) != 0;
        for (enum name_list list = 0; list < NAME_LISTS; list++) {
            for (ptrdiff_t index = 0; index < PyTuple_Size(lists[list]); index++)
                add_name(info, list, PyTuple_GetItem(lists[list], index), (size_t)parameters);
        }
    }
    for (enum name_list list = 0; list < NAME_LISTS; list++)
        Py_DecRef(lists[list]);
    PyErr_Clear();
    return info;
}

static bool is_in_main_module(PyObject *frame)
{
    PyObject *name = PyDict_GetItemString(globals_of(frame), "__name__");
    return name != NULL && is_equal(text_of_name(name), "__main__");
}

static struct code_info *describe(PyObject *frame, PyObject *code)
{
    const char *file = text_attribute(code, "co_filename");
    const char *name = text_attribute(code, "co_name");
    bool is_in_os = ends_with(file, "/os.py") || is_equal(file, "<frozen os>");
    bool reads_environment = is_in_os && is_equal(name, "__getitem__");
    if (is_at_least(311))
        name = text_attribute(code, "co_qualname");
    uint32_t first_line = (uint32_t)number_attribute(code, "co_firstlineno");
    bool is_main = is_in_main_module(frame);

    enter_thread(PyThreadState_GetID(PyThreadState_Get()));
    function_id function = ask_about_function(file, name, first_line, is_main);
    if (function == NOT_TRACED && !reads_environment)
        return &untraced;
    struct code_info *info = list_variables(code);
    if (info == NULL) {
        report_thread_gap("Python ran out of memory, so a function is not traced");
        return &untraced;
    }
    info->function = function;
    info->first_line = first_line;
    info->reads_environment = reads_environment;
    return info;
}

const struct code_info *code_info_of(PyObject *frame)
{
    if (!is_tracing)
        return &untraced;
    PyObject *code = PyFrame_GetCode(frame);
    void *info = NULL;
    get_extra(code, extra_index, &info);
    if (info == NULL) {
        void *described = describe(frame, code);
        /* Allocating may have started a collection, during which another thread may have got here. */
        get_extra(code, extra_index, &info);
        if (info != NULL) {
            free_info(described);
        } else if (set_extra(code, extra_index, described) == 0) {
            info = described;
        } else {
            PyErr_Clear();
            free_info(described);
            info = &untraced;
        }
    }
    Py_DecRef(code);
    return info;
}
