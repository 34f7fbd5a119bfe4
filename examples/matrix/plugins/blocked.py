"""Adds up the products of blocks that are `tile` wide, each block in one pass of C code."""

from operator import mul

from hotplug import hookimpl, variants


@hookimpl
@variants(tile=[4, 16, 64, 256])
def multiply(a, b, *, tile):
    product = [[0] * len(b[0]) for _ in a]
    for start in range(0, len(b), tile):
        columns = list(enumerate(zip(*b[start : start + tile], strict=True)))
        for row, sums in zip(a, product, strict=True):
            part = row[start : start + tile]
            for j, column in columns:
                sums[j] += sum(map(mul, part, column))
    return product
