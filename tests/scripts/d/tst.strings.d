BEGIN
{
    path = strjoin("/usr/lib/", "libc.so");
    printf("%s %s %d %s\n", dirname(path), basename(path), strlen(path), toupper(substr(path, 1, 3)));
    printf("%d %d %s %s\n", index(path, "lib"), rindex(path, "lib"), strchr(path, '.'), lltostr(-12));
    printf("%s %s %d\n", strtok("a,b", ","), strtok(NULL, ","), "a" < "b");
    exit(0);
}
