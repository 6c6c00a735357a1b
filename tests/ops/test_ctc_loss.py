"""The CTC loss: its gradient, its lists of lengths, and labels that it cannot take."""

import numpy as np
import pytest

import numdnn

TARGETS = np.array([[1, 1, 2], [3, -100, -100]])
UNIFORM = np.full((4, 2, 4), np.log(0.25), np.float32)


def test_the_gradient_is_right_through_a_log_softmax(normal):
    def loss(logits, **options):
        return numdnn.ctc_loss(
            logits - np.logaddexp.reduce(logits, -1, keepdims=True), TARGETS, [6, 4], [3, 1], **options
        )

    logits, dy = normal(6, 2, 4, dtype="float64"), np.array([1.0, -2.0])
    (gradient,) = numdnn.ctc_loss_backward(dy, loss(logits, save=True)[1])
    steps = 1e-6 * np.eye(logits.size).reshape(-1, *logits.shape)
    differences = [(loss(logits + step) - loss(logits - step)) @ dy / 2e-6 for step in steps]
    np.testing.assert_allclose(gradient.ravel(), differences, atol=1e-7)


@pytest.mark.gpu
def test_on_a_gpu_a_label_that_is_no_class_spoils_only_its_own_sequence():
    arrays = [numdnn.asarray(array, "cuda") for array in (UNIFORM, TARGETS)]
    np.testing.assert_allclose(numdnn.ctc_loss(*arrays, [4, 4], [3, 2]).to_numpy("cpu"), [np.log(256), np.nan], 1e-6)


def test_a_class_that_cannot_occur_has_no_gradient(each_device):
    scores = np.where(np.arange(4)[:, None, None] == np.arange(4), -np.inf, UNIFORM)
    loss, saved = numdnn.ctc_loss(
        *(numdnn.asarray(a, each_device) for a in (scores, TARGETS)), [4, 4], [1, 1], save=True
    )
    gradient = numdnn.ctc_loss_backward(loss, saved).log_probs.to_numpy("cpu")
    assert np.isfinite(gradient).all() and not gradient[np.isinf(scores)].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TARGETS, [4, 5], [1, 1]), r"input_lengths\[1\]=5"),
        ((TARGETS, [4, 4], np.array([4, 1])), r"target_lengths\[0\]=4"),
        ((TARGETS[0], [4, 4], [2, 2]), "target_lengths add up to 4"),
        ((TARGETS[0], [4, 4], np.array([2, 2])), "target_lengths add up to 4"),
        ((TARGETS[:1], [4, 4], [1, 1]), "targets has shape"),
        ((TARGETS, [4, 4], [3, 2]), r"targets\[1, 1\]=-100 must be from 0 to 3"),
        ((np.array([1, 9, 4, 9], np.int32)[::2], [4, 4], [1, 1]), r"targets\[1\]=4 must be from 0 to 3"),
    ],
)
def test_errors_name_the_argument(arguments, message):
    with pytest.raises(numdnn.ArgumentError, match=message):
        numdnn.ctc_loss(UNIFORM, *arguments)


def test_a_replay_checks_its_labels():
    replay = numdnn.capture(lambda x, labels: numdnn.ctc_loss(x, labels, [4, 4], [3, 1]), UNIFORM, TARGETS)
    assert np.isfinite(replay(UNIFORM, TARGETS)).all()
    with pytest.raises(numdnn.ArgumentError, match=r"targets\[1, 0\]=4"):
        replay(UNIFORM, TARGETS + 1)


def test_a_long_sequence_keeps_its_gradient_accurate(normal):
    """Its loss is over 1,000, where float32's logarithms are 1e-4 apart."""
    log_probs = numdnn.log_softmax(normal(400, 2, 29).astype("float64"), 2)
    targets = np.arange(200).reshape(2, 100) % 28 + 1

    def gradient(x):
        loss, saved = numdnn.ctc_loss(x, targets, [400, 400], [100, 100], save=True)
        return numdnn.ctc_loss_backward(np.ones_like(loss), saved).log_probs

    expected = gradient(log_probs)
    assert np.linalg.norm(gradient(log_probs.astype("float32")) - expected) < 1e-4 * np.linalg.norm(expected)
