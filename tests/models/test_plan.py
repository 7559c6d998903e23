import random

import numpy as np
import pytest

import workbench as wb
from workbench.models.planning.search import smallest_set
from workbench.numerics.arrays import relative_l2


@pytest.mark.parametrize("seed", range(30))
def test_the_search_never_loses_to_a_prefix_or_a_suffix(seed):
    names = [f"layer{i}" for i in range(12)]

    def error(keep):  # it falls as layers are kept, but not steadily
        return random.Random(f"{seed}{sorted(keep)}").uniform(0.3, 1) * (1 - len(keep) / 12)

    keep = smallest_set(
        names, error, 0.3, {name: error(frozenset(names) - {name}) for name in names}
    )
    assert all(error(keep - {name}) > 0.3 for name in keep)
    assert error(keep) <= 0.3
    assert all(min(error(names[:n]), error(names[-n:])) > 0.3 for n in range(1, len(keep)))


def test_the_search_finds_the_few_layers_that_matter():
    names = [str(i) for i in range(50)]
    sizes = dict.fromkeys(names, 0.001) | {"17": 1, "31": 0.5}
    keep = smallest_set(
        names, lambda keep: np.linalg.norm([sizes[n] for n in names if n not in keep]), 0.01, sizes
    )
    assert keep == {"17", "31"}


@pytest.mark.parametrize(
    ("backend", "precision"), [("reference", "fp16a"), ("reference", "bf16s"), ("ncnn", "bf16s")]
)
def test_the_saved_model_gives_the_planned_error(small, x, tmp_path, backend, precision):
    exact = wb.run_model(small, x, precision="fp64")["out"]
    before = relative_l2(exact, wb.run_model(small, x, backend, precision=precision)["out"])
    plan = wb.plan(small, x, precision=precision, target=0.7 * before, backend=backend)
    assert plan.error_before == pytest.approx(before)
    assert 0 < len(plan.keep) < plan.layers
    assert plan.weight_bytes > plan.weight_bytes_before
    wb.save_model(small, tmp_path / "out.param", plan=plan)
    after = wb.run_model(wb.load_model(tmp_path / "out.param"), x, backend, precision=precision)
    assert relative_l2(exact, after["out"]) == pytest.approx(plan.error)
    assert plan.met


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("ncnn", "bf16s"),
        *(pytest.param("ncnn-vulkan", each, marks=pytest.mark.full) for each in ("fp16s", "fp16a")),
    ],
)
def test_any_one_layer_can_be_kept_on_ncnn(small, x, tmp_path, backend, precision):
    """A masked layer that is fed a 16-bit blob reads it as float32."""
    if backend not in [each.name for each in wb.devices()]:
        pytest.skip(f"{backend} cannot run here")
    exact = wb.run_model(small, x)["out"]
    for name in ("conv1", "split", "conv2", "add", "fc"):
        small.save(tmp_path / "one.param", [name])
        kept = wb.run_model(wb.load_model(tmp_path / "one.param"), x, backend, precision=precision)
        assert relative_l2(exact, kept["out"]) < 0.02, name


def test_an_overflow_is_mended(written):
    model = written(
        "Input x 0 1 x",
        "ReLU r 1 1 x a",
        "Pooling mean 1 1 a b 0=1 4=1",
        "TanH t 1 1 b c",
        "Concat j 1 1 b y",
    )
    plan = wb.plan(model, np.full((4, 32, 32), 200), precision="fp16a")
    assert (plan.keep, plan.error_before, plan.arithmetic_share) == (("mean",), np.inf, 1)


def test_targets_that_need_nothing_or_cannot_be_met(small, x, tmp_path):
    assert wb.plan(small, x, target=0.5).keep == ()
    plan = wb.plan(small, x, target=1e-12)
    assert not plan.met
    assert "cannot be met" in str(plan)
    with pytest.raises(wb.WorkbenchError, match="does not meet"):
        wb.save_model(small, tmp_path / "out.param", plan=plan)


