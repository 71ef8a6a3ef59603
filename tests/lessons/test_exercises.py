"""Each solution passes its checker, and plausible wrong answers are told what is wrong."""

import ast
import gc
import textwrap

import pytest
import torch

from gpulab import lessons
from gpulab.lab.exercise import Exercise
from gpulab.lab.modes import mode

EXERCISES = lessons.declared(Exercise)
# What the notebooks define before their exercises.
HELPERS = ("bits_of", "pick", "digit_at", "halves", "mix", "next_key")

# (exercise, a piece of its solution, a mistake in its place, words in the verdict)
MISTAKES = [
    ("start.count_blocks", "(n + block - 1) // block", "n // block + 1", "n = 4\n"),
    ("start.add_triton", "total, mask=mask", "total", "wrote outside `out`"),
    ("radix_select.make_keys", "bits >> 31 == 1", "x < 0", "comes before -0,"),
    ("start.add_torch", "offsets < len(x)", "offsets < min(len(x), 1024)", "At [1024]"),
    ("start.stopwatch", "gpu.launch()  # warm up", "", "includes compiling"),
    ("start.stopwatch", "gpu.synchronize()", "", "Had the kernel finished"),
    ("start.bytes_moved", "(2 + 2 + 3)", "6", "reads and its write"),
    ("radix_select.count_reads", "5", "4", "Which other kernel"),
    ("radix_select.make_keys", "bits ^ 0xFFFFFFFF", "bits ^ 0x80000000", "-2 comes before -1"),
    ("radix_select.make_keys", "bits ^ 0xFFFFFFFF", "~bits", "between 0 and 2**32"),
    ("radix_select.choose_digit", ">= rank", "> rank", "Expected (1, 1), but got None"),
    ("radix_select.histogram_triton", "256, mask=offsets < n", "256", "masked ones counted"),
    ("radix_select.histogram_torch", "minlength=256", "", "raised RuntimeError"),
    ("radix_select.slowest", "high, rank =", "high, _ =", "latencies = [7, 300]"),
    ("radix_select.slowest", "[latencies >> 8 == high]", "", "latencies = [7, 300]"),
    ("topk_regression.culprit", "choose_digit", "count_digits", "no faster than the row"),
    ("topk_regression.histogram_bytes", "(rows * blocks)", "rows", "blocks = 2"),
    ("topk_regression.fix", "digit + 1 :", "digit :", "expected"),
    (
        "topk_regression.fix",
        "digit_at(total",
        "digit_at(sum(map(histograms.load, range(len(histograms))))",
        "result is right, but",
    ),
    ("topk_regression.write_offsets", "append(total)", "append(total + 1)", "expected 0"),
    ("cond_predicates.find_predicates", "node.args[0]", "node", "but got ['cond']"),
    ("cond_predicates.write_the_pass", '["val"].cpu()', '["val"]', "`b_flag` should say cpu"),
    ("cond_predicates.write_the_pass", "[name].cpu()", "[name]", "`flag` should end up on cpu"),
    ("cond_predicates.break_it", "y * self.flag", "y * self.other", "still runs"),
    ("cond_predicates.mend_it", " and node not in u.args[3]", "", "a flag that a branch reads"),
    (
        "cond_predicates.graph_key",
        "bool(greedy)",
        "greedy",
        "would be replayed for 2 rows, greedy=T",
    ),
    ("cond_predicates.graph_key", "(greedy), temperature", "(greedy)", "temperature=0.7"),
    ("cond_predicates.graph_key", "logits.shape", "logits", "could share a graph"),
    ("rng_offsets.write_philox", "range(10)", "range(9)", "Expected the four words"),
    ("rng_offsets.write_philox", "*halves(counter)", "counter, 0", "counter = 4294967296"),
    ("rng_offsets.locate", "offset + i", "4 * offset + i", "offset = 8"),
    ("rng_offsets.first_overflow", " + each - 1", " + each", "Expected 8, but got 9"),
    ("rng_offsets.widen", "c_uint64(within.value)", "c_uint32(within.value)", "but got [0, 0]"),
    ("rng_offsets.widen", "2**64 - 1", "2**32 - 1", "AssertionError"),
    ("rng_offsets.widen", "assert within", "within", "Keep the check"),
    ("rng_offsets.predict_mask", "roll(-4)", "roll(4)", "A coin gets 50%"),
    ("one_read_topk.suspects", "amax(0)", "sum(0)", "9 is a winner"),
    ("one_read_topk.suspects", "topk(k)", "topk(lanes)", "All those of k lanes"),
    ("one_read_topk.suspects", "view(-1, lanes)", "view(lanes, -1).T", "not k whole lanes"),
    ("one_read_topk.find_dirty", "second >", "second >=", "hides nothing above 5"),
    ("one_read_topk.find_dirty", "[-1]", "[0]", "may hide more"),
    ("one_read_topk.crowd", "k - 1", "k", "makes 0 lanes dirty"),
    ("one_read_topk.nucleus", "size <= k", "size < k", "Expected the tokens"),
    ("one_read_topk.nucleus", " if size <= k else None", "", "return None"),
    ("static_launcher.pack", "f4xQQ", "fQQ", "That is 44 bytes"),
    ("static_launcher.pack", "n, stride, scale, 0", "stride, n, scale, 0", "would read n = 2"),
    ("static_launcher.variant", "n == 1, ", "", "need different variants"),
    ("static_launcher.variant", "address % 16 == 0", "address % 16", "could share"),
    ("static_launcher.step_time", "max(host, gpu)", "(host + gpu)", "Expected 28, but got 30"),
    ("static_launcher.break_the_cache", "square.T", "square + 1", "right for the second too"),
    ("persistent_reduction.busy_share", "size / lanes", "size / upper", "Expected 0.5"),
    ("persistent_reduction.better_rule", "lower >", "lower >=", "lower = 2\n  upper = 3"),
    ("persistent_reduction.batches", "2 * length <=", "2 * length <", "half padding"),
    ("persistent_reduction.batches", "2 * length <=", "length <", "and 1 will do"),
    ("host_memory.bump", "(size + 4095) // 4096 * 4096", "size", "should get 8192 and got 5000"),
    ("host_memory.bump", "if end <= capacity:", "if True:", "should get 8192 and got None"),
    ("host_memory.bump", "start if end <= ", "start if end < ", "should get 12288 and got None"),
    ("host_memory.count_bytes", "(abs(event) - 1)", "abs(event)", "Expected (4, 4)"),
    ("host_memory.count_bytes", "cached.remove(block)", "pass", "[9, -9, 9, 9, -9]"),
    ("host_memory.may_die", "size - 512 * blocks", "size", "Expected False"),
    ("host_memory.may_die", "max(size - 512 * blocks, 0)", "size - 512 * blocks", "(1, 8)"),
    ("unified_memory.same_view", ", view.storage_offset()", "", "For table[1:], expected"),
    ("unified_memory.same_view", "whole.as_strided", "view.as_strided", "a view of `whole`"),
    ("unified_memory.add_the_cpu", '"CPU"', '"Meta"', "no kernel for the CPU"),
    ("unified_memory.add_the_cpu", "like.new_empty", "torch.empty", "`like`'s dtype"),
    ("unified_memory.pages_touched", "row // rows_per_page for", "row for", "Expected 1"),
    ("unified_memory.reorder", "-reads.count(record)", "record not in reads", "and 7 can be"),
    ("small_fixes.widen_gradients", "None if old is None else old.float()", "None", "is lost"),
    ("small_fixes.widen_gradients", "parameter.grad, None", "2 * [parameter.grad]", "raised"),
    ("small_fixes.repeat_once", "tiles.clone(", "tiles.contiguous(", "shares memory"),
    ("small_fixes.repeat_once", "copy.view", "copy.clone().view", "copies 2 times"),
    ("small_fixes.repeat_once", "copy.view", "torch.cat([copy]).view", "copies 2 times"),
    ("small_fixes.widen_gradients", "= torch.float32", "= None", "grad_dtype` is None"),
    ("small_fixes.widen_gradients", "None if old is None else ", "", "raised AttributeError"),
    (
        "host_memory.bump",
        "(size + 4095) // 4096 * 4096",
        "max(4096, 1 << (size - 1).bit_length())",
        "[9000, 1]",
    ),
    ("host_memory.count_bytes", "cached.append(block)", "cached = [block]", "[5, 6, -5, -6, 7, 8]"),
    ("small_fixes.column_major", "(columns == 1 or ", "(", "shape = (1, 1)"),
    ("small_fixes.column_major", "(rows == 1 or", "(1 in shape or", "strides = (2, 1)"),
    ("small_fixes.encoder", '"B"', '"a"', "mends one extension"),
    ("small_fixes.tidy", '"C"', '"B"', "first branch returns"),
    ("rng_offsets.widen", "2**64 - 1 - count", "(2**64 - 1 - count) % 2**64", "[2**64] got"),
    (
        "cond_predicates.find_predicates",
        "is cond]",
        "is cond and node is next(iter(node.args[0].users))]",
        "two conds",
    ),
    ("capstone.draw_a_token", "_like(chances[:, :1])", "(len(chances), 1)", "on `chances.device`"),
    ("capstone.penalise", "return ", "[x + 1 for x in seen]; return ", "launches grow"),
    ("capstone.start_afresh", "range(layers)", "range(1)", "= 3, layer 1 would not"),
    ("capstone.start_afresh", '.filled").fill_', '.cache").fill_', "its cache anew"),
    (
        "capstone.penalise",
        "return ",
        "logits[torch.arange(len(seen))[:, None], seen] -= 1; return logits  # ",
        "on the CPU",
    ),
    ("capstone.draw_a_token", "borders <=", "borders + torch.zeros(2) <=", "a CPU tensor"),
    (
        "capstone.start_afresh",
        'get_buffer("position").zero_()',
        "position = torch.zeros(1)",
        "in place",
    ),
    ("capstone.best_case", "whole - part + part", "whole - part + 0", "ZeroDivisionError"),
    ("capstone.best_case", "(whole - part + part / faster)", "(whole / faster)", "Expected 1.67"),
    ("capstone.draw_a_token", "torch.rand_like(chances[:, :1])", "0.6", "replays drew [1, 1, 2]"),
    ("capstone.draw_a_token", "_like(chances[:, :1])", "(1)", "a number of its own"),
    ("capstone.draw_a_token", "_like(chances[:, :1])", "(1).item()", "could not be captured"),
    ("capstone.draw_a_token", "chances[:, :1]", "borders", "the draws' shares"),
    (
        "capstone.penalise",
        "scatter(1, seen, logits.gather(1, seen)",
        "scatter_add(1, seen, 0 * logits",
        "[[2, 2]]",
    ),
    (
        "capstone.penalise",
        "scatter(1, seen,",
        "scatter(1, torch.tensor(seen.tolist()),",
        "it waits",
    ),
]


