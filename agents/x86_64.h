/* All of an agent that depends on the processor. */
#pragma once

#include <stdint.h>

/* The counter that the tracer reads with `arch::ticks_now`. */
static inline uint64_t ticks_now(void)
{
    return __builtin_ia32_rdtsc();
}

/* Calls `getpid` with an argument, which the kernel ignores and the tracer sees. */
static inline void getpid_with_argument(uint64_t argument)
{
    enum { SYS_GETPID = 39 };
    long result;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"((long)SYS_GETPID), "D"(argument)
                     : "rcx", "r11", "memory");
}
