import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Where a CPU has no bfloat16 arithmetic, oneDNN's forward kernels are hundreds of times slower.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import pytest
import tensorflow as tf

from mixedgrad import _notices, _tape

# Two logical devices, for MirroredStrategy.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(autouse=True)
def _fresh_state():
    keras.utils.set_random_seed(0)
    _notices._given.clear()
    yield
    keras.config.set_dtype_policy("float32")


def _runner(mode):
    if mode == "eager":
        return lambda function, *args: function(*args)
    return lambda function, *args: tf.function(
        function, jit_compile=mode == "xla", autograph=False
    )(*args)


@pytest.fixture(params=["eager", "graph", "xla"])
def run(request):
    """Calls a function eagerly, in a graph, or under XLA."""
    return _runner(request.param)


@pytest.fixture(params=["eager", "graph"])
def run_without_xla(request):
    return _runner(request.param)


@pytest.fixture(params=["float32 kernels", "half kernels"])
def kernels(request, monkeypatch):
    """Also takes the path that an accelerator takes, here on the CPU's half kernels."""
    monkeypatch.setattr(_tape, "_has_accelerator", lambda: request.param == "half kernels")


# What depends most on TensorFlow's and Keras's private names.
CORE = (
    *("core/test_tape.py", "core/test_sources.py", "core/test_diagnostics.py"),
    *("test_half_precision.py::test_long_sums", "test_composites.py", "test_host_call.py"),
    *("test_jacobians.py::test_every_way", "test_jacobians.py::TestEagerCache"),
    *("test_attach.py::test_float32_fit", "test_attach.py::test_install", "test_two_optimizers"),
    *("test_fit_gives_up", "test_closed_forms", "test_files_from_the_first_release"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.nodeid for part in CORE):
            item.add_marker("core")
