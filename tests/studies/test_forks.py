"""Each case has a process of its own, since one with other threads makes no copies."""

import sys

import pytest

START = """
import functools, multiprocessing, os, signal
from ddl_mpi.runtime import forks
forks.usable_cores = lambda: 3
parent = os.getpid()
meet = functools.cache(multiprocessing.get_context("fork").Barrier(3).wait)

def shared(function, items):
    # Each process begins an item before any goes on.
    return forks.forked_map(lambda n: (meet(), function(n))[1], items)
"""


def printed(ddl, code, status=0):
    return ddl.command(sys.executable, "-c", START + code, status=status, timeout=60)


def test_the_work_is_shared_and_every_item_gets_its_own_result(ddl):
    code = """
results = dict(shared(lambda n: (n * n, os.getpid(), bytes(10**5)), range(10)))
print([results[n][0] for n in range(10)], len({result[1] for result in results.values()}))
"""
    assert printed(ddl, code).stdout.strip() == f"{[n * n for n in range(10)]} 3"


def test_a_slow_item_holds_up_no_other(ddl):
    code = """
done = multiprocessing.get_context("fork").Event()
print(sorted(forks.forked_map(lambda n: done.wait(30) if n == 0 else n == 6 and done.set(), range(7)))[0])
"""
    assert printed(ddl, code).stdout.strip() == "(0, True)"


@pytest.mark.parametrize("mishap", ["os.kill(os.getpid(), signal.SIGKILL)", "1 / 0"])
def test_the_share_of_a_failed_copy_is_done_again(ddl, mishap):
    code = f"print(sorted(shared(lambda n: -n if os.getpid() == parent else {mishap}, range(5))))"
    done = printed(ddl, code)
    assert (done.stdout.strip(), done.stderr) == (str([(n, -n) for n in range(5)]), "")


@pytest.mark.parametrize("item", [0, 1])
def test_an_error_reaches_the_caller_once(ddl, item):
    done = printed(ddl, f"list(shared(lambda n: 1 / (n - {item}), range(5)))", status=1)
    assert done.stderr.count("ZeroDivisionError") == 1


def test_no_copy_outlives_a_killed_parent(ddl):
    # The output's pipes close only when every copy has ended.
    work = "os.kill(parent, signal.SIGKILL) if os.getpid() == parent else bytes(10**6)"
    assert not printed(ddl, f"list(shared(lambda n: {work}, range(6)))", status=-9).stderr


def test_a_process_with_threads_makes_no_copies(ddl):
    code = """
import threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
print({pid for _, pid in forks.forked_map(lambda n: os.getpid(), range(4))} == {parent})
"""
    assert printed(ddl, code).stdout.strip() == "True"
