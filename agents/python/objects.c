/* Python's values. Only functions that read an object's own fields are called, so no `__repr__`,
 * `__getattr__` or property ever runs. */
#include "python.h"

enum {
    /* Text that is not ASCII is converted a character at a time, so only this much of it is. */
    MAX_CONVERTED_BYTES = 4096,
    LONGEST_UTF8 = 4,
    /* A larger integer takes too long to convert, and its digits would not fit a literal. */
    MAX_INTEGER_BITS = 320,
    /* A set that has shrunk can have many empty entries. */
    MAX_SET_ENTRIES = 4096,
    /* The offset of `func_qualname` in a function, in 3.9 and from 3.10 on. */
    OLD_QUALNAME_OFFSET = 104,
    QUALNAME_OFFSET = 40,
};

const char *text_of_name(PyObject *name)
{
    if (!has_type_flag(name, Py_TPFLAGS_UNICODE_SUBCLASS))
        return "?";
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (text == NULL) {
        PyErr_Clear();
        return "?";
    }
    return text;
}

/* A surrogate is encoded like any other code point. */
static size_t encode_utf8(uint32_t code, char *to)
{
    static const unsigned char FIRST_BYTES[] = {0, 0x00, 0xc0, 0xe0, 0xf0};
    size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t index = length - 1; index > 0; index--) {
        to[index] = (char)(0x80 | (code & 0x3f));
        code >>= 6;
    }
    to[0] = (char)(FIRST_BYTES[length] | code);
    return length;
}

/* Asking CPython for the UTF-8 of text that is not ASCII would make the object keep a copy. */
static void put_str(PyObject *object)
{
    static char converted[MAX_CONVERTED_BYTES + LONGEST_UTF8];
    const PyASCIIObject *text = (PyASCIIObject *)object;
    if (text->state & STATE_IS_ASCII) {
        put_string(TAG_TEXT, PyUnicode_AsUTF8AndSize(object, NULL), (size_t)text->length);
        return;
    }
    size_t bytes = 0;
    ptrdiff_t index = 0;
    for (; index < text->length && bytes < MAX_CONVERTED_BYTES; index++)
        bytes += encode_utf8(PyUnicode_ReadChar(object, index), converted + bytes);
    if (index == text->length)
        put_string(TAG_TEXT, converted, bytes);
    else
        put_start_of_text(converted, bytes);
}

static void put_int(PyObject *object)
{
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) {
        put_signed(number);
        return;
    }
    PyObject *digits = NULL;
    if (_PyLong_NumBits(object) <= MAX_INTEGER_BITS)
        digits = PyNumber_ToBase(object, 10);
    if (digits == NULL) {
        PyErr_Clear();
        put_omitted();
        return;
    }
    put_literal(text_of_name(digits));
    Py_DecRef(digits);
}

static void put_sequence(enum value_tag tag, PyObject *sequence, ptrdiff_t count,
                         PyObject *(*item_at)(PyObject *, ptrdiff_t))
{
    begin_container(tag, (uint64_t)count);
    for (ptrdiff_t index = 0; index < count && begin_item(); index++)
        put_object(item_at(sequence, index));
    end_container();
}

static void put_dict(PyObject *dict)
{
    PyObject *key, *item;
    ptrdiff_t position = 0;
    begin_container(TAG_ORDERED_MAP, (uint64_t)PyDict_Size(dict));
    while (PyDict_Next(dict, &position, &key, &item) && begin_item()) {
        put_object(key);
        put_object(item);
    }
    end_container();
}

static void put_set(const PySetObject *set)
{
    begin_container(TAG_SET, (uint64_t)set->used);
    for (ptrdiff_t index = 0; index <= set->mask && index < MAX_SET_ENTRIES; index++) {
        if (set->table[index].key == NULL || set->table[index].hash == -1)
            continue;
        if (!begin_item())
            break;
        put_object(set->table[index].key);
    }
    end_container();
}

static void put_exception(PyObject *exception)
{
    PyObject *arguments = ((PyBaseExceptionObject *)exception)->args;
    ptrdiff_t count = arguments != NULL ? PyTuple_Size(arguments) : 0;
    begin_object(exception->ob_type->tp_name);
    for (ptrdiff_t index = 0; index < count && begin_field(""); index++)
        put_object(PyTuple_GetItem(arguments, index));
    end_container();
}

/* Its slots, and then its other attributes. */
static void put_instance(PyObject *object)
{
    begin_object(object->ob_type->tp_name);
    for (PyTypeObject *type = object->ob_type; type != NULL; type = type->tp_base) {
        for (PyMemberDef *member = type->tp_members; member && member->name; member++) {
            if (member->type != T_OBJECT_EX)
                continue;
            PyObject *field = FIELD_AT(PyObject *, object, member->offset);
            if (field != NULL && begin_field(member->name))
                put_object(field);
        }
    }
    struct attributes attributes = attributes_of(object);
    const char *name;
    PyObject *field;
    while (next_attribute(&attributes, &name, &field)) {
        if (starts_with(name, "__") && ends_with(name, "__"))
            continue;
        if (!begin_field(name))
            break;
        put_object(field);
    }
    end_container();
}

/* Whether all that its instances hold is in slots and a dictionary, and none of it in C's fields. A
 * class statement gives a type a bare name, whereas C code puts its module in front. */
