"""Files that change together are patched together, or not at all."""

import subprocess
import sys

import pytest

from support.common import hammering, needs_gil, stays, wait_until, write

PRICES = "RATE = 1\nclass Tax:\n    share = 1\ndef price(count): return count * RATE\n"
SHOP = "from prices import price\ndef total(): return price(2)\n"


@pytest.fixture
def shop(project):
    project.load("prices", PRICES)
    return project.load("shop", SHOP)


def states(project):
    return [each.problem and each.problem.reason for each in project.host.status().patches]


@pytest.mark.parametrize(
    ("fault", "reason"), [("share = 2", "restart-needed"), ("share = (", "syntax")]
)
def test_one_refused_file_holds_back_the_others_until_it_is_mended(
    project, shop, logged, fault, reason
):
    project.save("prices", "(count)", "(count, off)", "* RATE", "- off", "share = 1", fault)
    problem = project.refuses("shop", "price(2)", "price(9, 1)", reason=reason)
    assert "saved together with" in problem.message and "prices.py" in problem.message
    project.host.sync()
    assert (shop.total(), states(project)) == (2, [reason] * 2)
    assert sum("saved together" in line for line in logged) == 1
    project.refuses("shop", "price(9, 1)", "price(9, 2)", reason=reason)
    project.patch("prices", fault, "share = 1")
    assert (shop.total(), states(project)) == (7, [None] * 2)


def test_undoing_the_refused_file_frees_the_others(project, shop):
    project.save("prices", "share = 1", "share = 2")
    project.refuses("shop", "price(2)", "price(3)")
    project.save("prices", "share = 2", "share = 1")
    project.host.sync()
    assert (shop.total(), states(project)) == (3, [None])


def test_a_file_saved_by_itself_is_patched_and_the_log_tells_of_the_mix(project, shop, logged):
    project.refuses("prices", "share = 1", "share = 2")
    project.patch("shop", "price(2)", "price(3)")
    assert shop.total() == 3
    assert "shop.py with the old" in logged[-1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_imports_what_another_adds_or_changes_in_the_same_save(project, order):
    sources = {"one": "RATE = 1\ndef f(): return 0\n", "two": "def g(): return 0\n"}
    modules = {name: project.load(name, text) for name, text in [*sources.items()][::order]}
    project.save("one", "RATE = 1", "RATE = 5\ndef extra(): return 10")
    project.patch(
        "two", "def g(): return 0", "from one import RATE, extra\ndef g(n=RATE): return n"
    )
    two = modules["two"]
    assert (two.g(), two.RATE, two.extra()) == (5, 5, 10)


def test_a_module_that_a_save_first_imports_gets_its_new_constant(project):
    app = project.load("app", "RATE = 1\ndef f(): return 0\n")
    project.write("helper", "from app import RATE\ndef rate(): return RATE\n")
    project.patch("app", "RATE = 1", "RATE = 2\nimport helper", "return 0", "return helper.rate()")
    assert app.f() == 2


def test_a_new_default_that_would_read_the_old_constant_is_refused(project, shop):
    project.save("shop", "def total()", "import prices\ndef total(rate=prices.RATE)")
    assert "would read the old RATE" in project.refuses("prices", "RATE = 1", "RATE = 2").message


def test_no_thread_sees_one_file_without_the_other(project):
    needs_gil()
    one, two = (project.load(name, "def f(): return 0\n") for name in ("one", "two"))

    def is_in_order():
        return one.f() <= two.f() <= one.f()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with hammering(is_in_order, threads=2) as seen:
            for n in range(10):
                project.save("one", f" {n}\n", f" {n + 1}\n")
                project.patch("two", f" {n}\n", f" {n + 1}\n")
    finally:
        sys.setswitchinterval(interval)
    assert (seen, one.f()) == ({"True"}, 10)


def test_saves_wait_while_git_is_at_work(unstarted):
    lock = write(unstarted.folder / ".git/index.lock", "")
    unstarted.start(watch=True)
    app = unstarted.load("app", "def f(): return 1\n")
    lock.touch()
    unstarted.save("app", "1", "2")
    stays(lambda: app.f() == 1, 0.3)
    lock.unlink()
    wait_until(lambda: app.f() == 2)


def test_a_worker_that_starts_during_a_save_imports_what_its_parent_runs(tmp_path, launch):
    write(tmp_path / "shop.py", "def label(): return 'old'\n")
    write(tmp_path / ".git/index.lock", "")
    write(
        tmp_path / "app.py",
        """
        import multiprocessing, pathlib, time, shop
        def work(): print("the worker has", shop.label())
        if __name__ == "__main__":
            time.sleep(0.3)
            pathlib.Path(".git/index.lock").touch()
            pathlib.Path("shop.py").write_text("def label(): return 'refused'\\nclass New: pass")
            (worker := multiprocessing.get_context("spawn").Process(target=work)).start()
            worker.join()
        """,
    )
    launch("serve", "app.py", "--patch", ".").prints("the worker has old")


@pytest.mark.process
@pytest.mark.parametrize("poll", [False, True])
def test_a_git_checkout_applies_whole_or_not_at_all(unstarted, poll):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *who, *words], cwd=unstarted.folder, check=True, capture_output=True)

    names = [f"part{n:02}" for n in range(30)]
    git("init")
    for tag, value, extra in (("new", 2, ""), ("refused", 3, "class New: pass\n"), ("old", 1, "")):
        for name in names:
            unstarted.write(name, f"def f(): return {value}\n" + extra * (name == names[-1]))
        git("add", ".")
        git("commit", "-m", tag)
        git("tag", tag)
    unstarted.start(watch=True, poll=poll)
    modules = [__import__(name) for name in names]
    git("checkout", "refused")
    wait_until(lambda: states(unstarted) == ["restart-needed"] * 30)
    assert {module.f() for module in modules} == {1}
    git("checkout", "new")
    wait_until(lambda: modules[0].f() == 2)
    assert {module.f() for module in modules} == {2}
