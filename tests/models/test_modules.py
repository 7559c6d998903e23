"""PyTorch modules, against what PyTorch itself gives in 16 bits."""

import copy
import math
import subprocess
import sys

import pytest

import workbench as wb

torch = pytest.importorskip("torch")
nn = torch.nn
TYPES = {"fp16s": torch.float16, "bf16s": torch.bfloat16}


class Norm(nn.Module):
    def __init__(self, casts):
        super().__init__()
        self.casts = casts

    def forward(self, x):
        wide = x.float() if self.casts else x
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


class Block(nn.Module):
    def __init__(self, casts=True):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = nn.Linear(32, 64), nn.ReLU(inplace=True), nn.Linear(64, 32)
        self.drop, self.norm, self.head = nn.Dropout(0.5), Norm(casts), nn.Linear(32, 32)

    def forward(self, x):
        return self.head(self.norm(x + self.drop(self.down(self.act(self.up(x))))))


def tokens(scale=1):
    return scale * torch.randn(2, 24, 32, generator=torch.Generator().manual_seed(1))


def off(expected, actual):
    return float(((actual.double() - expected).norm() / expected.norm()).detach())


def exact(module, x):
    return copy.deepcopy(module).eval().double()(x.double())


@pytest.mark.parametrize("precision", TYPES)
def test_the_error_is_pytorchs_and_the_module_is_left_alone(precision):
    block, x, dtype = Block(), tokens(1000), TYPES[precision]
    trace = wb.trace(block, x, precision=precision)
    real = copy.deepcopy(block).eval().to(dtype)(x.to(dtype))
    assert trace.error == pytest.approx(off(exact(block, x), real), rel=1e-3)
    assert [row.name for row in trace] == ["up", "act", "down", "drop", "norm", "head", "Block"]
    assert trace.first_overflow is None  # its norm squares in float32
    own = copy.deepcopy(block.up).to(dtype)(x.to(dtype))
    assert trace["up"].own_error == pytest.approx(off(exact(block.up, x), own), rel=1e-3)
    assert 0.1 < trace["up"].weight_share < 0.6
    assert block.training and block.up.weight.dtype == torch.float32


def test_an_overflow_that_leaves_finite_values_is_named_and_passed():
    trace = wb.trace(Block(casts=False), tokens(1000))
    assert [(row.name, row.overflow) for row in trace if row.overflow] == [("norm", "intermediate")]
    assert (trace.mended, trace["norm"].remedy) == (("norm",), "Keep norm in fp32.")
    assert trace.error > 0.5 and trace["head"].accumulated_error == trace.mended_error < 2e-3
    kept = wb.trace(Block(casts=False), tokens(1000), keep=["*NORM*"])
    assert kept.first_overflow is None and kept["norm"].precision == "fp32"
    assert kept.error == pytest.approx(trace.mended_error)


def test_kept_neighbours_pass_on_values_that_do_not_fit():
    chain = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    chain[0].weight.data *= 1e4
    chain[1].weight.data /= 1e4
    trace = wb.trace(chain, tokens(100))
    assert [row.overflow for row in trace] == ["output", "", ""]
    assert (trace.error, trace.mended) == (math.inf, ("0", "1"))
    assert wb.trace(chain, tokens(100), keep=trace.mended).error < 2e-3
    assert wb.trace(chain, tokens(100), keep="*").error < 1e-6


@pytest.mark.parametrize("how", ["fill", "buffer", "finfo"])
def test_a_mask_constant_is_named_with_its_remedy(how):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("least", torch.tensor([-3.4e38 if how == "buffer" else 0]))
            self.softmax = nn.Softmax(-1)

        def forward(self, x, mask):
            least = -1e9 if how == "fill" else torch.finfo(x.dtype).min
            return self.softmax(
                x + mask * self.least if how == "buffer" else x.masked_fill(mask, least)
            )

    trace = wb.trace(Masked(), {"x": tokens(), "mask": torch.arange(32) > 20})
    assert max(row.own_error for row in trace) < 2e-3
    if how == "finfo":
        assert trace.first_overflow is None
    else:
        assert "clamp it to -1e+04" in trace["Masked"].remedy
        assert trace.error == math.inf and trace.mended_error < 2e-3


def test_pytorchs_own_transformer_with_samples_of_two_lengths(tmp_path):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    trace = wb.trace(layer, [tokens(), tokens()[:, :5].numpy()], precision="bf16s", keep="norm?")
    assert 1e-3 < trace["self_attn"].own_error < 1e-2
    wb.save(trace, tmp_path / "trace.wb")
    assert str(wb.load(tmp_path / "trace.wb")) == str(trace)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"keep": ["*conv*"]}, "no layer matches"),
        ({"keep": 3}, "list of names"),
        ({"precision": "fp16a"}, "sums in float32"),
        ({"backend": "numba"}, "no back end"),
        ({"inputs": torch.zeros(3)}, "did not run"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.trace(Block(), **{"inputs": tokens(), **keywords})


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("precision", "share"), [("bf16s", 0.8), ("bf16s", 0.1), ("q4_0", 0.6)])
def test_an_applied_plan_gives_its_error(precision, share, is_large, monkeypatch, tmp_path):
    if is_large:
        monkeypatch.setattr("workbench.models.planning.modules.LARGE", 0)
    model, x = nn.Sequential(Block(), Block()), tokens()
    before = wb.trace(model, x, precision=precision).error
    plan = wb.plan(model, x, precision=precision, target=share * before)
    assert plan.met and plan.keep and plan.error_before == pytest.approx(before)
    wb.save(plan, tmp_path / "plan.wb")
    mended = copy.deepcopy(wb.load(tmp_path / "plan.wb").apply(model))
    assert off(exact(model, x), mended(x)) == pytest.approx(plan.error, rel=1e-3)
    assert wb.trace(model, x, precision=precision, keep=plan.keep).error == pytest.approx(
        plan.error
    )
    assert model[0].up.weight.dtype == torch.float32
    with pytest.raises(wb.WorkbenchError, match="another model"):
        plan.apply(Block())


def test_a_plan_for_accuracy_keeps_only_the_layer_that_overflows():
    def agreement(expected, actual):
        return (expected.argmax(-1) == actual.argmax(-1)).mean()

    plan = wb.plan(Block(casts=False), tokens(1000), target=0.95, metric=agreement)
    assert (plan.keep, plan.higher_is_better) == (("norm",), True)
    assert max(plan.effects, key=plan.effects.get) == "norm"


@pytest.mark.full
def test_a_compiled_module_is_traced_as_it_was_written():
    code = """
import sys, torch, workbench as wb
module, x, graphs = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.randn(4, 8), []
plain = wb.trace(module, x)
assert "torch._dynamo" not in sys.modules
compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)
assert wb.trace(compiled, x).error == plain.error and not graphs
"""
    subprocess.run([sys.executable, "-c", code], check=True)
