"""Compiles a kernel once, caches it on disk, and runs it on as many threads as torch uses."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core.dispatcher import Dispatcher

from hf_longctx.messages import say_once
from hf_longctx.ops.cpu.simd import swap_float_mode

_WORK_PER_THREAD = 40_000  # elements; below this, waking a thread costs more than it saves

# Exceptions masked, and subnormal numbers read and written as zero. A decaying state passes through them, and x86
# takes a hundred times as long over each.
FLUSH_TO_ZERO = 0x9FC0


def _compiler(function: Callable[..., object], **options: bool) -> Dispatcher:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        say_once("The CPU kernels are compiled again in every process. Set NUMBA_CACHE_DIR to a writable folder.")
        return numba.njit(function, nogil=True, error_model="numpy", **options)


@functools.partial(_compiler, parallel=True)
def _fan_out(callback: Callable[[np.intp], None], workers: int) -> None:
    """Run the workers on numba's pool, which is torch's own under OpenMP. Python threads would compete with that."""
    for worker in numba.prange(workers):
        callback(np.intp(worker))


@_compiler
def _set_float_mode(mode: int) -> int:
    return swap_float_mode(mode)


def threads_for(elements: int) -> int:
    return max(1, min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, elements // _WORK_PER_THREAD))


class Kernel:
    """Decorates `function(worker, workers, *args)`, and is called as `kernel(workers, *args)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._dispatcher = _compiler(function, no_cfunc_wrapper=True)
        self._compiled: dict[object, Callable[..., None]] = {}

    def __call__(self, workers: int, *args: object) -> None:
        number = np.asarray(args[-1]).dtype  # the last argument tells the real form from the complex one
        if number not in self._compiled:
            self._compiled[number] = self._dispatcher.compile((types.intp, types.intp, *map(_type_of, args)))
        if workers == 1:  # without the pool, which a forked DataLoader worker must not touch
            _run(self._compiled[number], 1, args, 0)
        else:
            _pool.run(self._compiled[number], workers, args)


def spreading(function: Callable[..., None]) -> Dispatcher:
    """Decorates `function(workers, *args)`, which has its own `numba.prange(workers)` unless `workers` is 1.

    Its threads start some 40 µs sooner than a `Kernel`'s, which counts in decoding. They cannot raise, and they set
    their own floating-point mode. Only a `ParallelKernel` calls it.
    """
    return numba.njit(function, parallel=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class ParallelKernel:
    """Decorates `function(workers, *args)`, which hands `workers` to functions that are `spreading`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._dispatcher = _compiler(function, no_cfunc_wrapper=True)
        self._compiled: dict[object, Callable[..., None]] = {}

    def __call__(self, workers: int, *args: Any) -> None:
        if (compiled := self._compiled.get(args[-1].dtype)) is None:
            threads = torch.get_num_threads()
            numba.get_num_threads()  # this loads the pool, which a kernel from the cache takes for granted
            compiled = self._compiled[args[-1].dtype] = self._dispatcher.compile((types.intp, *map(_type_of, args)))
            if torch.get_num_threads() != threads:  # numba's pool sets OpenMP's count when it starts
                torch.set_num_threads(threads)
        if workers == 1:
            compiled(1, *args)
        else:
            _pool.enter(compiled, workers, args)


def _run(compiled: Callable[..., None], workers: int, args: tuple[object, ...], worker: int) -> None:
    mode = _set_float_mode(FLUSH_TO_ZERO)
    try:
        compiled(worker, workers, *args)
    finally:
        _set_float_mode(mode)


class _Pool:
    """Runs kernels on threads, through one callback. A new one each time would keep its arrays until a collection."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # not all of numba's thread pools take two launches at once
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_ssize_t)(self._work)
        self._job: functools.partial[None] | None = None
        self._caller = threading.local()
        self._errors: list[BaseException] = []
        self._launch: Callable[[object, int], None] | None = None

    def run(self, compiled: Callable[..., None], workers: int, args: tuple[object, ...]) -> None:
        with self._lock:
            threads = torch.get_num_threads()
            self._job, self._errors = functools.partial(_run, compiled, workers, args), []
            try:
                self._launch = self._launch or _fan_out.compile((numba.typeof(self._callback), types.intp))
                self._follow_torch()
                self._launch(self._callback, workers)
            finally:
                self._job = None
            if torch.get_num_threads() != threads:  # numba's pool sets OpenMP's count when it starts
                torch.set_num_threads(threads)
            if self._errors:
                raise self._errors.pop()

    def enter(self, compiled: Callable[..., None], workers: int, args: tuple[object, ...]) -> None:
        """Call a function that starts the threads itself."""
        with self._lock:
            self._follow_torch()
            compiled(workers, *args)

    def _follow_torch(self) -> None:
        """Give numba torch's number of threads. That is slow, and holds only for the thread that calls."""
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if getattr(self._caller, "threads", None) != threads:
            numba.set_num_threads(threads)
            self._caller.threads = threads

    def _work(self, worker: int) -> None:
        assert self._job is not None
        try:
            self._job(worker)
        except BaseException as error:  # a C callback cannot raise
            self._errors.append(error)


_pool = _Pool()


def _type_of(arg: object) -> types.Type:
    """An argument's type for numba. Arrays may have any strides, so that a kernel is compiled only once."""
    if isinstance(arg, np.ndarray):
        return types.Array(numba.from_dtype(arg.dtype), arg.ndim, "A")
    if isinstance(arg, tuple):
        return types.BaseTuple.from_types([_type_of(part) for part in arg], type(arg))
    return numba.typeof(arg)
