BEGIN
{
    @sums["a"] = sum(30); @sums["b"] = sum(10); @sums["c"] = sum(20); @sums["b"] = sum(1);
    @most["a"] = max(3); @most["a"] = max(-3);
    printa("%s %@d %@d\n", @sums, @most);
    trunc(@sums, 1);
    normalize(@sums, 10);
    printa("%s %@d\n", @sums);
    @spread = quantize(3); @spread = quantize(2); @spread = quantize(4, 2);
    exit(0);
}
