"""Multiplies matrices of several shapes, and prints how long each takes.

hotplug serve app:main       # first terminal, in this folder
hotplug tune multiply        # second terminal
"""

import random
import time

import hotplug

Matrix = list[list[int]]
SHAPES = [(1, 2, 1), (2, 3, 2), (5, 250, 1), (12, 12, 12), (48, 48, 48)]
"""Rows of the left matrix, the size that the two share, and columns of the right one."""


@hotplug.hookpoint(firstresult=True, workload=lambda a, b: (len(a), len(b), len(b[0])))
def multiply(a: Matrix, b: Matrix) -> Matrix:
    return [
        [sum(a[i][k] * b[k][j] for k in range(len(b))) for j in range(len(b[0]))]
        for i in range(len(a))
    ]


def matrix(rows: int, columns: int) -> Matrix:
    return [[random.randrange(100) for _ in range(columns)] for _ in range(rows)]


def pair(rows: int, shared: int, columns: int) -> tuple[Matrix, Matrix]:
    return matrix(rows, shared), matrix(shared, columns)


def microseconds(a: Matrix, b: Matrix) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        multiply(a, b)
        times.append(time.perf_counter() - began)
    return min(times) * 1e6


def main() -> None:
    try:
        while True:
            times = (f"{shape} {microseconds(*pair(*shape)):,.1f} µs" for shape in SHAPES)
            print(*times, sep=" | ", flush=True)
            time.sleep(0.5)
    except KeyboardInterrupt:
        return
