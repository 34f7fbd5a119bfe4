"""joblib's default pool, which has its own copy of multiprocessing's spawner."""

import pytest

from support.common import answering, needs, saying

pytestmark = pytest.mark.slow

CRUNCH = """
from joblib import Parallel, delayed
def label(number):
    return f"one {number}"
"""


def test_a_plugin_s_function_runs_in_the_pool_and_follows_saves(script):
    needs("joblib")
    plugin = answering("Parallel(n_jobs=2)(delayed(label)(n) for n in (1, 2))", CRUNCH)
    source = """
        hotplug.start()
        print(greet())
        save("two")
        until(lambda: greet() == [["two 1", "two 2"]])
    """
    assert script(plugin, source) == "[['one 1', 'one 2']]"


def test_hook_points_are_answered_in_the_pool(script):
    needs("joblib")
    source = """
        from joblib import Parallel, delayed
        hotplug.start()
        print(Parallel(n_jobs=2)([delayed(greet)(), delayed(lambda: greet())()]))
    """
    assert script(saying("one"), source) == "[['one'], ['one']]"


def test_a_hook_point_of_the_main_script_is_refused_with_the_next_step(script):
    needs("joblib")
    source = """
        from joblib import Parallel, delayed
        @hotplug.hookpoint
        def rank(name="x"): ...
        hotplug.start()
        try:
            Parallel(n_jobs=2)([delayed(rank)(), delayed(rank)()])
        except Exception as error:
            print(error.__cause__)
    """
    assert "declare it in a module" in script(saying("one").replace("greet", "rank"), source)