@pytest.fixture
def answer_from(notebook_functions, cell):
    helpers = "\n".join(ast.unparse(notebook_functions[name]) for name in HELPERS)
    return lambda code: cell("import ctypes, struct\n" + helpers + textwrap.dedent(f"\n{code}"))


def runnable(name):
    if EXERCISES[name].triton and mode() == "reference":
        pytest.skip("needs Triton")
    return EXERCISES[name]


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_is_right(name, answer_from):
    exercise = runnable(name)
    assert len(exercise.hints) >= 2
    assert exercise.grade(answer_from(exercise.solution)) == ("right", "Right!")


@pytest.mark.parametrize(("name", "piece", "mistake", "words"), MISTAKES)
def test_a_mistake_is_named(name, piece, mistake, words, answer_from):
    exercise = runnable(name)
    assert piece in exercise.solution
    status, message = exercise.grade(answer_from(exercise.solution.replace(piece, mistake)))
    assert status == "wrong"
    assert words in message


def test_every_exercise_has_a_mistake_to_catch():
    assert {name for name, *_ in MISTAKES} == set(EXERCISES)


def test_checking_a_registration_leaves_torch_able_to_compile(answer_from):
    exercise = EXERCISES["unified_memory.add_the_cpu"]
    exercise.grade(answer_from(exercise.solution))
    gc.collect()
    assert dict(torch.export.default_decompositions())