static bool is_plain_class(const PyTypeObject *type)
{
    if (is_equal(type->tp_name, "types.SimpleNamespace"))
        return true;
    if (type->tp_base == NULL)
        return false;
    for (; type->tp_base != NULL; type = type->tp_base) {
        if ((type->tp_flags & Py_TPFLAGS_HEAPTYPE) == 0)
            return false;
        for (const char *letter = type->tp_name; *letter != '\0'; letter++) {
            if (*letter == '.')
                return false;
        }
    }
    return true;
}

static void put_range(const rangeobject *range)
{
    PyObject *bounds[] = {range->start, range->stop, range->step};
    begin_object("range");
    for (size_t index = 0; index < COUNT_OF(bounds) && begin_field(""); index++)
        put_object(bounds[index]);
    end_container();
}

static void put_number_field(const char *name, int number)
{
    if (begin_field(name))
        put_signed(number);
}

/* A time zone is an object that only its own methods can explain, so its value is left out. */
static void put_date(const PyDateTime_DateTime *date, bool has_time)
{
    const unsigned char *data = date->data;
    begin_object(date->ob_base.ob_type->tp_name);
    put_number_field("year", data[0] << 8 | data[1]);
    put_number_field("month", data[2]);
    put_number_field("day", data[3]);
    if (has_time) {
        put_number_field("hour", data[4]);
        put_number_field("minute", data[5]);
        put_number_field("second", data[6]);
        put_number_field("microsecond", data[7] << 16 | data[8] << 8 | data[9]);
        if (date->hastzinfo && begin_field("tzinfo"))
            put_omitted();
    }
    end_container();
}

static void put_duration(const PyDateTime_Delta *duration)
{
    begin_object(duration->ob_base.ob_type->tp_name);
    put_number_field("days", duration->days);
    put_number_field("seconds", duration->seconds);
    put_number_field("microseconds", duration->microseconds);
    end_container();
}

/* For a type of a module that CPython does not export. A class statement can take any name too. */
static bool has_static_type(PyObject *object, const char *name)
{
    return !has_type_flag(object, Py_TPFLAGS_HEAPTYPE) && is_equal(object->ob_type->tp_name, name);
}

static bool is_instance(PyObject *object, PyTypeObject *type)
{
    return object->ob_type == type || PyType_IsSubtype(object->ob_type, type);
}

/* A type that has no flag of its own. */
static void put_other(PyObject *object)
{
    if (is_instance(object, &PyFloat_Type)) {
        put_float(PyFloat_AsDouble(object));
    } else if (is_instance(object, &PySet_Type) || is_instance(object, &PyFrozenSet_Type)) {
        put_set((PySetObject *)object);
    } else if (is_instance(object, &PyByteArray_Type)) {
        put_string(TAG_BYTES, PyByteArray_AsString(object), (size_t)PyByteArray_Size(object));
    } else if (object->ob_type == &PyFunction_Type) {
        size_t offset = is_at_least(310) ? QUALNAME_OFFSET : OLD_QUALNAME_OFFSET;
        put_opaque("function", text_of_name(FIELD_AT(PyObject *, object, offset)));
    } else if (object->ob_type == &PyRange_Type) {
        put_range((rangeobject *)object);
    } else if (has_static_type(object, "datetime.datetime")) {
        put_date((PyDateTime_DateTime *)object, true);
    } else if (has_static_type(object, "datetime.date")) {
        put_date((PyDateTime_DateTime *)object, false);
    } else if (has_static_type(object, "datetime.timedelta")) {
        put_duration((PyDateTime_Delta *)object);
    } else if (is_plain_class(object->ob_type)) {
        put_instance(object);
    } else {
        put_opaque(object->ob_type->tp_name, NULL);
    }
}

void put_object(PyObject *object)
{
    /* A tuple or a list that is still being built has items that are null. */
    if (object == NULL)
        put_omitted();
    else if (object == &_Py_NoneStruct)
        put_literal("None");
    else if (object == &_Py_TrueStruct || object == &_Py_FalseStruct)
        put_bool(object == &_Py_TrueStruct);
    else if (has_type_flag(object, Py_TPFLAGS_LONG_SUBCLASS))
        put_int(object);
    else if (has_type_flag(object, Py_TPFLAGS_UNICODE_SUBCLASS))
        put_str(object);
    else if (has_type_flag(object, Py_TPFLAGS_BYTES_SUBCLASS))
        put_string(TAG_BYTES, PyBytes_AsString(object), (size_t)PyBytes_Size(object));
    else if (has_type_flag(object, Py_TPFLAGS_LIST_SUBCLASS))
        put_sequence(TAG_LIST, object, PyList_Size(object), PyList_GetItem);
    else if (has_type_flag(object, Py_TPFLAGS_TUPLE_SUBCLASS))
        put_sequence(TAG_TUPLE, object, PyTuple_Size(object), PyTuple_GetItem);
    else if (has_type_flag(object, Py_TPFLAGS_DICT_SUBCLASS))
        put_dict(object);
    else if (has_type_flag(object, Py_TPFLAGS_BASE_EXC_SUBCLASS))
        put_exception(object);
    else if (has_type_flag(object, Py_TPFLAGS_TYPE_SUBCLASS))
        put_opaque("class", ((PyTypeObject *)object)->tp_name);
    else
        put_other(object);
}
