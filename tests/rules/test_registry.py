"""Every entry's every capability is used by a row that passes, and every op has been swept."""

import pathlib
import pickle

import pytest
import tensorflow as tf

from mixedgrad._rules import registry, stock
from mixedgrad._tf import op_defs
from tests.rules import capabilities, keras_ops_table, sweep_table, test_state
from tests.rules.differences import misses
from tests.rules.op_table import ROWS
from tests.support import STOCK_TAPE

pytestmark = pytest.mark.cells
CASES = sweep_table.CASES + keras_ops_table.CASES
TABLE = ROWS + CASES
name_of = lambda each: each.name

# Ops that can't be one function of some tensors, and the test that runs each instead. cuDNN's
# kernels need a GPU, so theirs only traces.
ELSEWHERE = {
    "test_through_a_function_that_keras_makes_for_one_call": "Call",
    "test_convolutions_and_pooling_vectorize": "PartitionedCall StatefulPartitionedCall",
    "test_each_way_of_reading": "ReadVariableOp ResourceGather ResourceGatherNd _EagerConst",
    "test_a_slice_update_that_xla_moves_back_inside": "XlaDynamicUpdateSlice",
    "test_a_numpy_function_is_a_constant_and_says_so": "PyFunc PyFuncStateless",
    "test_quantizing_passes_straight_through": "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3",
    "test_through_py_function": "EagerPyFunc",
    "test_both_orders_match_float64_with_both_kernels": "Curve Declared Norm",
    "test_every_tensor_list_op": " ".join(
        n for n in registry.ENTRIES if n.startswith("TensorList")
    ),
    "test_stateful_loops_and_branches": "Assert Case If StatelessCase While",
    "test_recurrent_layers_in_both_modes": "StatelessWhile",
    "test_forward_mode_through_the_branch_that_is_taken": "StatelessIf",
    "test_version_1_control_flow_is_refused": "Enter Exit Merge NextIteration Switch",
    "test_a_custom_gradient_may_return_slices": "CustomGradient",
    "test_a_linear_rule_is_nested_by_itself": "TracedGradient",
    "test_by_a_variable_of_unknown_length": "VariableShape",
    "test_each_kind_of_draw": """StatelessRandomGetKeyCounter StatelessRandomNormalV2
        StatelessRandomUniformV2 StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2
        StatelessTruncatedNormalV2 Bitcast""",
    "test_cudnn": "CudnnRNN CudnnRNNV2 CudnnRNNV3",
}
# TensorFlow's rules that differences can't judge, by the start of the op's name.
NOT_SWEPT = {
    "no kernel on one CPU": """AccumulateNV2 AllToAll BatchNormWithGlobal Collective CrossReplica
        CTCLossV2 Nccl TopK TPU""",
    "version 1 graphs": "Debug LoopCond Placeholder Print Ref TensorArray",
    "containers, which only pass adjoints on": "CompositeTensor Optional RaggedFillEmptyRows",
    "compressed sparse matrices": "CSR DenseToCSR SparseMatrix SparseTensorToCSR",
    "not the derivative, by design": """FakeQuant PreventGradient QuantizeAndDequantize RandomGamma
        StatelessRandomGamma""",
    "emitted only by rules that ours replace": "MaxPool3DGradGrad SparseDenseCwiseAdd",
}


def run_row(row):
    """The capabilities that were used, and the types of the ops."""
    inputs = row.inputs(row.dtype)
    with capabilities.noting_uses() as used:
        assert capabilities.check_jacobians(row.function, inputs) == (row.loops, row.mixes)
        if row.second_order:
            capabilities.check_forward_over_reverse(row.function, inputs)
        types = capabilities.check_replay(row.function, inputs)
        entries = list(map(registry.entry_for, types))
        if row.second_order and any(entry.taylor for entry in entries):
            capabilities.check_series(row.function, inputs)
        if row.half and any(entry.scaled or entry.curve for entry in entries):
            capabilities.check_half_kernels(row.function, row.inputs(row.half[0]))
    return used, types


def run_case(case):
    inputs = case.inputs()
    with capabilities.noting_uses() as used:
        with capabilities.noting_warnings(warned := [], "jvp"):
            assert misses(case.function, inputs) == dict.fromkeys(case.raises, "raises")
        assert bool(warned) == case.whole_jacobian
        if case.jacobians:
            assert capabilities.check_jacobians(case.function, inputs) == (case.loops, case.mixes)
        own = case in sweep_table.CASES
        types = capabilities.check_replay(case.function, inputs) if own else set()
        if case.jacobians and any(registry.entry_for(each).taylor for each in types):
            capabilities.check_series(case.function, inputs)
    return used, types


@pytest.fixture(scope="module")
def once(tmp_path_factory, worker_id):
    """Runs a row or a case, unless it has passed in this run, in any of its processes."""
    base = tmp_path_factory.getbasetemp()
    folder = base if worker_id == "master" else base.parent

    def run(each):
        path = folder / f"table_{TABLE.index(each)}.pickle"
        if not path.exists():
            draft = path.with_suffix(f".{worker_id}")
            draft.write_bytes(pickle.dumps(run_case(each) if each in CASES else run_row(each)))
            draft.replace(path)
        return pickle.loads(path.read_bytes())

    return run


@pytest.mark.parametrize("row", ROWS, ids=name_of)
def test_jacobians_replay_and_half_kernels(once, row):
    once(row)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_both_orders_and_forward_mode_match_differences(once, case):
    once(case)


def is_boolean(op_type):
    """Such an op has an entry only to say what a second run of it costs."""
    outputs = hasattr(tf.raw_ops, op_type) and op_defs.definition(op_type).output_arg
    return bool(outputs) and all(each.type == tf.bool.as_datatype_enum for each in outputs)


def test_no_entry_or_capability_lacks_a_row(once):
    results = list(map(once, TABLE))
    used = set().union(*(used for used, _ in results))
    used |= {(name, "cut") for name in (*test_state.CUTS, *test_state.ASSIGNMENTS)}
    elsewhere = " ".join(ELSEWHERE.values()).split()
    lacking = [
        (name, capability)
        for name, entry in registry.ENTRIES.items()
        for capability in capabilities.capabilities(entry)
        if (name, capability) not in used and name not in elsewhere and not is_boolean(name)
    ]
    assert lacking == []
    tests = "".join(path.read_text() for path in pathlib.Path(__file__).parents[1].rglob("*.py"))
    assert [name for name in ELSEWHERE if f"def {name}" not in tests] == []


def test_every_rule_in_tensorflows_registry_is_swept(once):
    results = list(map(once, TABLE))
    seen = set(registry.ENTRIES).union(*(types for _, types in results))
    excused = tuple(" ".join(NOT_SWEPT.values()).split())
    unseen = [name for name in dir(tf.raw_ops) if stock.registered(name) and name not in seen]
    assert [name for name in unseen if not name.startswith(excused)] == []


@pytest.mark.parametrize(
    "name", ["cross entropy with free labels", "keras.ops.image.affine_transform", "hsv_to_rgb"]
)
def test_the_differences_catch_the_stock_tapes_errors(name):
    case = next(case for case in CASES if case.name == name)
    assert "not" in misses(case.function, case.inputs(), STOCK_TAPE, orders=(1,))["first order"]
