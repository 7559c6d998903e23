"""PyTorch references, each with kernels that are right, weaker but legitimate, or wrong."""

import warnings

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend as B
from torch.nn.attention import sdpa_kernel

DEV = "cuda" if torch.cuda.is_available() else "cpu"


def wide(f):
    return lambda *a: f(*[t.float() for t in a]).to(a[0].dtype)


def attn(q, k, v, scale=1.0, diag=0):
    s = q @ k.transpose(-1, -2) * (scale * q.shape[-1] ** -0.5)
    keep = torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).tril(diag)
    return torch.softmax(s.masked_fill(~keep, float("-inf")), -1) @ v


def sdpa(b, **kw):
    def f(q, k, v):
        with sdpa_kernel(b):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, **kw)

    return f


def tf32(a, b):
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return a @ b
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def acc16(a, b):
    acc = 0
    for k in range(0, a.shape[-1], 4):
        acc = acc + a[..., k : k + 4] @ b[..., k : k + 4, :]
    return acc


def rms(x, w, eps=1e-5, cut=None):
    return x * torch.rsqrt((x[..., :cut] ** 2).sum(-1, keepdim=True) / x.shape[-1] + eps) * w


def lse(x):
    m = x.amax(-1, keepdim=True)
    return (x - m).exp().sum(-1).log() + m[..., 0]


def ln(x, w, b, n=0):
    d = x - x.mean(-1, keepdim=True)
    return d * torch.rsqrt((d * d).sum(-1, keepdim=True) / (x.shape[-1] - n) + 1e-5) * w + b


def swiglu(a, b):
    return a * torch.sigmoid(a) * b


S = (2, 4, 200, 64)
JOBS = {
    "attention": (
        lambda q, k, v: attn(q, k, v),
        [S, S, S],
        {
            "ok math": sdpa(B.MATH),
            "ok flash": sdpa(B.FLASH_ATTENTION),
            "ok efficient": sdpa(B.EFFICIENT_ATTENTION),
            "ok cudnn": sdpa(B.CUDNN_ATTENTION),
            "ok eager": attn,
            "BAD scale 2%": wide(lambda q, k, v: attn(q, k, v, 1.02)),
            "BAD mask+1": wide(lambda q, k, v: attn(q, k, v, diag=1)),
        },
    ),
    "bmm": (
        lambda a, b: a @ b,
        [(4, 96, 1030), (4, 1030, 80)],
        {
            "ok vendor": lambda a, b: a @ b,
            "weak tf32": tf32,
            "weak acc16": acc16,
            "BAD drop last": lambda a, b: a[..., :-1] @ b[..., :-1, :],
            "BAD 1%": wide(lambda a, b: a @ b * 1.01),
        },
    ),
    "rms": (
        lambda x, w: rms(x, w),
        [(64, 4100), (4100,)],
        {
            "ok vendor": lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
            "ok wide": wide(rms),
            "BAD tail 4": wide(lambda x, w: rms(x, w, cut=-4)),
            "BAD no eps": wide(lambda x, w: rms(x, w, 0)),
            "BAD eps 1e-6": wide(lambda x, w: rms(x, w, 1e-6)),
        },
    ),
    "logsumexp": (
        lse,
        [(256, 5003)],
        {
            "ok vendor": lambda x: torch.logsumexp(x, -1),
            "ok wide": wide(lse),
            "BAD tail": wide(lambda x: lse(x[..., :-3])),
            "BAD no max": wide(lambda x: x.exp().sum(-1).log()),
        },
    ),
    "swiglu": (
        swiglu,
        [(64, 1000), (64, 1000)],
        {
            "ok eager": lambda a, b: F.silu(a) * b,
            "ok wide": wide(swiglu),
            "BAD gelu": wide(lambda a, b: F.gelu(a) * b),
        },
    ),
    "layernorm": (
        lambda x, w, b: ln(x, w, b),
        [(256, 48), (48,), (48,)],
        {
            "ok vendor": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
            "ok eager": ln,
            "BAD n-1": wide(lambda x, w, b: ln(x, w, b, 1)),
        },
    ),
}


def applies(label, kernel, inputs):
    """PyTorch has this kernel here, and a weaker one is weaker for this type and device."""
    is_single = inputs[0].dtype == torch.float32
    if label in ("weak tf32", "weak acc16"):
        return is_single and DEV == "cuda" if "tf32" in label else not is_single
    try:
        with warnings.catch_warnings(action="ignore"):
            kernel(*inputs)
    except RuntimeError:
        return False
    return True
