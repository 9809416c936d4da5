/* Copies a file in pieces of 64 bytes: a loop that is all system calls. */
#include <fcntl.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    int from = open(argv[1], O_RDONLY);
    int to = open(argv[2], O_WRONLY | O_CREAT | O_TRUNC, 0600);
    char piece[64];
    ssize_t length;
    while ((length = read(from, piece, sizeof piece)) > 0)
        if (write(to, piece, length) != length)
            return 1;
    return length != 0;
}
