"""Run tests of the Triton kernels without a GPU: in Triton's interpreter, or through its compiler.

Triton chooses between the two when it is imported. So each has a process of its own, and pytest's is left as it was.
"""

import functools
import importlib.util
import multiprocessing
import os
import re
import subprocess
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import foveate as fv
from foveate import kernels

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm80's settings also serve the smallest cards, sm86 and sm89


class Driver:
    """Stands in for a GPU. Each architecture counts as a device, since Triton keeps a target for each device."""

    architecture = 90

    def get_current_device(self):
        return Driver.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", Driver.architecture, 32)


def make_bias(kind, heads, q_len, kv_len):
    if kind == "slopes":
        return fv.ALiBi(heads)
    if kind == "table":
        return fv.RelativeBias(torch.randn(heads, 41, requires_grad=True))
    return torch.randn(heads, q_len, kv_len, dtype=torch.float16, requires_grad=True)


@contextmanager
def compilations():
    """Collects each kernel that the launcher asks Triton for, as in a new process."""
    from foveate.kernels.triton import launcher

    found, original = [], launcher._compile

    def record(*arguments):
        found.append(original(*arguments))
        return found[-1]

    with mock.patch.object(launcher, "_compile", record), mock.patch.dict(launcher._compiled, clear=True):
        yield found


def disassemble(kernel, instruction="MUFU.EX2"):
    """The bytes that a thread spills, and the instructions of the innermost loop that has `instruction`."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "--print-code", file.name], text=True)
    labels = {match[1]: match.end() for match in re.finditer(r"(\.L_x_\d+):", listing)}
    loops = [listing[labels[match[1]] : match.start()] for match in re.finditer(r"BRA .*(\.L_x_\d+)", listing)]
    return int(re.search(r"STACK:(\d+)", usage)[1]), min((loop for loop in loops if instruction in loop), key=len)


def interpreted(test):
    """In `test`, calls on CPU tensors run the Triton kernels, and uninitialised memory holds NaN."""
    return _in_process(test, True)


def compiled(test):
    """In `test`, calls on CPU tensors compile the Triton kernels for `Driver.architecture`, and launch nothing."""
    return _in_process(test, False)


def _in_process(test, interprets):
    @functools.wraps(test)
    def wrapper(**parameters):
        _process(interprets).submit(_run, test.__module__, test.__name__, parameters).result()

    return needs_triton(wrapper)


@functools.cache
def _process(interprets):
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # A new process imports the main script and this module before it runs anything, and either may import Triton.
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interprets))):
        process.submit(prepare, interprets).result()
    return process


def prepare(interprets):
    os.environ["TRITON_INTERPRET"] = str(int(interprets))
    import triton

    from foveate.kernels import triton as backend

    torch.set_num_threads(1)
    kernels.backend_for = lambda device: backend
    backend.settings.is_hopper = lambda device: Driver.architecture == 90
    if interprets:
        # NumPy reports the infinities and NaN that the kernels compute and then discard.
        warnings.filterwarnings("ignore", category=RuntimeWarning)
        _teach_bfloat16()
        _patch_once()
    else:
        triton.runtime.driver.set_active(Driver())
        triton.compiler.CompiledKernel.__getitem__ = lambda kernel, grid: lambda *arguments: None


def _teach_bfloat16():
    """The interpreter truncates to bfloat16, and multiplies its bits as integers. A GPU does neither."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle
    from triton.runtime.interpreter import interpreter_builder as builder

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype("uint32") << 16).view("float32"), tl.float32)

    def narrowed(x, dtype):
        if dtype.scalar != tl.bfloat16 or x.dtype.scalar != tl.float32:
            return truncate(x, dtype)
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    dot, extend, truncate = builder.create_dot, builder.create_fp_ext, builder.create_fp_trunc
    builder.create_dot = lambda left, right, *others: dot(widened(left), widened(right), *others)
    builder.create_fp_ext = lambda x, dtype: extend(widened(x), dtype)
    builder.create_fp_trunc = narrowed
    # Nor does it convert other types to bfloat16, or do arithmetic in it.
    builder.create_si_to_fp = builder.create_fp_to_fp = lambda x, dtype, *rounding: narrowed(
        TensorHandle(widened(x).data.astype("float32"), tl.float32), dtype
    )
    multiply = builder.create_fmul
    builder.create_fmul = lambda x, y: narrowed(multiply(widened(x), widened(y)), x.dtype)


def _patch_once():
    """The interpreter patches Triton's language anew at each call of a helper, which takes much of its time."""
    from triton.runtime.interpreter import InterpretedFunction

    call, called = InterpretedFunction.__call__, set()

    def call_directly(function, *arguments, **options):
        if function.fn in called:
            return function.rewrite()(*arguments, **options)
        called.add(function.fn)
        return call(function, *arguments, **options)

    InterpretedFunction.__call__ = call_directly


def _run(module, name, parameters):
    Driver.architecture = 90
    torch.set_float32_matmul_precision("highest")
    # This is what fills uninitialised memory with NaN.
    torch.use_deterministic_algorithms(os.environ["TRITON_INTERPRET"] == "1")
    torch.manual_seed(0)
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)
