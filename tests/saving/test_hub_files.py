"""keras-hub's tasks and presets."""

import keras
import numpy as np
import pytest

import mixedgrad as mg
from tests.support import assert_close, values
from tests.training.hooks.test_backbones import HEADS, batch_for
from tests.training.models import assert_same

pytestmark = [pytest.mark.finetune, pytest.mark.filterwarnings("ignore")]


def trained(policy, quantized=None):
    import keras_hub

    keras.config.set_dtype_policy(policy)
    task = keras_hub.models.BertTextClassifier(keras_hub.models.BertBackbone(**HEADS), 2)
    if quantized:
        task.backbone.quantize(quantized)
    task.backbone.enable_lora(2)
    optimizer = keras.optimizers.AdamW(0.01, 0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    mg.attach(task).compile(optimizer=optimizer, jit_compile=False, run_eagerly=True)
    batch = keras.tree.map_structure(batch_for, task.backbone.input), np.array([0, 1, 1, 0])
    task.train_on_batch(*batch)
    return task, batch


@pytest.mark.parametrize(("policy", "quantized"), [("float32", None), ("mixed_bfloat16", "int4")])
def test_a_task_trains_on_from_its_file(tmp_path, policy, quantized):
    task, batch = trained(policy, quantized)
    task.save(tmp_path / "task.keras")
    keras.config.set_dtype_policy("float32")  # As in a new process.
    loaded = keras.saving.load_model(tmp_path / "task.keras")
    assert loaded.train_on_batch(*batch) == task.train_on_batch(*batch)
    assert_same(*(values([*each.variables, *each.optimizer.variables]) for each in (loaded, task)))
    loaded.backbone.save_lora_weights(tmp_path / "task.lora.h5")


@pytest.mark.parametrize("quantized", [None, "int4"])
def test_a_preset_predicts_as_its_task(tmp_path, quantized):
    task, (x, _) = trained("float32", quantized)
    for each in task.trainable_weights:
        each.assign(each * 30)
    task.save_to_preset(tmp_path)
    loaded = type(task).from_preset(str(tmp_path), preprocessor=None)
    assert_close(loaded(x), task(x), 1e-4)
    if not quantized:  # keras-hub can't open any quantized backbone by itself.
        assert_close(
            type(task.backbone).from_preset(str(tmp_path))(x), task.backbone(x), 1e-4, 1e-5
        )


def test_a_quantized_head_comes_back_without_a_quantizer_for_its_inputs(tmp_path):
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone(50, 1, 2, 16, 32, dtype="mixed_bfloat16")
    task = keras_hub.models.GPT2CausalLM(backbone)
    backbone.quantize("int4")
    backbone.enable_lora(2)
    for each in mg.attach(task).trainable_weights:
        each.assign(each + 0.01)
    x = keras.tree.map_structure(batch_for, backbone.input)
    task.save(tmp_path / "task.keras")
    task.save_to_preset(tmp_path / "preset")
    preset = type(task).from_preset(
        str(tmp_path / "preset"), preprocessor=None, dtype="mixed_bfloat16"
    )
    for loaded in (keras.saving.load_model(tmp_path / "task.keras"), preset):
        assert_close(loaded(x), task(x), 0, 0)