def test_an_int8_plan_chooses_among_the_layers_that_quantise(small, x, tmp_path):
    plan = wb.plan(small, x, precision="int8", target=0.012)
    assert plan.layers == 5
    assert plan.met
    assert plan.keep
    with pytest.raises(wb.WorkbenchError, match="what-if"):
        wb.save_model(small, tmp_path / "out.param", plan=plan)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"target": -1}, "target=-1"),
        ({"target": "1%"}, "target='1%'"),
        ({"precision": "fp32"}, "nothing to keep"),
        ({"precision": "int8", "backend": "ncnn"}, "cannot run"),
        ({"backend": "ncnn", "precision": "bf16s", "shape_hint": True}, "shape_hint"),
    ],
)
def test_mistakes_are_named(small, x, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.plan(small, x, **keywords)


def cosine(expected, actual):
    return np.vdot(expected, actual) / np.linalg.norm(expected) / np.linalg.norm(actual)


def test_the_search_keeps_a_pair_that_helps_only_together():
    names = [str(i) for i in range(20)]
    effects = dict.fromkeys(names, 1.0) | {"18": 0.1, "19": 2.0}

    def error(keep):
        return sum(effects[n] for n in names if n not in keep) - 5 * (keep >= {"18", "19"})

    assert smallest_set(names, error, 14, effects) == {"18", "19"}


def test_a_metric_may_be_a_score_or_a_loss(small, x):
    before = wb.plan(small, x, precision="q4_0", target=0.5, metric=cosine)
    assert before.keep == () and before.higher_is_better and min(before.effects.values()) > 0
    target = (1 - before.error) / 3
    score = wb.plan(small, x, precision="q4_0", target=1 - target, metric=cosine)
    loss = wb.plan(small, x, precision="q4_0", target=target, metric=lambda *y: 1 - cosine(*y))
    assert score.met and loss.met and () != score.keep == loss.keep
    assert "cosine ≥" in str(score) and wb.heatmap(score).png()
    assert not wb.plan(small, x, precision="q4_0", target=1.5, metric=cosine).met
    # 18 bytes for each 32 weights of a row, which is padded: conv1's have 27, conv3's 144.
    blocks = 16 + 16 + 16 * 5 + 8 + 64 * 9
    assert before.weight_bytes == 18 * blocks + 4 * (16 + 16 + 16 + 8 + 64)


def test_groups_candidates_and_held_out_samples(small, x):
    target = 0.8 * wb.trace(small, x, precision="bf16s").error
    settings = {"precision": "bf16s", "target": target}
    groups = {"convolutions": "conv*", "tail": ["flat", "fc"]}
    plan = wb.plan(small, x, groups=groups, holdout=-x, **settings)
    assert list(plan.effects) == ["convolutions", "relu1", "split", "add", "pool", "tail"]
    assert all(len({name in plan.keep for name in each}) == 1 for each in plan.groups.values())
    unseen = wb.trace(small, -x, precision="bf16s", keep=plan.keep)
    assert plan.met and plan.holdout_error == pytest.approx(unseen.error)
    few = wb.plan(small, x, candidates=["split"], **settings)
    assert (few.met, few.keep) == (False, ("split",))
    with pytest.raises(wb.WorkbenchError, match="conv1 is in"):
        wb.plan(small, x, groups=["conv*", "*1"], **settings)


def test_another_models_plan_is_refused(small, x, tmp_path):
    plan = wb.plan(small, x, target=0.5)
    wb.save(plan, tmp_path / "plan.wb")
    other = wb.load_model(tmp_path / "net.param", seed=1)
    with pytest.raises(wb.WorkbenchError, match="another model"):
        wb.save_model(other, tmp_path / "out.param", plan=wb.load(tmp_path / "plan.wb"))


@pytest.mark.parametrize(
    "settings",
    [{"precision": "fp16s"}, {"precision": "bf16s"}, {"precision": "int8", "activations": "q8_0"}],
)
def test_a_large_models_quick_runs_agree_with_emulation(real, monkeypatch, settings):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("workbench.models.planning.graphs.LARGE", 0)
    model, x = real("svtr.onnx")
    before = wb.trace(model, x, **settings).error
    plan = wb.plan(model, x, target=before / 2, **settings)
    assert "onnxruntime" in plan.device and plan.met and len(plan.keep) < plan.layers
    assert plan.error_before == pytest.approx(before, rel=0.1)
    assert plan.error == pytest.approx(
        wb.trace(model, x, keep=plan.keep, **settings).error, rel=0.1
    )
