"""What the tests of `around` share: a program to wrap, and sources of wrappers."""

SHOP = """
    import asyncio, functools, math

    ran = []

    def total(price: float, count=1, *, tax=0.0) -> float:
        ran.append(price)
        return price * count + tax

    def name():
        return "own"

    def fails():
        ran.append("fails")
        raise KeyError("own")

    def adder(step):
        def add(value):
            return value + step
        return add

    add_five = adder(5)

    def doubled(function):
        @functools.wraps(function)
        def double(*args):
            return 2 * function(*args)
        return double

    @doubled
    def decorated(value):
        return value

    class Base:
        def size(self):
            return 1

    class Cart(Base):
        def size(self):
            return super().size() + 1

        @classmethod
        def empty(cls):
            return len(cls.__name__)

        @staticmethod
        def limit():
            return 9

        @property
        def weight(self):
            return 3

        @weight.setter
        def weight(self, value):
            ran.append(value)

        @functools.cached_property
        def volume(self):
            return 4

    class Basket(Cart):
        pass

    cart = Cart()
    cart_size = cart.size

    def items(count):
        ran.append("items")
        for item in range(count):
            if (sent := (yield item)) is not None:
                ran.append(sent)
        return "end"

    async def fetch(value):
        ran.append(value)
        return 1 / value

    async def nap():
        ran.append("nap")
        await asyncio.sleep(0.01)
        return "rested"

    async def stream(count):
        try:
            for item in range(count):
                try:
                    ran.append((yield item))
                except KeyError:
                    yield "caught"
        finally:
            ran.append("closed")

    def slow(entered, release):
        entered.set()
        release.wait(20)
        return "own"

    cached = functools.lru_cache(name)
    root, RATE = math.sqrt, 3
"""


def wrapping(target, *body, options="", define="def wrapper(call, *args, **kwargs)"):
    lines = "".join(f"    {line}\n" for line in body)
    return f"import hotplug\n@hotplug.around({target!r}{options})\n{define}:\n{lines}"


def tagging(target, tag):
    return wrapping(target, f"return f'{tag}({{call(*args, **kwargs)}})'")


ISOLATE = ", errors='isolate'"


ASYNC = "async def wrapper(call, *args, **kwargs)"
