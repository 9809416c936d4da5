/* What the agent uses of CPython 3.9 to 3.15, with the GIL. The names are CPython's own. */
#pragma once

#include "../agent.h"

typedef struct PyTypeObject PyTypeObject;
typedef struct {
    ptrdiff_t ob_refcnt;
    PyTypeObject *ob_type;
} PyObject;

typedef struct {
    const char *name;
    int type;
    ptrdiff_t offset;
    int flags;
    const char *doc;
} PyMemberDef;
/* The `type` of a member that `__slots__` has made. */
enum { T_OBJECT_EX = 16 };

struct PyTypeObject {
    PyObject ob_base;
    ptrdiff_t ob_size;
    const char *tp_name;
    ptrdiff_t tp_basicsize;
    void *unused_before_flags[16];
    unsigned long tp_flags;
    void *unused_before_members[8];
    PyMemberDef *tp_members;
    void *tp_getset;
    PyTypeObject *tp_base;
};

enum {
    Py_TPFLAGS_INLINE_VALUES = 1 << 2,
    Py_TPFLAGS_MANAGED_DICT = 1 << 4,
    Py_TPFLAGS_HEAPTYPE = 1 << 9,
    Py_TPFLAGS_LONG_SUBCLASS = 1 << 24,
    Py_TPFLAGS_LIST_SUBCLASS = 1 << 25,
    Py_TPFLAGS_TUPLE_SUBCLASS = 1 << 26,
    Py_TPFLAGS_BYTES_SUBCLASS = 1 << 27,
    Py_TPFLAGS_UNICODE_SUBCLASS = 1 << 28,
    Py_TPFLAGS_DICT_SUBCLASS = 1 << 29,
    Py_TPFLAGS_BASE_EXC_SUBCLASS = 1 << 30,
};
#define Py_TPFLAGS_TYPE_SUBCLASS (1UL << 31)

static inline bool has_type_flag(const PyObject *object, unsigned long flag)
{
    return (object->ob_type->tp_flags & flag) != 0;
}

typedef struct {
    PyObject ob_base;
    PyObject *ob_ref;
} PyCellObject;

typedef struct {
    PyObject ob_base;
    PyObject *dict;
    PyObject *args;
} PyBaseExceptionObject;

typedef struct {
    PyObject ob_base;
    ptrdiff_t length;
    ptrdiff_t hash;
    uint32_t state;
} PyASCIIObject;
enum { STATE_IS_ASCII = 1 << 6 };

typedef struct {
    PyObject ob_base;
    ptrdiff_t fill;
    ptrdiff_t used;
    ptrdiff_t mask;
    /* An entry whose key was removed has the hash -1. */
    struct {
        PyObject *key;
        ptrdiff_t hash;
    } *table;
} PySetObject;

typedef struct {
    PyObject ob_base;
    PyObject *start;
    PyObject *stop;
    PyObject *step;
} rangeobject;

/* The names that a class keeps for its instances, from 3.11 on. The entries follow the indices. */
typedef struct {
    ptrdiff_t dk_refcnt;
    uint8_t dk_log2_size;
    uint8_t dk_log2_index_bytes;
    uint8_t dk_kind;
    uint32_t dk_version;
    ptrdiff_t dk_usable;
    ptrdiff_t dk_nentries;
    char dk_indices[];
} PyDictKeysObject;

typedef struct {
    PyObject *me_key;
    PyObject *me_value;
} PyDictUnicodeEntry;

/* As it is from 3.13 on. */
typedef struct {
    uint8_t capacity;
    uint8_t size;
    uint8_t embedded;
    uint8_t valid;
    PyObject *values[];
} PyDictValues;

/* A date has the first four bytes of `data`. */
typedef struct {
    PyObject ob_base;
    ptrdiff_t hashcode;
    char hastzinfo;
    /* The year in two bytes, month, day, hour, minute, second, and microseconds in three bytes. */
    unsigned char data[10];
} PyDateTime_DateTime;

typedef struct {
    PyObject ob_base;
    ptrdiff_t hashcode;
    int days;
    int seconds;
    int microseconds;
} PyDateTime_Delta;

typedef PyObject *FastFunction(PyObject *self, PyObject *const *arguments, ptrdiff_t count);
typedef struct {
    const char *ml_name;
    /* Its type depends on `ml_flags`. */
    void *ml_meth;
    int ml_flags;
    const char *ml_doc;
} PyMethodDef;
enum { METH_VARARGS = 0x1, METH_FASTCALL = 0x80 };

typedef struct {
    PyObject ob_base;
    PyMethodDef *m_ml;
} PyCFunctionObject;

enum { CO_OPTIMIZED = 1, CO_VARARGS = 4, CO_VARKEYWORDS = 8 };
enum { PyTrace_CALL, PyTrace_EXCEPTION, PyTrace_LINE, PyTrace_RETURN };

