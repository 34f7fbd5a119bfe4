"""Three loops. With nothing to set up, it suits the smallest matrices."""

from hotplug import hookimpl


@hookimpl
def multiply(a, b):
    columns, product = range(len(b[0])), []
    for row in a:
        sums = []
        for j in columns:
            total = 0
            for k, value in enumerate(row):
                total += value * b[k][j]
            sums.append(total)
        product.append(sums)
    return product
