"""A model against its conversion."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench.cli import main
from workbench.numerics.arrays import relative_l2

torch = pytest.importorskip("torch")
conversions = pytest.importorskip("benchmarks.conversions")
nn = torch.nn


@pytest.fixture
def module():
    torch.manual_seed(0)
    layers = []
    for before in (3, 8, 8):
        layers += [nn.Conv2d(before, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]
        layers[-2].running_var.uniform_(0.3, 2)
        layers[-2].running_mean.normal_(0, 0.2)
    return nn.Sequential(*layers).eval()


@pytest.fixture
def converted(module, tmp_path):
    """As ncnn, with each batch norm and ReLU in its convolution. The second one gets the slip."""

    def convert(settings="4=1 9=1", eps=1e-5, order=range(8), store=lambda w: w):
        lines, buffers = ["Input in 0 1 b0"], []
        for i in range(3):
            conv, norm = module[3 * i], module[3 * i + 1]
            gain = (norm.running_var + (eps if i == 1 else 1e-5)) ** -0.5
            w = (conv.weight * gain[:, None, None, None]).detach().numpy()
            bias = ((conv.bias - norm.running_mean) * gain).detach().numpy()
            chosen = list(order if i == 1 else range(8))
            buffers += [0, store(w[chosen]), bias[chosen]]
            rest = settings if i == 1 else "4=1 9=1"
            lines.append(f"Convolution c{i} 1 1 b{i} b{i + 1} 0=8 1=3 5=1 6={w.size} {rest}")
        (tmp_path / "net.param").write_text("\n".join(["7767517", "4 4", *lines]))
        (tmp_path / "net.bin").write_bytes(b"".join(np.float32(b).tobytes() for b in buffers))
        return wb.load_model(tmp_path / "net.param")

    return convert


def test_a_folded_twin_has_no_divergence_either_way(module, converted, x):
    found = wb.diff(module, converted(), x[None])
    assert (found.first_divergence, found.narrowed) == (None, {})
    assert [(row.name, row.source) for row in found] == [("c0", "2"), ("c1", "5"), ("c2", "8")]
    assert 0 < found.error < 1e-6
    assert wb.diff(converted(), module, x).first_divergence is None


@pytest.mark.parametrize("rounding", [None, "nearest", "truncate"])
@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ({"settings": "2=2 4=2 9=1"}, "source"),
        ({"settings": "4=0 9=1"}, "(8, 10, 10)"),
        ({"settings": "4=1"}, "lacks the source's relu 5"),
        ({"settings": "4=1 9=2 -23310=1,0.1"}, "source"),
        ({"eps": 3e-4}, "off the source's"),  # no larger than what float16 weights cost
        ({"order": [0, 1, 5, 3, 4, 2, 6, 7]}, "source"),
    ],
)
def test_a_slip_is_found_at_its_layer(module, converted, x, slip, words, rounding):
    def store(w):
        return wb.round_to(w, "float16", rounding) if rounding else w

    found = wb.diff(module, converted(**slip, store=store), x[None])
    assert found.first_divergence == "c1", found
    assert words in found.finding


@pytest.mark.parametrize(("rounding", "word"), [("nearest", "rounded"), ("truncate", "truncated")])
def test_narrowed_weights_are_named_with_their_cost(module, converted, x, rounding, word):
    model = converted(store=lambda w: wb.round_to(w, "float16", rounding))
    found = wb.diff(module, model, x[None])
    assert (found.first_divergence, found.narrowed) == (None, {f"{word} to float16": 3})
    exact = module(torch.tensor(x[None]))[0].detach().numpy()
    cost = relative_l2(exact, wb.run_model(model, x)["b3"])
    assert found.narrowing_cost == pytest.approx(cost, rel=0.01)


def test_two_modules(module, x):
    other = copy.deepcopy(module)
    assert wb.diff(module, copy.deepcopy(module).half(), x[None]).first_divergence is None
    other[4].eps = 1e-3
    found = wb.diff(module, other, x[None])
    assert found.first_divergence == "4" and "scaled" in found.finding
    assert wb.diff(module, module[:-1], x[None]).first_divergence == "7"
    assert wb.diff(module, nn.Sequential(*module, nn.Tanh()), x[None]).first_divergence == "9"
    extra = nn.Sequential(*module[:3], nn.Tanh(), *module[3:])
    assert wb.diff(module, extra, x[None]).first_divergence == "3"


def test_the_command_the_picture_and_the_saved_diff(converted, x, tmp_path, capsys):
    wb.save_model(converted(), tmp_path / "source.param")
    wrong = converted(order=[0, 1, 5, 3, 4, 2, 6, 7])
    np.save(tmp_path / "x.npy", x)
    source, other, data, page = (
        str(tmp_path / name) for name in ("source.param", "net.param", "x.npy", "diff.html")
    )
    assert main(["diff", source, other, data, "--json", "--html", page]) == 1
    assert "Channels 2 and 5 are swapped" in json.loads(capsys.readouterr().out)["finding"]
    assert "first divergence: c1" in (tmp_path / "diff.html").read_text()
    assert main(["diff", source, source, data]) == 0
    found = wb.diff(source, replace(wrong, name="wrong"), x)
    assert set(found["c1"].own.worst[:2]) == {2, 5}
    wb.save(found, tmp_path / "diff.wb")
    assert str(wb.load(tmp_path / "diff.wb")) == str(found)


def test_inputs_that_do_not_fit_are_refused(module, x):
    with pytest.raises(wb.WorkbenchError, match="converted_inputs="):
        wb.diff(module, nn.Linear(5, 5), x[None])
    with pytest.raises(wb.WorkbenchError, match="one sample"):
        wb.diff(module, module, [x[None], x[None]])


@pytest.mark.full
def test_errors_planted_in_real_conversions(models):
    right = 0
    for title, (source, twin, x) in conversions.twins(models).items():
        assert wb.diff(source, twin, x).first_divergence is None, title
        for _, name, model in conversions.planted(twin, 5, title):
            right += wb.diff(source, model, x).first_divergence == name
    assert right >= 38
