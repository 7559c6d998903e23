"""PyTorch's own kernels pass against its functions and modules, which are recorded step by step."""

import copy

import pytest

import workbench as wb

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
torch.manual_seed(0)
X, V, IMAGE, QUERY, KEY = (6, 20), (20,), (2, 4, 7, 6), (2, 4, 5, 8), (2, 2, 9, 8)
IDS = torch.randint(0, 6, (11,))
KEEP = torch.rand(5, 9) < 0.7
TABLE = torch.randn(20)


def in_place(x, v):
    y = torch.empty_like(x)
    torch.mul(x, v, out=y)
    y[:, ::2].add_(1, alpha=0.5)
    y[0] = -y[1]
    y[y < -0.5] = 0.25
    return F.silu(y, inplace=True).masked_fill_(x > 1, 0)


def rope(x, positions):
    inverse = 1.0 / 10000 ** (torch.arange(0, 20, 2, dtype=torch.float32) / 20)
    angles = torch.outer(positions.float(), inverse).repeat(1, 2)
    a, b = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat((-b, a), -1) * angles.sin().to(x.dtype)


def llama_norm(x, v):
    wide = x.to(torch.float32)
    return v * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def attention(**keywords):
    return lambda q, k, v, *mask: F.scaled_dot_product_attention(
        q, k, v, *mask, enable_gqa=True, **keywords
    )


def by_autograd(x, v, dy):
    x = x.detach().requires_grad_()
    F.rms_norm(x, V, v).backward(dy)
    return x.grad


REFERENCES = {
    "causal attention": (attention(is_causal=True), QUERY, KEY, KEY),
    "masked attention": (attention(scale=0.3), QUERY, KEY, KEY, KEEP),
    "in place": (in_place, X, V),
    "rope": (rope, X, torch.tensor([0, 1, 50, 3000, 9000, 16000], dtype=torch.int32)),
    "casts": (llama_norm, X, V),
    "einsum": (lambda q, k: torch.einsum("bhsd,bktd->bhskt", q, k), QUERY, KEY),
    "gathers": (lambda x, ids: F.embedding(ids, x).gather(1, ids[:, None]) * x[ids], X, IDS),
    "scatters": (
        lambda x, y, ids: x.index_add(0, ids, y).scatter_add(0, ids[:, None], y),
        X,
        (11, 20),
        IDS,
    ),
    "a captured tensor": (lambda x: F.linear(x, TABLE[None].to(x.dtype)), X),
    "several outputs": (lambda x: (*torch.var_mean(x, 0), x.logsumexp(-1), x.norm()), X),
    "cross entropy": (
        lambda x, ids: F.cross_entropy(x, ids, label_smoothing=0.1, ignore_index=2),
        (11, 6),
        IDS,
    ),
    "upsampling": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "pooling": (lambda x: F.avg_pool2d(F.max_pool2d(x, 2, 1, 1), 3, 2, 1, True, False), IMAGE),
    "convolutions": (
        nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ConvTranspose2d(6, 3, 3, 2, 1, 1)),
        IMAGE,
    ),
    "norms": (
        nn.Sequential(nn.BatchNorm2d(4).eval(), nn.GroupNorm(2, 4), nn.PReLU(4), nn.Mish()),
        IMAGE,
    ),
    "a training batch norm": (nn.BatchNorm2d(4), IMAGE),
    "a transformer block": (
        nn.TransformerEncoderLayer(20, 2, 24, 0, "gelu", batch_first=True).eval(),
        (2, *X),
    ),
    "the gradient of a layer norm": (
        wb.gradient(lambda x, w, b: F.layer_norm(x, V, w, b)),
        X,
        V,
        V,
        X,
    ),
    "the gradient of a product": (
        wb.gradient(lambda x, w: F.gelu(x @ w.T).softmax(-1)),
        X,
        X,
        (6, 6),
    ),
    "the gradient of attention": (wb.gradient(attention(is_causal=True)), QUERY, KEY, KEY, QUERY),
    "a backward pass inside": (by_autograd, X, V, X),
}


def here(function):
    return wb.backend(function, isolate=False, contiguous=True)