def test_a_lambda_is_an_answer_too():
    answers = [None,
        lambda n, block: -(-n // block)]  # fmt: skip
    assert EXERCISES["start.count_blocks"].grade(answers[1]).status == "right"


def test_other_right_keys_are_accepted(answer_from):
    code = """
        def make_keys(x):
            magnitude = x.abs().view(torch.int32).long()
            return 2**31 + torch.where(x < 0, -magnitude, magnitude)
    """
    assert EXERCISES["radix_select.make_keys"].grade(answer_from(code)).status == "right"


@pytest.mark.skipif(mode() != "interpreter", reason="only the interpreter's reads can be trapped")
def test_a_load_without_a_mask_is_caught(answer_from):
    exercise = EXERCISES["start.add_triton"]
    answer = answer_from(exercise.solution.replace("y + offsets, mask=mask", "y + offsets"))
    assert "every load and store have a mask" in exercise.grade(answer).message


@pytest.mark.triton
def test_a_kernel_may_live_outside_the_answer(answer_from):
    code = """
        @triton.jit
        def kernel(x, y, out):
            at = tl.program_id(0) * 8 + tl.arange(0, 8)
            tl.store(out + at, tl.load(x + at) + tl.load(y + at))

        def add_triton(x, y, out):
            kernel[(1,)](x, y, out)
    """
    assert "wrote outside" in EXERCISES["start.add_triton"].grade(answer_from(code)).message
