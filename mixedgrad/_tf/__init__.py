"""Every private TensorFlow or Keras name that mixedgrad uses, checked on import.

Start at `private.py`, and then read `patches.py`.
"""

from mixedgrad._tf.private import require_recent_tensorflow, require_tensorflow_backend

require_recent_tensorflow()
require_tensorflow_backend(ImportError)
