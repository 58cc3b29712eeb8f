"""How much memory a device has free."""

import psutil
import tensorflow as tf

from mixedgrad._tf.private import private

_devices = private("tensorflow.python.client.device_lib", "list_local_devices")
_eager = private("tensorflow.python.eager.context", "context")


def free_bytes(requested: str) -> int:
    """On the device that runs an op which is placed so. With no device named, that is a GPU."""
    spec = tf.DeviceSpec.from_string(requested)
    gpus = tf.config.list_logical_devices("GPU")
    if not gpus or spec.device_type not in (None, "GPU"):
        return psutil.virtual_memory().available
    name = f"GPU:{spec.device_index or 0}"
    # With the running configuration, this finds the allocators that exist, and makes no others.
    listed = _devices.list_local_devices(_eager.context().config)
    limit = next(each.memory_limit for each in listed if each.name.endswith(name))
    return limit - tf.config.experimental.get_memory_info(name)["current"]
