import io

import programs
import pytest
import torch
from programs import CASES, MOVED, ON_CPU, SHAPE, STAYED, assert_same_over_calls, runnable
from torch.fx.node import map_arg

from gpulab import MoveCondPredicateToCpuPass
from gpulab.passes import graphs

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA needs a CUDA build")


def move(program):
    mover = MoveCondPredicateToCpuPass()
    assert mover(program) is program
    program.validate()
    return mover.report


def devices(value):
    return [tensor.device.type for tensor in graphs.tensors(value)]


def assert_labels_are_true(program):
    """Torch's own rules put each op's result where its label says, and refuse mixed devices."""
    for name, node in graphs.all_nodes(program.graph_module):
        if call := graphs.call_of(node):
            for subgraph in call.subgraphs:
                assert [*map(devices, graphs.placeholders(subgraph))] == [
                    *map(devices, call.operands)
                ]
            for subgraph in call.producers:
                produced = [kind for out in graphs.outputs(subgraph) for kind in devices(out)]
                assert produced == devices(node), name
        elif node.op == "call_function" and devices(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            with graphs.tensors(node)[0].fake_mode:
                assert [node.target(*args, **kwargs).device.type] == devices(node), name


def check(program, reference):
    report = move(program)
    assert_labels_are_true(program)
    text = str(program)
    again = [decision.outcome for decision in move(program)]
    assert again == [ON_CPU if d.outcome == MOVED else d.outcome for d in report]
    assert str(program) == text
    assert_same_over_calls(runnable(program).module(), reference)
    return [decision.outcome for decision in report]


@pytest.mark.parametrize("case", CASES)
def test_cases(case):
    body, outcomes = CASES[case]
    assert check(*programs.export(body)) == outcomes


@pytest.mark.parametrize("options", [{"strict": True}, {"functional": True}])
@pytest.mark.parametrize("case", ["a cache", "nested", "a step counter", "written from the input"])
def test_strict_and_functional_exports(case, options):
    body, outcomes = CASES[case]
    assert check(*programs.export(body, **options)) == outcomes


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    check(*programs.export(programs.random_body(seed)))


def test_only_the_flags_tensor_moves_and_a_persistent_one_keeps_its_label():
    program, _ = programs.export("return branch(self.saved, branch(self.a, x))", fake_state=True)
    before = dict(program.constants)
    move(program)
    assert program.constants.keys() == before.keys()
    assert [name for name in before if program.constants[name] is not before[name]] == ["a"]
    assert (before["a"].device.type, program.constants["a"].device.type) == ("cuda", "cpu")
    labels = {node.name: devices(node) for node in graphs.placeholders(program.graph_module)}
    assert (labels["b_a"], labels["b_saved"]) == (["cpu"], ["cuda"])
    assert program.state_dict["saved"].is_cuda


def test_relatives_of_the_program_do_not_change():
    program, _ = programs.export(CASES["a branch returns the new flag"][0], fake_state=True)
    earlier, derived = program.module(), program.run_decompositions()
    code = earlier.false_graph_0.code
    move(derived)
    assert program.constants["a"].is_cuda
    move(program)
    assert earlier.false_graph_0.code == code != program.graph_module.false_graph_0.code


def test_running_the_result_leaves_the_original_flag_alone():
    program, _ = programs.export(CASES["a step counter"][0])
    original = program.constants["step"]
    move(program)
    runnable(program).module()(torch.ones(SHAPE, device=programs.device()))
    assert (int(original), int(program.constants["step"])) == (0, 1)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("derived", "cond: moved. It depends only on `a`, `b`."),
        ("computed from the input", "It depends on the input `x`."),
        ("a persistent flag", "the persistent buffer `saved`"),
        ("a flag that the GPU reads", "GPU code also uses it: `mul` ties it to"),
        ("a flag that a branch reads", "`true_graph_0.mul` ties it to the input `x`"),
        ("a large buffer", "more than 1024 elements"),
        ("rounding", "`sin`, whose result may differ"),
    ],
)
def test_the_report_says_why(case, words):
    (decision,) = move(programs.export(CASES[case][0])[0])
    assert words in str(decision)


def test_a_flag_inside_an_unknown_operator_stays():
    body = "return map(lambda row: branch(self.a, row), x)"
    program, reference = programs.export(body)
    assert [decision.outcome for decision in move(program)] == [STAYED]
    assert_same_over_calls(runnable(program).module(), reference)


@pytest.mark.parametrize(
    "case", ["a cache", "nested", "a loop", "two names", "two flags that start equal"]
)
@pytest.mark.filterwarnings("ignore:No complete tensor", "ignore:The given buffer")
def test_it_survives_saving(case):
    program, reference = programs.export(CASES[case][0])
    moved = [name for decision in move(program) for name in decision.buffers]
    program.example_inputs = ((torch.zeros(SHAPE, device=programs.device()),), {})
    torch.export.save(runnable(program), saved := io.BytesIO())
    loaded = torch.export.load(saved)
    assert {decision.outcome for decision in move(loaded)} == {ON_CPU}
    assert_same_over_calls(loaded.module(), reference, names=moved)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [name for name, (_, ends) in CASES.items() if set(ends) == {MOVED}]
)
def test_the_waits_are_gone(case, forbid_waits):
    program, _ = programs.export(CASES[case][0])
    x = torch.ones(SHAPE, device="cuda")
    before = program.module()
    with pytest.raises(RuntimeError, match="synchronizing"), forbid_waits():
        before(x)
    move(program)
    after = program.module()
    with forbid_waits():
        after(x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", ["a cache", "nested", "a loop", "a step counter", "a branch returns the new flag"]
)
def test_it_compiles_with_aotinductor(case, tmp_path):
    program, reference = programs.export(CASES[case][0])
    move(program)
    path = torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(tmp_path / "a.pt2"),
        # Or Inductor takes a one-element buffer for a constant, on any device, though it changes.
        inductor_configs={"joint_graph_constant_folding": False}
        if "step" in CASES[case][0]
        else {},
    )
    compiled = torch._inductor.aoti_load_package(path)
    for x in torch.randn(5, *SHAPE):
        torch.testing.assert_close(compiled(x.cuda()).cpu(), reference(x), rtol=1e-4, atol=1e-4)
