import numpy  # noqa: F401
import threadpoolctl

from cosodrt.system import blas


def test_the_last_to_leave_restores_the_callers_threads():
    def threads():
        return {library["num_threads"] for library in blas._libraries().info()}

    with threadpoolctl.threadpool_limits(2, "blas"):
        first, second = blas.on_one_thread(), blas.on_one_thread()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}
