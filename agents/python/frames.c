/* Where a frame keeps its variables.
 *
 * CPython's own way to them, `f_locals`, would change the script: before 3.13 it copies them into a
 * dictionary, which the script shares and which keeps their objects alive. So we read the frame. */
#include "python.h"

/* Offsets in bytes, as `offsetof` gives them with each version's headers. From 3.11 on, they are
 * within the `_PyInterpreterFrame` to which the frame object points. */
struct frame_layout {
    size_t f_globals;
    size_t f_locals;
    size_t localsplus;
};

enum { FIRST_VERSION = 309, F_FRAME_OFFSET = 24 };

static const struct frame_layout LAYOUTS[] = {
    [309 - FIRST_VERSION] = {48, 56, 360},
    [310 - FIRST_VERSION] = {48, 56, 352},
    [311 - FIRST_VERSION] = {8, 24, 72},
    [312 - FIRST_VERSION] = {24, 40, 72},
    [313 - FIRST_VERSION] = {24, 40, 72},
    [314 - FIRST_VERSION] = {24, 40, 80},
    [315 - FIRST_VERSION] = {24, 40, 80},
};

static const struct frame_layout *layout(void)
{
    return &LAYOUTS[stepdiff_mailbox.version - FIRST_VERSION];
}

static void *data_of(PyObject *frame)
{
    return is_at_least(311) ? FIELD_AT(void *, frame, F_FRAME_OFFSET) : frame;
}

PyObject *globals_of(PyObject *frame)
{
    return FIELD_AT(PyObject *, data_of(frame), layout()->f_globals);
}

PyObject *namespace_of(PyObject *frame)
{
    return FIELD_AT(PyObject *, data_of(frame), layout()->f_locals);
}

PyObject *slot_of(PyObject *frame, size_t index)
{
    /* From 3.14 on, the lowest bit says that the reference is borrowed. */
    const uintptr_t borrowed = 1;
    size_t offset = layout()->localsplus + index * sizeof(uintptr_t);
    return (PyObject *)(FIELD_AT(uintptr_t, data_of(frame), offset) & ~borrowed);
}
