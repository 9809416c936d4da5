/* Makes as many cheap system calls as its argument says, and prints the nanoseconds of processor time that each took. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static double nanos(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv) {
    long calls = argc > 1 ? atol(argv[1]) : 0;
    double start = nanos();
    for (long i = 0; i < calls; i++)
        syscall(SYS_getppid);
    printf("each %.1f\n", calls ? (nanos() - start) / calls : 0);
    return 0;
}
