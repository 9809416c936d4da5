/* The few string functions that agents need. */
#include "agent.h"

size_t length_of(const char *text)
{
    size_t length = 0;
    while (text[length] != '\0')
        length++;
    return length;
}

bool is_equal(const char *a, const char *b)
{
    while (*a != '\0' && *a == *b) {
        a++;
        b++;
    }
    return *a == *b;
}

bool starts_with(const char *text, const char *start)
{
    while (*start != '\0' && *start == *text) {
        start++;
        text++;
    }
    return *start == '\0';
}

bool ends_with(const char *text, const char *end)
{
    size_t length = length_of(text);
    size_t end_length = length_of(end);
    return length >= end_length && is_equal(text + length - end_length, end);
}

void copy_bytes(void *to, const void *from, size_t count)
{
    char *target = to;
    const char *source = from;
    size_t done = 0;
    for (; done + sizeof(uint64_t) <= count; done += sizeof(uint64_t))
        __builtin_memcpy(target + done, source + done, sizeof(uint64_t));
    for (; done < count; done++)
        target[done] = source[done];
}

/* From a `hash` of 0, this is the digest that src/vars/value/capture.rs defines. */
uint64_t hash_bytes(uint64_t hash, const char *bytes, size_t count)
{
    const uint64_t multiplier = 0x9e3779b97f4a7c15;
    const unsigned rotation = 29;
    for (size_t done = 0; done < count; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (count - done >= sizeof word)
            __builtin_memcpy(&word, bytes + done, sizeof word);
        else
            copy_bytes(&word, bytes + done, count - done);
        hash = (hash ^ word) * multiplier;
        hash = hash << rotation | hash >> (64 - rotation);
    }
    return hash;
}

/* A compiler may call these two by itself, to copy or clear a structure. The writes are volatile so
 * that it does not turn their loops into calls of themselves. */

void *memcpy(void *to, const void *from, size_t count)
{
    for (size_t index = 0; index < count; index++)
        ((volatile char *)to)[index] = ((const char *)from)[index];
    return to;
}

void *memset(void *to, int byte, size_t count)
{
    for (size_t index = 0; index < count; index++)
        ((volatile char *)to)[index] = (char)byte;
    return to;
}
