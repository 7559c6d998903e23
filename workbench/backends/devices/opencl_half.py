"""`half` for a device without cl_khr_fp16.

Its compiler is clang, which has the type and rounds each operation to it, once it is told that the
extension exists. Only the functions are missing, and those are worked out in float and rounded.
"""

import re
from collections.abc import Iterator

_WIDTHS = ("", "2", "3", "4", "8", "16")
_FUNCTIONS = {  # by their number of arguments
    1: "acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi erf erfc exp exp10 exp2 expm1 fabs floor"
    " lgamma log log10 log1p log2 rint round rsqrt sign sin sinh sinpi sqrt tan tanh tgamma trunc"
    " sub_group_reduce_add sub_group_reduce_max sub_group_reduce_min",
    2: "atan2 copysign fdim fmax fmin fmod hypot max min pow powr remainder step",
    3: "clamp fma mad mix smoothstep",
}
_LEFT_OUT = re.compile(  # the rest of what the extension has
    r"'(?:_cl_)?(a(?:cos|sin|tan2?)pi|tanpi|bitselect|cross|degrees|distance|fract|frexp|i?logb|ldexp"
    r"|is(?:equal|notequal|greater\w*|less\w*|normal|ordered|unordered)|length|lgamma_r|m(?:ax|in)mag"
    r"|modf|nan|nextafter|normalize|pown|radians|remquo|rootn|shuffle2?|sincos|async_work_group\w+"
    r"|prefetch|(?:sub|work)_group_\w+|convert_\w+_rt[pn]|convert_half\d*_rtz)'"
)
_WITH_SCALARS = ("fmax", "fmin", "max", "min", "clamp")  # after a vector
_OTHERS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float")
_OURS = "static inline __attribute__((overloadable))"
_ON = """#pragma OPENCL EXTENSION cl_khr_fp16 : begin
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define cl_khr_fp16 1
#define HALF_MAX ((half)65504.0f)
#define HALF_MIN ((half)0x1p-14f)
#define HALF_EPSILON ((half)0x1p-10f)"""


def prelude(text: str) -> str:
    """What to put before a program. `text` has its source and its options."""
    words = set(re.findall(r"\w+", text))
    pastes = "##" in text or "#include" in text  # so that any name may be used
    lines = [f"typedef half half{n} __attribute__((ext_vector_type({n})));" for n in _WIDTHS[1:]]
    lines += [f"#define as_half{n}(v) __builtin_astype(v, half{n})" for n in _WIDTHS]
    for n in _WIDTHS:
        for bits in (f"short{n}", f"ushort{n}"):  # macros for PoCL, and functions for NVIDIA
            own = f"{_OURS} {bits} as_{bits}(half{n} a) {{ return __builtin_astype(a, {bits}); }}"
            lines += [f"#ifndef as_{bits}", own, "#endif"] * (f"as_{bits}" in words)
        lines += [
            f"{_OURS} {result} {name}({parameters}) {{ {body}; }}"
            for result, name, parameters, body in _functions(n)
            if pastes or name in words
        ]
    return "\n".join([_ON, *lines, ""])


def left_out(log: str) -> list[str]:
    """The functions of `half` that are not emulated, if a build failed only for want of those."""
    errors = [line for line in log.splitlines() if re.search(r"\berror:", line)]
    found = [match[1] for line in errors if (match := _LEFT_OUT.search(line))]
    return sorted(set(found)) if len(found) == len(errors) else []


def _functions(n: str) -> Iterator[tuple[str, str, str, str]]:
    """The result, name, parameters and body of each, for vectors of `n`."""
    half = f"half{n}"

    def cast(value: str, to: str = "float") -> str:
        return f"__builtin_convertvector({value}, {to}{n})" if n else f"({to})({value})"

    def rounded(value: str) -> str:
        return f"return {cast(value, 'half')}"

    for count, names in _FUNCTIONS.items():
        for name in (each for each in names.split() if not (n and each.startswith("sub_group"))):
            letters = "abc"[:count]
            call = f"{name}({', '.join(map(cast, letters))})"
            yield half, name, ", ".join(f"{half} {x}" for x in letters), rounded(call)
            if n and name in _WITH_SCALARS:
                rest = "".join(f", half {x}" for x in letters[1:])
                spread = "".join(f", ({half}){x}" for x in letters[1:])
                yield half, name, f"{half} a{rest}", f"return {name}(a{spread})"
    for other in (*_OTHERS, "half"):
        for suffix in ("", "_rte"):
            yield half, f"convert_{half}{suffix}", f"{other}{n} a", rounded("a")
    for other in _OTHERS:
        for suffix in ("", "_rte", "_rtz", *("_sat", "_sat_rte") * (other != "float")):
            name = f"convert_{other}{n}{suffix}"
            yield other + n, name, f"{half} a", f"return {name}({cast('a')})"
    mask = "short" if n else "int"
    for name in ("isnan", "isinf", "isfinite", "signbit"):
        test = f"{name}({cast('a')})"
        yield mask + n, name, f"{half} a", f"return {cast(test, mask)}"
    for bits in ("short", "ushort"):
        chosen = f"select(__builtin_astype(a, short{n}), __builtin_astype(b, short{n}), c)"
        yield half, "select", f"{half} a, {half} b, {bits}{n} c", f"return as_{half}({chosen})"
    if int(n or 1) <= 4:
        yield "half", "dot", f"{half} a, {half} b", f"return dot({cast('a')}, {cast('b')})"
    for space in ("global", "local", "private", "constant") if n else ():
        load = f"return as_{half}(vload{n}(i, (const {space} ushort *)p))"
        yield half, f"vload{n}", f"size_t i, const {space} half *p", load
        if space != "constant":
            store = f"vstore{n}(__builtin_astype(a, ushort{n}), i, ({space} ushort *)p)"
            yield "void", f"vstore{n}", f"{half} a, size_t i, {space} half *p", store
    if n == "4":
        for sampler, place in (
            ("sampler_t s, ", "int2"),
            ("sampler_t s, ", "float2"),
            ("", "int2"),
        ):
            read = f"read_imagef(m, {'s, ' * bool(sampler)}at)"
            yield half, "read_imageh", f"read_only image2d_t m, {sampler}{place} at", rounded(read)
        write = f"write_imagef(m, at, {cast('a')})"
        yield "void", "write_imageh", "write_only image2d_t m, int2 at, half4 a", write
