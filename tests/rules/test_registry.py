"""Every entry's every capability is used by a row that passes, and every op has been swept."""

import pickle

import pytest
import tensorflow as tf

from mixedgrad._rules import registry, stock
from mixedgrad._tf import op_defs
from tests.ops import capabilities, keras_ops_table, sweep_table, test_state
from tests.ops.differences import misses
from tests.ops.op_table import ROWS
from tests.ops.program_table import PROGRAMS
from tests.support import STOCK_TAPE

pytestmark = pytest.mark.cells
CASES = sweep_table.CASES + keras_ops_table.CASES
TABLE = [*ROWS, *CASES, *PROGRAMS]
name_of = lambda each: each.name

# Ops that nothing can make here, by an op with the same entry that a program does use.
ALIKE = {"CudnnRNNV3": "CudnnRNN CudnnRNNV2", "Switch": "Enter Exit Merge NextIteration"}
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
        types = capabilities.check_second_run(row.function, inputs)
        entries = list(map(registry.entry_for, types))
        if row.second_order and any(entry.taylor for entry in entries):
            capabilities.check_series(row.function, inputs)
        if row.half and any(entry.scaled or entry.curve for entry in entries):
            capabilities.check_half_kernels(row.function, row.inputs(row.half[0]))
    return used | capabilities.check_slices(row.function, inputs), types


def run_case(case):
    inputs = case.inputs()
    with capabilities.noting_uses() as used:
        with capabilities.noting_warnings(warned := [], "jvp"):
            assert misses(case.function, inputs) == dict.fromkeys(case.raises, "raises")
        assert bool(warned) == case.whole_jacobian
        if case.jacobians:
            assert capabilities.check_jacobians(case.function, inputs) == (case.loops, case.mixes)
        own = case in sweep_table.CASES
        types = capabilities.check_second_run(case.function, inputs) if own else set()
        if case.jacobians and any(registry.entry_for(each).taylor for each in types):
            capabilities.check_series(case.function, inputs)
    if case.jacobians:
        used |= capabilities.check_slices(case.function, inputs)
    return used, types


def run_program(name):
    with capabilities.noting_uses() as used:
        sliced = PROGRAMS[name]()
    return used | (sliced or set()), set()


@pytest.fixture(scope="module")
def once(tmp_path_factory, worker_id):
    """Runs a row, a case or a program, unless it has passed in any process of this run."""
    base = tmp_path_factory.getbasetemp()
    folder = base if worker_id == "master" else base.parent

    def run(each):
        path = folder / f"table_{TABLE.index(each)}.pickle"
        if not path.exists():
            draft = path.with_suffix(f".{worker_id}")
            check = run_case if each in CASES else run_row if each in ROWS else run_program
            draft.write_bytes(pickle.dumps(check(each)))
            draft.replace(path)
        return pickle.loads(path.read_bytes())

    return run


@pytest.mark.parametrize("row", ROWS, ids=name_of)
def test_jacobians_second_run_and_half_kernels(once, row):
    once(row)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_both_orders_and_forward_mode_match_differences(once, case):
    once(case)


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_cannot_be_a_row(once, name):
    once(name)


def is_boolean(op_type):
    """Such an op has an entry only to say what a second run of it costs."""
    outputs = hasattr(tf.raw_ops, op_type) and op_defs.definition(op_type).output_arg
    return bool(outputs) and all(each.type == tf.bool.as_datatype_enum for each in outputs)


def all_results(once):
    """Last row first: another worker may be running the rows' own tests, first row first."""
    return list(map(once, reversed(TABLE)))


def test_no_entry_or_capability_lacks_a_row(once):
    results = all_results(once)
    used = set().union(*(used for used, _ in results))
    used |= {
        (name, "cut")
        for name in (*test_state.CUTS, *test_state.ASSIGNMENTS, "Assert", "VariableShape")
    }
    for name, others in ALIKE.items():
        assert all(registry._entries[each] is registry._entries[name] for each in others.split())
        used |= {(each, rule) for each in others.split() for op, rule in used if op == name}
    lacking = [
        (name, capability)
        for name, entry in registry._entries.items()
        for capability in capabilities.capabilities(name)
        if (name, capability) not in used and not is_boolean(name)
    ]
    assert not lacking, str(lacking)


def test_every_rule_in_tensorflows_registry_is_swept(once):
    results = all_results(once)
    seen = set(registry._entries).union(*(types for _, types in results))
    excused = tuple(" ".join(NOT_SWEPT.values()).split())
    unseen = [name for name in dir(tf.raw_ops) if stock.registered(name) and name not in seen]
    assert [name for name in unseen if not name.startswith(excused)] == []


@pytest.mark.parametrize(
    "name", ["cross entropy with free labels", "keras.ops.image.affine_transform", "hsv_to_rgb"]
)
def test_the_differences_catch_the_stock_tapes_errors(name):
    case = next(case for case in CASES if case.name == name)
    assert "not" in misses(case.function, case.inputs(), STOCK_TAPE, orders=(1,))["first order"]
