"""Published models and exports at other sizes than the ones that they came with."""

import numpy as np
import pytest

import cellfuse
from cellfuse.frontend import load
from tests.support import EXPORTS, MODELS, assert_matches, export_case, model_case, run_onnxruntime
from tests.support.comparing import open_onnxruntime


def resized(feed, declared, sizes):
    """Cuts or repeats the inputs along the axes that `sizes` maps from their present size."""
    result = {}
    for name, array in feed.items():
        for axis, label in enumerate(declared[name]):
            if not isinstance(label, int) and array.shape[axis] in sizes:
                array = array.take(range(sizes[array.shape[axis]]), axis, mode="wrap")
        result[name] = array
    steps = next(iter(result.values())).shape[-1]
    lengths = {
        name: steps - np.arange(len(x)) % steps for name, x in result.items() if name.endswith("lengths")
    }
    return result | lengths


def dynamic_sizes(feed, declared):
    axes = [
        (label, size) for name, x in feed.items() for label, size in zip(declared[name], x.shape, strict=True)
    ]
    return sorted({size for label, size in axes if not isinstance(label, int)})


def check_other_sizes(case, target):
    """Where onnxruntime refuses a size, that size must be an InputError."""
    declared = {info.name: info.shape for info in load(case.path).inputs}
    model, session = cellfuse.compile(case.path, target), open_onnxruntime(case.path)
    # Long axes shrink first, to keep this quick.
    feed = resized(
        case.feed, declared, {size: size // 8 for size in dynamic_sizes(case.feed, declared) if size > 600}
    )
    feed = resized(feed, declared, {size: 40 for size in dynamic_sizes(feed, declared) if 100 < size <= 500})
    for size in dynamic_sizes(feed, declared):
        for other in (size + 1, size * 2 // 3 if size > 1 else 3):
            changed = resized(feed, declared, {size: other})
            try:
                expected = run_onnxruntime(session, changed)
            except Exception:  # onnxruntime's errors have no common base
                with pytest.raises(cellfuse.InputError, match="Fix:"):
                    model(changed)
            else:
                exact = cellfuse.compile(case.path, "numpy", float64=True) if target == "cpu" else None
                assert_matches(model(changed), expected, exact=exact and (lambda: exact(changed)))  # noqa: B023
    assert_matches(model(feed), run_onnxruntime(session, feed))


@pytest.mark.parametrize("target", ["numpy", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_at_other_sizes(name, target):
    check_other_sizes(model_case(name), target)


@pytest.mark.parametrize("target", ["numpy", "cpu"])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_at_other_sizes(name, target):
    check_other_sizes(export_case(name), target)


@pytest.mark.parametrize(
    "name", ["tashkeel", "nnsplit", "keras_gru_reset_after_export", "keras_bilstm_masking_export"]
)
def test_two_hundred_sizes_share_one_general_variant(name):
    case = export_case(name) if name.startswith("keras") else model_case(name)
    declared = {info.name: info.shape for info in load(case.path).inputs}
    batch, steps = next(iter(case.feed.values())).shape[:2]
    model = cellfuse.compile(case.path, "cpu")
    for number in np.random.default_rng(0).permutation(200):
        outputs = model.run(
            None, resized(case.feed, declared, {batch: 1 + number % 5, steps: 1 + number // 5})
        )
        assert len(outputs[0]) == 1 + number % 5
    assert model.compilations <= 2
