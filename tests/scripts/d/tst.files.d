// target: ./shop
// stops
pid$target:a.out:fill:entry {
    printf("%s %s %d %d\n", fds[0].fi_dirname, fds[0].fi_name, fds[0].fi_offset, fds[0].fi_oflags & O_ACCMODE);
    printf("%s %d\n", fds[1234].fi_pathname, cwd[0] == '/');
}
