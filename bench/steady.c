/* Works without a pause. Once it has read a line, it prints the seconds that a million requests then take. */
#include <stdio.h>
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

/* Returns the seconds for each request. */
static double serve_for(double seconds) {
    static volatile unsigned seed = 1;
    double start = now(), elapsed;
    long served = 0;
    do {
        seed = request(seed);
        served++;
    } while ((elapsed = now() - start) < seconds);
    return elapsed / served;
}

int main(void) {
    getchar();
    /* A change of engine leaves a gap, in which the process runs untraced. That must not count. */
    serve_for(1.5);
    printf("%f\n", 1e6 * serve_for(1.5));
    return 0;
}
