"""Reading files: what is taken, and what is refused with which words."""

import numpy as np
import pytest

import numdnn

from .models import loaded, onnx, written

pytestmark = pytest.mark.usefixtures("reference")

X = np.float32([1, 2, 3])


def scaling():
    return written("(float[3] x) => (float[3] y) { y = Mul(x, w) }", w=X)


def with_external_weight(folder, location="w.bin", **entries):
    model = scaling()
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_a_path_bytes_and_a_proto(tmp_path):
    onnx.save(scaling(), path := tmp_path / "modèle 1.onnx")
    for source in (path, str(path), path.read_bytes(), scaling()):
        assert numdnn.onnx.load(source).run(None, {"x": X})[0].tolist() == [1, 4, 9]
    with pytest.raises(numdnn.ArgumentTypeError, match="must be a path, bytes or"):
        numdnn.onnx.load(3)
    with pytest.raises(FileNotFoundError):
        numdnn.onnx.load(tmp_path / "absent.onnx")


def test_inputs_and_outputs_are_as_in_onnx_runtime():
    model = loaded("(int64[batch, 3, ?] a, float[1] w) => (bool[] b) { b = Equal(a, a) }", w=[1.0])
    assert [tuple(argument) for argument in model.get_inputs()] == [("a", "tensor(int64)", ["batch", 3, None])]
    assert [(output.name, output.type) for output in model.get_outputs()] == [("b", "tensor(bool)")]


def test_a_file_cut_anywhere_is_refused():
    model = scaling()
    del model.opset_import[1:]
    content = model.SerializeToString()
    for size in range(len(content)):
        with pytest.raises(numdnn.ArgumentError, match="cannot load the model: it is truncated"):
            numdnn.onnx.load(content[:size])


def test_a_damaged_file_gives_only_numdnns_errors():
    nodes = "c = Conv<pads=[1,1]>(x, w)  t = Transpose<perm=[2,0,1]>(c)  y = Reshape(t, s)"
    text = f"(float[1,1,3] x) => (float[] y) {{ {nodes} }}"
    content, refused = written(text, w=np.ones((2, 1, 3), "float32"), s=[-1, 2]).SerializeToString(), 0
    for place in range(len(content)):
        for flip in (1, 0x10, 0x80):
            try:
                damaged = numdnn.onnx.load(content[:place] + bytes([content[place] ^ flip]) + content[place + 1 :])
                damaged.run(None, {"x": X.reshape(1, 1, 3)})
            except numdnn.Error:
                refused += 1
    assert refused > len(content)


def test_a_git_lfs_pointer_is_named():
    with pytest.raises(numdnn.ArgumentError, match="git lfs pull"):
        numdnn.onnx.load(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, z)", "reads 'z', which nothing before it makes"),
        ("z = Relu(x)", "nothing makes the output 'y'"),
        ("y = Relu(x)  y = Neg(x)", "makes 'y', which is already made"),
        ("y = Relu(x, x)", "Relu.* is invalid.*input size 2"),
        ("y = Concat(x, x)", "Concat.* is invalid.*'axis' is missing"),
        ("y = Softmax<axis=1.5>(x)", "Softmax.* is invalid"),
    ],
)
def test_an_invalid_graph(nodes, message):
    with pytest.raises(numdnn.ArgumentError, match=message):
        loaded(f"(float[3] x) => (float[3] y) {{ {nodes} }}")


def test_a_weight_that_is_too_short():
    model = scaling()
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(numdnn.ArgumentError, match="tensor 'w' does not fit its shape"):
        numdnn.onnx.load(model)


def test_all_that_is_lacking_is_named_at_once():
    text = """(float[3,3] x, bool c) => (float[] y) {
        a = Det(x)  b = own.Twice(x)  d = own.Magic(x)  e = Cast<to=17>(x)
        f, g = MaxPool<kernel_shape=[1], storage_order=1>(x)
        y = If(c) <then_branch = t () => (int64[] n) { n = NonZero(x) },
                   else_branch = e () => (float[] r) { r = Relu(x) }>
    }"""
    twice = '<domain: "own", opset_import: ["": 19]> Twice (p) => (q) { q = Bernoulli(p) }'
    with pytest.raises(numdnn.UnsupportedError) as caught:
        loaded(text, 19, twice)
    assert str(caught.value).partition("lacks ")[2].split("; ") == [
        "Bernoulli", "Det", "MaxPool with storage_order=1", "NonZero of values that depend on the inputs",
        "own.Magic", "the dtype float8_e4m3fn",
    ]  # fmt: skip


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_whose_rules_are_unknown(opset):
    with pytest.raises(numdnn.UnsupportedError, match=f"Add of opset {opset}"):
        loaded("(float[3] x) => (float[3] y) { y = Add(x, x) }", opset)


def test_external_weights(tmp_path):
    path = with_external_weight(tmp_path, "data/w.bin", offset=4, length=12)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"junk" + X.tobytes())
    model = numdnn.onnx.load(path)
    (tmp_path / "data/w.bin").write_bytes(b"junk" + X.tobytes()[:-1])
    assert model.run(None, {"x": X})[0].tolist() == [1, 4, 9]
    with pytest.raises(numdnn.ArgumentError, match=r"'data/w\.bin', which is truncated"):
        numdnn.onnx.load(path)
    with pytest.raises(numdnn.ArgumentError, match="load the model by its path"):
        numdnn.onnx.load(path.read_bytes())
    with pytest.raises(numdnn.ArgumentError, match="has no such file"):
        numdnn.onnx.load(with_external_weight(tmp_path))
    with pytest.raises(numdnn.ArgumentError, match="cannot hold its 12 bytes"):
        numdnn.onnx.load(with_external_weight(tmp_path, offset=-1))


def test_external_weights_in_a_download_cache(tmp_path):
    """There each file is a link to one that is named by its digest."""
    stored = with_external_weight(tmp_path / "blobs")
    X.tofile(tmp_path / "blobs/0123")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to(stored)
    (snapshot / "w.bin").symlink_to(tmp_path / "blobs/0123")
    assert numdnn.onnx.load(snapshot / "model.onnx").run(None, {"x": X})[0].tolist() == [1, 4, 9]


def test_external_weights_outside_the_folder(tmp_path):
    X.tofile(outside := tmp_path / "w.bin")
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in ("../w.bin", outside, "link.bin", "up/w.bin"):
        with pytest.raises(numdnn.ArgumentError, match="outside the model's folder"):
            numdnn.onnx.load(with_external_weight(folder, location))


def test_functions_take_attributes_and_defaults():
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    functions = f"""
        {header} Leak <slope: float = 0.5> (p) => (q) {{ q = LeakyRelu<alpha: float = @slope>(p) }}
        {header} Both <s> (p) => (q) {{ x = own.Leak<slope: float = @s>(p)  q = own.Leak(x) }}
    """
    model = loaded("(float[3] x) => (float[3] y) { q = own.Both<s=0.25>(x)  y = Add(q, x) }", 17, functions)
    assert model.run(None, {"x": -8 * X})[0].tolist() == [-9, -18, -27]
    with pytest.raises(numdnn.ArgumentError, match="'Ever' calls itself"):
        loaded(
            "(float[3] x) => (float[3] y) { y = own.Ever(x) }", 17, f"{header} Ever (p) => (q) {{ q = own.Ever(p) }}"
        )
