/* An instance's own attributes.
 *
 * From 3.11 on, an instance has only an array of values until something asks for its `__dict__`, and
 * its class has the names. Asking would make a dictionary, which slows the script and changes what the
 * garbage collector counts. So we read the array. */
#include "python.h"

/* In front of such an instance: its dictionary, and in 3.11 its array. In 3.12 the first word holds
 * either, and is one less than the array's address for that. From 3.13 on the array follows the
 * instance. */
enum { DICT_OFFSET = -24, VALUES_OFFSET = -32 };

/* The offset of `ht_cached_keys` in a class. */
static size_t cached_keys_offset(void)
{
    return is_at_least(315) ? 888 : is_at_least(312) ? 880 : 872;
}

struct attributes attributes_of(PyObject *object)
{
    struct attributes found = {0};
    if (!is_at_least(311) || !has_type_flag(object, Py_TPFLAGS_MANAGED_DICT)) {
        PyObject **dict = _PyObject_GetDictPtr(object);
        found.dict = dict != NULL ? *dict : NULL;
        return found;
    }
    uintptr_t word = FIELD_AT(uintptr_t, object, DICT_OFFSET);
    found.count = PTRDIFF_MAX;
    if (is_at_least(313)) {
        PyDictValues *values = (PyDictValues *)((char *)object + object->ob_type->tp_basicsize);
        if (has_type_flag(object, Py_TPFLAGS_INLINE_VALUES) && values->valid) {
            found.values = values->values;
            found.count = values->capacity;
        }
    } else if (is_at_least(312)) {
        found.values = word & 1 ? (PyObject **)(word + 1) : NULL;
    } else {
        found.values = FIELD_AT(PyObject **, object, VALUES_OFFSET);
    }
    if (found.values == NULL)
        return (struct attributes){.dict = (PyObject *)word};

    const PyDictKeysObject *keys = FIELD_AT(PyDictKeysObject *, object->ob_type, cached_keys_offset());
    if (keys == NULL)
        return (struct attributes){0};
    found.names = (PyDictUnicodeEntry *)(keys->dk_indices + ((size_t)1 << keys->dk_log2_index_bytes));
    if (keys->dk_nentries < found.count)
        found.count = keys->dk_nentries;
    return found;
}

bool next_attribute(struct attributes *attributes, const char **name, PyObject **value)
{
    PyObject *key = NULL;
    *value = NULL;
    if (attributes->dict != NULL && !PyDict_Next(attributes->dict, &attributes->position, &key, value))
        return false;
    while (*value == NULL && attributes->position < attributes->count) {
        key = attributes->names[attributes->position].me_key;
        *value = attributes->values[attributes->position++];
    }
    if (*value == NULL)
        return false;
    *name = text_of_name(key);
    return true;
}

PyObject *attribute_named(PyObject *object, const char *wanted)
{
    struct attributes attributes = attributes_of(object);
    const char *name;
    PyObject *value;
    while (next_attribute(&attributes, &name, &value)) {
        if (is_equal(name, wanted))
            return value;
    }
    return NULL;
}

void *replace_builtin(PyObject *module, const char *name, int flags, PyMethodDef *definition, void *ours)
{
    PyObject *function = module != NULL ? attribute_named(module, name) : NULL;
    if (function == NULL || function->ob_type != &PyCFunction_Type)
        return NULL;
    PyCFunctionObject *builtin = (PyCFunctionObject *)function;
    if (builtin->m_ml->ml_flags != flags)
        return NULL;
    void *old = builtin->m_ml->ml_meth;
    *definition = *builtin->m_ml;
    definition->ml_meth = ours;
    builtin->m_ml = definition;
    return old;
}
