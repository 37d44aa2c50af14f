from threadpoolctl import threadpool_info, threadpool_limits

from eorlab.runtime.blas import map_in_threads, use_single_blas_thread


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_limit_persists_until_last_context_exits_in_any_order():
    with threadpool_limits(2, "blas"):
        first, second = use_single_blas_thread(), use_single_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}


def test_map_in_threads_keeps_order_and_limits_blas():
    results = map_in_threads(lambda base, exponent: (base**exponent, get_blas_thread_counts()), range(9), [2] * 9)
    assert results == [(base**2, {1}) for base in range(9)]
