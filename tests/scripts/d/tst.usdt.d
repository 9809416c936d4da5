// target: ./shop
shop$target:::item-sold
{
    printf("%s %s %d %d\n", probename, copyinstr(arg1), arg2, *(int *)copyin(arg0, sizeof (int)));
}
