// C's promotions and conversions.
BEGIN
{
    c = (char)200;
    u = 1u;
    printf("%d %u %d %d\n", c, u - 2, -1 < 1u, -1 < 1L);
    printf("%d %d %d %x\n", -7 / 2, -7 % 2, 1 ^^ 1, (unsigned short)-1);
    n = 5;
    n += n++;
    printf("%d %d\n", n, sizeof (long));
    exit(0);
}
