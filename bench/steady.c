/* Waits for a line on standard input, then does a fixed amount of work and prints how many seconds it took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

__attribute__((noinline)) static unsigned step(unsigned seed, long turn) {
    unsigned next = seed * 31 + (unsigned)turn;
    if (next % 7 == 0)
        next ^= next >> 9;
    return next;
}

__attribute__((noinline)) static unsigned request(unsigned seed) {
    for (long turn = 0; turn < 100; turn++)
        seed = step(seed, turn);
    return seed;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    long requests = argc > 1 ? atol(argv[1]) : 1;
    getchar();
    double start = now();
    unsigned seed = 1;
    for (long served = 0; served < requests; served++)
        seed = request(seed);
    printf("%f %u\n", now() - start, seed);
    return 0;
}