typedef struct PyThreadState PyThreadState;
typedef struct PyInterpreterState PyInterpreterState;
typedef int TraceFunction(PyObject *unused, PyObject *frame, int what, PyObject *argument);
typedef PyObject *EvalFunction(PyThreadState *thread, void *frame, int is_throwing);
typedef int AuditHook(const char *event, PyObject *arguments, void *unused);

IMPORT PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
IMPORT PyTypeObject PyByteArray_Type, PyCell_Type, PyCFunction_Type, PyFloat_Type, PyFrozenSet_Type,
    PyFunction_Type, PyModule_Type, PyRange_Type, PySet_Type;
IMPORT PyObject *PyExc_GeneratorExit, *PyExc_StopAsyncIteration, *PyExc_StopIteration;

IMPORT void Py_IncRef(PyObject *);
IMPORT void Py_DecRef(PyObject *);
IMPORT void *PyMem_RawCalloc(size_t, size_t);
IMPORT void PyMem_RawFree(void *);
IMPORT void PyErr_Clear(void);
IMPORT int PyType_IsSubtype(PyTypeObject *, PyTypeObject *);
IMPORT PyObject *PyObject_GetAttrString(PyObject *, const char *);
IMPORT PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
IMPORT PyObject *PyObject_CallNoArgs(PyObject *);
IMPORT PyObject **_PyObject_GetDictPtr(PyObject *);
IMPORT PyObject *PyCMethod_New(PyMethodDef *, PyObject *, PyObject *, PyTypeObject *);

IMPORT long PyLong_AsLong(PyObject *);
IMPORT long long PyLong_AsLongLongAndOverflow(PyObject *, int *);
IMPORT size_t _PyLong_NumBits(PyObject *);
IMPORT PyObject *PyNumber_ToBase(PyObject *, int);
IMPORT double PyFloat_AsDouble(PyObject *);
IMPORT const char *PyUnicode_AsUTF8AndSize(PyObject *, ptrdiff_t *);
IMPORT uint32_t PyUnicode_ReadChar(PyObject *, ptrdiff_t);
IMPORT PyObject *PyUnicode_EncodeFSDefault(PyObject *);
IMPORT char *PyBytes_AsString(PyObject *);
IMPORT ptrdiff_t PyBytes_Size(PyObject *);
IMPORT char *PyByteArray_AsString(PyObject *);
IMPORT ptrdiff_t PyByteArray_Size(PyObject *);
IMPORT ptrdiff_t PyList_Size(PyObject *);
IMPORT PyObject *PyList_GetItem(PyObject *, ptrdiff_t);
IMPORT ptrdiff_t PyTuple_Size(PyObject *);
IMPORT PyObject *PyTuple_GetItem(PyObject *, ptrdiff_t);
IMPORT ptrdiff_t PyDict_Size(PyObject *);
IMPORT int PyDict_Next(PyObject *, ptrdiff_t *, PyObject **, PyObject **);
IMPORT PyObject *PyDict_GetItem(PyObject *, PyObject *);
IMPORT PyObject *PyDict_GetItemString(PyObject *, const char *);
IMPORT int PyDict_SetItemString(PyObject *, const char *, PyObject *);
IMPORT int PyDict_DelItemString(PyObject *, const char *);

IMPORT PyObject *PySys_GetObject(const char *);
IMPORT int PySys_AddAuditHook(AuditHook *, void *);
IMPORT PyThreadState *PyThreadState_Get(void);
IMPORT uint64_t PyThreadState_GetID(PyThreadState *);
IMPORT PyObject *PyThreadState_GetDict(void);
IMPORT PyInterpreterState *PyInterpreterState_Get(void);
IMPORT PyObject *PyEval_GetFrame(void);
IMPORT void PyEval_SetTrace(TraceFunction *, PyObject *);
IMPORT PyObject *PyFrame_GetCode(PyObject *);
IMPORT PyObject *PyFrame_GetBack(PyObject *);
IMPORT int PyFrame_GetLineNumber(PyObject *);

/* Used only before 3.12. */
OPTIONAL EvalFunction _PyEval_EvalFrameDefault;
OPTIONAL EvalFunction *_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState *);
OPTIONAL void _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState *, EvalFunction *);

/* These three were renamed in 3.12. */
OPTIONAL ptrdiff_t _PyEval_RequestCodeExtraIndex(void (*)(void *));
OPTIONAL int _PyCode_GetExtra(PyObject *, ptrdiff_t, void **);
OPTIONAL int _PyCode_SetExtra(PyObject *, ptrdiff_t, void *);
OPTIONAL ptrdiff_t PyUnstable_Eval_RequestCodeExtraIndex(void (*)(void *));
OPTIONAL int PyUnstable_Code_GetExtra(PyObject *, ptrdiff_t, void **);
OPTIONAL int PyUnstable_Code_SetExtra(PyObject *, ptrdiff_t, void *);
