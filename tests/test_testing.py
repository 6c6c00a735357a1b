"""The conformance suite itself: it passes what is right, and catches each kind of fault."""

from dataclasses import replace

import pytest

import numdnn
from numdnn import testing
from numdnn._ops.recurrent.cases import recurrent

CASE = "conv/2x24x9x7,to40,k3,float32,last,padding=1,bias,activation=relu"

# Its second candidate runs the reference, and then a statement on the views `x` and `y`.
FAULTY = """
    understands = {{"conv": Reference.understands["conv"]}}
    calls = 0

    def propose(self, problem, device):
        from numdnn._arrays.host import raw_view

        def damage(stream, x, y):
            beyond = raw_view(problem.y.view((1,), (1,)), y + problem.y.nbytes)
            x, y = raw_view(problem.x, x), raw_view(problem.y, y)
            Backend.calls += 1
            {}

        def build(planner):
            right.build(planner)
            planner.launch(damage, problem.x, problem.y)

        (right,) = Reference().propose(problem, device)
        return [right, backend.Refusal("other", "never"), backend.Candidate("{}", build)]
"""

# A device other than the CPU, whose memory happens to be the host's.
CARD = """
    kinds = ("card",)
    understands, propose = Reference.understands, Reference.propose

    class Card(backend.Device):
        name, model = "card:0", "pretend"

        def allocate(self, nbytes, stream):
            memory = np.full(nbytes + 64, 0xFF, np.uint8)
            return SimpleNamespace(address=memory.ctypes.data + 63 & -64, memory=memory)

        def copy(self, target, source, nbytes, stream):
            ctypes.memmove(target, source, nbytes)

    def devices(self, card=Card()):
        return [card]
"""


@pytest.fixture
def faulty(plugin):
    def run(statement, name="second", **options):
        numdnn.add_backend_path(plugin("faulty", FAULTY.format(statement, name)))
        return testing.run(*testing.cases(CASE), backend="faulty", **options)

    return run


def test_names_are_unique_and_most_cases_are_tiny():
    cases = testing.cases()
    assert len({case.name for case in cases}) == len(cases) and not any(" " in case.name for case in cases)
    assert len(cases) / 2 < sum(case.tiny for case in cases) < len(cases)
    assert {case.op for case in testing.cases("softmax")} == {"softmax", "log_softmax"}


@pytest.mark.parametrize("family", sorted({case.name.partition("/")[0] for case in testing.cases()}))
def test_the_reference_passes(family):
    for case in [case for case in testing.cases(family) if case.tiny][::4]:
        assert testing.verify(case, backend="reference")


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("y[1, 39, 0, 8, 6] += 2e-4", "y: 1 of 5040 elements are wrong (0 are NaN), all within [1:2, 39:40, 8:9, 6:7]"),
        ("y[0, 3] = np.nan", "63 are NaN"),
        ("y[...] = y.astype('float16')", "elements are wrong"),
        ("y[...] = np.nextafter(y, np.float32(0))", "with small integers"),
        ("y[0, 0] += 0 * beyond[0]", "63 are NaN"),
        ("y += 0 * x.sum()", "with NaN and infinities"),
        ("y[np.isinf(y)] = np.nan", "with NaN and infinities"),
        ("y += np.float32(1e-15) * (x.max() > 1e9) * np.nan_to_num(x, posinf=0).max()", "with a huge value"),
        ("beyond[0] = 0", "y: 1 elements around it changed, at offsets 5040 to 5040"),
        ("x[0, 1, 0, 0, 0] += 1", "x: 1 elements in or around this input changed"),
        ("y *= 1 + 2**-23 * (Backend.calls == 2)", "second call, y:"),
        ("raise OverflowError('no room')", "OverflowError: no room"),
    ],
)
def test_a_fault_in_a_candidate_that_is_not_chosen_is_caught(statement, complaint, faulty):
    right, wrong, backward = faulty(statement)
    assert (right.status, wrong.status, backward.status) == ("passed", "failed", "unsupported")
    assert complaint in wrong.detail
    assert "conv x=float32[2,24,1,9,7]" in str(wrong) and "-> second" in str(wrong)


@pytest.mark.parametrize("layout", ["offset", "gapped", "flipped"])
def test_a_constant_of_any_layout_reaches_the_candidate_that_is_named(layout, plugin):
    numdnn.add_backend_path(plugin("faulty", FAULTY.format("y[...] = 0", "second")))
    (case,) = testing.cases(CASE)
    inputs = case.inputs | {"weight": case.inputs["weight"]._replace(layout=layout, constant=True)}
    outcomes = testing.run(replace(case, inputs=inputs, gradients=False), backend="faulty")
    assert [outcome.status for outcome in outcomes] == ["passed", "failed"]


def test_winograd_has_a_wider_tolerance_and_need_not_be_exact(faulty):
    assert faulty("y *= 1 + 1e-4", "winograd/4x4")[1].status == "passed"


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"candidates": "second"}, ["second/8"]),
        ({"candidates": lambda name: "/" in name}, ["second/8"]),
        ({"first": True}, ["reference"]),
        ({"candidates": "absent"}, []),
    ],
)
def test_candidates_can_be_filtered(options, names, faulty):
    outcomes = faulty("pass", "second/8", **options)
    assert [outcome.choices[0][1] for outcome in outcomes if outcome.status == "passed"] == names


def test_rounding_may_lift_a_sum_over_the_corner_of_a_relu_cell():
    outcomes = testing.run(recurrent("relu", 5, 40, 8, 48, "bfloat16"), backend="reference")
    assert {outcome.status for outcome in outcomes} == {"passed"}


def test_verify_fails_on_unclaimed_cases_and_when_nothing_ran(plugin):
    numdnn.add_backend_path(plugin("toy"))
    with pytest.raises(AssertionError, match="toy: has no conv"):
        testing.verify(*testing.cases(CASE), backend="toy")
    with pytest.raises(AssertionError, match="nothing ran"):
        testing.verify(*testing.cases(CASE), backend="reference", candidates="absent")


@pytest.mark.parametrize("pattern", ["*flipped*", "*bfloat16*", "*constant*", "batch_norm/*offset*", "*/0x*"])
def test_on_a_device_with_memory_of_its_own(pattern, plugin):
    numdnn.add_backend_path(plugin("card", CARD))
    outcomes = [outcome for case in testing.cases(pattern) if case.tiny for outcome in testing.verify(case, "card")]
    assert outcomes


def test_copies_between_devices(plugin, normal):
    numdnn.add_backend_path(plugin("card", CARD))
    x, out = normal(4, 6)[::-1, ::2], normal(3, 8)[:, ::2].T
    there = numdnn.asarray(x, "card")
    assert there.device == numdnn.constant(x, "card").device == "card:0"
    assert (numdnn.copy(there, out) == x).all() and (numdnn.asarray(there[1:, 0], "cpu") == x[1:, 0]).all()
    with pytest.raises(numdnn.ArgumentError, match="cannot be captured"):
        numdnn.capture(lambda y: numdnn.asarray(x, "card"), there)


def test_a_backend_that_raises_while_proposing_fails_only_that_call(plugin):
    body = """
        def propose(self, problem, device):
            if problem.expr.op == "activate":
                raise LookupError("no tile")
            return []
    """
    numdnn.add_backend_path(plugin("toy", body))
    forward, backward = testing.run(*testing.cases("*kind=tanh"), backend="toy")
    assert (forward.status, backward.status) == ("failed", "unsupported") and "no tile" in forward.detail
