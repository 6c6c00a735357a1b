"""The convolutions that are drawn by seed."""

from itertools import islice


def test_a_seed_decides_the_rows(require):
    draw = require("benchmarks.drawn").draw
    first, again, other = (list(islice(draw(seed, "bfloat16"), 60)) for seed in (1, 1, 2))
    assert first == again and len({case.operation for case in first} & {case.operation for case in other}) < 10
    assert {case.batch for case in first} == {1, 2, 4, 8, 16, 32, 64, 128}
    assert {case.layout for case in first} == {"nhwc", "nchw"}


def test_the_worst_rows_come_last(require):
    rows = [{"name": str(n), "layout": "nhwc", "batch": 1, "ratio": 2.0 ** (n - 8)} for n in range(19)]
    *_, worse, worst, mean = require("benchmarks.drawn").table(rows)
    assert (worse[0], worst[0], mean[0], mean[-1]) == ("1", "0", "geometric mean of 19, with 8 losses", "2.00")
