"""Converting to arrays and back has a price, which only larger matrices repay."""

# /// script
# dependencies = ["numpy"]
# ///

import numpy

from hotplug import hookimpl


@hookimpl
def multiply(a, b):
    return (numpy.array(a) @ numpy.array(b)).tolist()
