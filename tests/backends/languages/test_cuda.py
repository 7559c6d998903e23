import shutil

import pytest

import workbench as wb
from benchmarks.language_faults import LAYER, SOURCES, kernel
from workbench.backends.devices.device import Source
from workbench.backends.devices.nvrtc import compiled
from workbench.errors import Unsupported

CASE = wb.case(lambda x: x * 3, (2, 3, 5))
TRIPLE = """__global__ void f(const float *x, float *y, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * 3;
}"""


@pytest.fixture
def checked(needs):
    needs("cuda")

    def check(source=TRIPLE, memory="guards", timeout=30, **keywords):
        made = wb.cuda_kernel(source, args=lambda k: [k.x, k.y, k.x.numel], **keywords)
        return wb.check(CASE, wb.backend(made, timeout=timeout), memory=memory)

    return check


def test_a_file_with_host_code_builds_and_says_what_its_kernel_takes():
    source = """#include <stdint.h>
    #include <vector>
    #define id 1
    template <class T> __global__ void f(const T *__restrict__ x, uint3 size, int64_t n) {}
    int main() { std::vector<float> x; f<float><<<1, 1>>>(x.data(), {}, 0); }"""
    try:
        built = compiled(Source(source, "kernel.cu", "f<float>"), "sm_80")
    except Unsupported as reason:
        pytest.skip(str(reason))
    found = [(each.kind, each.dtype.name, each.lanes) for each in built.parameters]
    assert found == [("pointer", "float32", 1), ("value", "uint32", 3), ("value", "int64", 1)]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("y[1L << 40] = 0;", "out_of_bounds"),
        ("__trap();", "crash"),
        ("while (*(volatile float *)x != 9);", "crash"),
    ],
)
def test_after_a_fault_the_next_check_works(checked, fault, kind):
    assert checked(TRIPLE.replace("if (", fault + " if ("), timeout=1).findings[0].kind == kind
    assert checked().verdict == "pass"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"block": 2048}, "more threads"),
        ({"grid": (1, 1 << 20)}, "limit for each axis"),
        ({"shared": 1 << 20}, "has left"),
    ],
)
def test_a_launch_that_cannot_be_made_says_why(checked, keywords, words):
    assert words in checked(**keywords).findings[0].message


def test_it_may_have_more_than_the_usual_shared_memory(checked):
    assert checked(shared=60_000).verdict == "pass"


def test_the_sanitizer_gives_the_source_line(checked):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    assert checked(memory="compute-sanitizer").verdict == "pass"
    report = checked(TRIPLE.replace("i < n", "i <= n"), memory="compute-sanitizer")
    assert "line 3: if (i <= n)" in report.findings[0].message, report
    racy = kernel("cuda", SOURCES["cuda"].replace("__syncthreads();  // before", "// before"))
    (finding, *_) = wb.check(LAYER, racy, memory="compute-sanitizer").findings
    assert finding.kind == "nondeterministic" and "line 14:" in finding.message, finding
