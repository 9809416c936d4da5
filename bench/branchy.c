/* A loop of 20 statements. The second argument says how often its branch goes the other way; 0 is never. */
#include <stdlib.h>

volatile long sink;

int main(int argc, char **argv) {
    long turns = atol(argv[1]), every = atol(argv[2]), sum = 0;
    for (long turn = 1; turn <= turns; turn++) {
        if (every && turn % every == 0) {
            sum += turn;
            sink++;
            sink++;
            sink++;
            sink++;
            sink++;
            sink++;
            sink++;
            sink++;
        } else {
            sink--;
            sink--;
            sink--;
            sink--;
            sink--;
            sink--;
            sink--;
            sink--;
            sink--;
        }
    }
    return sum == 1;
}