def with_gain(function, gain):
    def kernel(*args):
        results = function(*args)
        return [y * gain for y in results] if isinstance(results, tuple) else results * gain

    return here(kernel)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(t, marks=pytest.mark.full) for t in (torch.float16, torch.bfloat16)),
    ],
)
@pytest.mark.parametrize("name", REFERENCES)
def test_pytorchs_own_kernels_pass_and_a_gain_fails(name, dtype):
    function, *sources = REFERENCES[name]
    function = copy.deepcopy(function).to(dtype) if isinstance(function, nn.Module) else function
    case = wb.case(function, *(wb.tensor(s, dtype) if isinstance(s, tuple) else s for s in sources))
    assert not case.recording.notes
    report = wb.check(case, here(function))
    assert report.verdict == "pass", report
    gain = 1.125 if dtype == torch.bfloat16 else 1.02
    assert wb.check(case, with_gain(function, gain)).verdict == "fail"


def complex_rope(x):
    turns = torch.polar(torch.ones(10), torch.arange(10.0))
    return torch.view_as_real(torch.view_as_complex(x.reshape(6, 10, 2)) * turns).flatten(1)


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda x: x.softmax(-1).topk(3).values, "no rule for topk at test_torch.py"),
        (lambda x: (1 + x / 8).cumprod(1), "no rule for cumprod"),
        (lambda x: x * 2 if x.sum() > -1e3 else x, "branches on its data"),
        (lambda x: x / x.abs().max().item(), "`item` at test_torch.py"),
        (lambda x: torch.from_numpy(x.numpy() * 3), "`numpy` at test_torch.py"),
        (complex_rope, "not recorded step by step"),
    ],
)
def test_what_has_no_rule_still_gets_a_verdict_and_a_note(function, note):
    x = torch.randn(X)
    assert wb.assert_matches(here(function), function, x).verdict == "pass"
    with pytest.raises(AssertionError, match=note):
        wb.assert_matches(with_gain(function, 1.001), function, x)


def test_the_reference_is_float64_and_pytorch_is_left_as_it_was():
    module, x = nn.BatchNorm1d(20), torch.randn(X)
    case = wb.case(module, x)
    assert not module.running_mean.any() and torch.get_default_dtype() == torch.float32
    expected = copy.deepcopy(module).double()(x.double()).detach()
    torch.testing.assert_close(torch.from_numpy(wb.judge(case, module(x)).expected[0]), expected)


def test_a_backward_slip_is_found_at_the_forward_line():
    def forward(x):
        return x.softmax(-1)

    def backward(x, dy):
        y = forward(x)
        return y * (dy - (dy * y)[:, :-1].sum(-1, keepdim=True))

    with pytest.raises(AssertionError, match=r"axis1=19 is dropped .* `x.softmax\(-1\)`"):
        wb.assert_matches(here(backward), wb.gradient(forward), torch.randn(X), torch.randn(X))


def test_a_missing_bias_is_named_by_its_parameter():
    layer = nn.Linear(20, 9)
    with pytest.raises(AssertionError, match=r"the bias \(bias\) is missing"):
        wb.assert_matches(here(lambda x: x @ layer.weight.T), layer, torch.randn(X))


def test_dropout_is_refused_by_name():
    with pytest.raises(wb.WorkbenchError, match=r"random numbers .* \.eval\(\)"):
        wb.case(nn.Dropout(), X)


def test_float8_operands_reach_the_kernel_as_they_are():
    def product(a, b):
        return (a.float() @ b.float()).to(torch.bfloat16)

    def kernel(a, b):
        assert a.dtype == torch.float8_e4m3fn
        return product(a, b)

    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in (X, (20, 7)))
    assert wb.assert_matches(here(kernel), product, a, b).verdict == "pass"
    assert wb.check(wb.case(product, a, b), with_gain(product, 1.02)).verdict == "fail"


def test_a_weights_large_gradient_is_measured_against_its_own_size():
    backward = wb.gradient(lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w)
    torch.manual_seed(0)
    x, w, dy = (torch.randn(shape).bfloat16() for shape in [(2048, 64), (64,), (2048, 64)])
    dy[-1024:], x[-1024:, :8] = -dy[:1024], x[:1024, :8]  # so some of dw's sums nearly cancel
    assert wb.judge(wb.case(backward, x, w, dy), backward(x, w, dy)).verdict == "pass"
