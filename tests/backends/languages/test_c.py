import os
import subprocess

import numpy as np
import pytest

import workbench as wb

CASE = wb.case(
    lambda x: x * 3, (2, 3, 5)
)  # channels of 15 floats, which a layer's tensor would pad
TRIPLE = "void f(const float *x, float *y, int n) { for (int i = 0; i < n; i++) y[i] = x[i] * 3; }"


def plain(k):
    return [k.x, k.y, k.x.numel]


@pytest.fixture(params=[None, pytest.param("aarch64", marks=pytest.mark.full)])
def checked(request, needs):
    needs("neon" if request.param else "c")

    def check(source, name=None, args=plain, case=CASE, timeout=30, **keywords):
        kernel = wb.c_kernel(source, name, args=args, target=request.param, **keywords)
        return wb.check(case, wb.backend(kernel, timeout=timeout))

    return check


@pytest.mark.full
@pytest.mark.parametrize(
    ("access", "words"),
    [
        ("((volatile const float *)x)[n];", "right after"),
        ("((volatile const float *)x)[-1];", "right before"),
        ("y[n] = 1;", "past the end of output 0"),
        ("y[-1] = 1;", "before the start of output 0"),
        ("((float *)x)[n - 1] += 1;", "read-only input 0"),
    ],
)
def test_one_element_outside_is_caught(checked, access, words):
    (finding,) = checked(TRIPLE.replace("3; }", f"3; {access} }}")).findings
    assert finding.kind == "out_of_bounds" and words in finding.message


def test_each_number_takes_its_declared_type_in_registers_and_on_the_stack(checked):
    kinds = ["signed char", "double", "unsigned short", "real", "long", "_Float16", "int"] * 4
    values = [-3, 0.1, 65535, 2, -(2**40), 1.5, -7.0] * 4
    source = f"""typedef float real;
    void f(const float *x, float *y, {", ".join(f"{kind} a{i}" for i, kind in enumerate(kinds))}, void *no) {{
        int right = !no && {" && ".join(f"a{i} == {value}" for i, value in enumerate(values))};
        for (int i = 0; i < 30; i++) y[i] = x[i] * 3 * right;
    }}"""
    assert checked(source, args=lambda k: [k.x, k.y, *values, None]).verdict == "pass"


@pytest.mark.full
def test_a_static_template_is_reached_without_the_rest_of_its_engine(checked):
    source = """#include <vector>
    void elsewhere();
    void unused() { elsewhere(); }
    namespace engine { template <class T, int N> static void f(const T *x, T *y, std::size_t n) {
        std::vector<T> copy(x, x + n);
        for (auto each : copy) *y++ = each * N;
    } }"""
    assert checked(source, "engine::f<float, 3>").verdict == "pass"


@pytest.mark.parametrize(
    ("source", "args", "verdict", "words"),
    [
        (TRIPLE, lambda k: [k.x, k.y], "crash", "f takes 3 arguments, but was given 2"),
        (TRIPLE, lambda k: [k.x, k.y, 2.5], "crash", "argument 2 of f is int, but args gives 2.5"),
        (TRIPLE, lambda k: [k.x, k.y, k.x.size], "fail", "k.x.numel"),
        (TRIPLE.replace("float", "double"), plain, "skip", "double*, but input 0 is float32"),
        (TRIPLE + TRIPLE.replace("f(", "g("), plain, "crash", "kernels f, g: choose one"),
        (
            "void g(void); void f(float *y) { g(); }",
            lambda k: [k.y],
            "crash",
            "undefined reference",
        ),
        (
            "struct s { int n; }; void f(float *y, struct s a) {}",
            lambda k: [k.y, 1],
            "crash",
            "only numbers",
        ),
    ],
)
def test_what_does_not_fit_is_named(needs, source, args, verdict, words):
    needs("c")
    report = wb.check(CASE, wb.c_kernel(source, args=args))
    assert report.verdict == verdict and words in str(report), report


def test_a_file_and_its_headers_are_followed(checked, tmp_path):
    (folder := tmp_path / "my headers").mkdir()
    header, file = folder / "gain.h", tmp_path / "kernel.c"
    file.write_text('#include "gain.h"\n' + TRIPLE.replace("3", "GAIN"))
    verdicts = []
    for gain in (2, 3):
        header.write_text(f"#define GAIN {gain}")
        os.utime(header, (gain, gain))
        verdicts.append(checked(file, include=folder).verdict)
    assert verdicts == ["fail", "pass"]


@pytest.mark.full
@pytest.mark.parametrize("debug", [[], ["-g"]])
def test_a_built_library_is_followed(needs, tmp_path, debug):
    needs("c")
    source, verdicts = TRIPLE.replace("int n", "int n, float gain").replace("3", "gain * N"), []
    library = tmp_path / "libf.so"
    for n in (1, 2):
        command = ["cc", "-shared", "-fPIC", f"-DN={n}", *debug, "-xc", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        kernel = wb.c_kernel(library, "f", args=lambda k: [*plain(k), 1.5])
        verdicts.append(wb.check(CASE, kernel).verdict)
    assert verdicts == ["fail", "pass"]
    report = wb.check(CASE, wb.c_kernel(library, "f", args=lambda k: [*plain(k), 1]))
    assert ("does not say what f takes" in str(report)) == (not debug)


@pytest.mark.full
def test_avx_may_count_on_aligned_buffers(needs):
    needs("c")
    source = """#include <immintrin.h>
    void f(const float *x, float *y, int n) {
        int i = 0;
        for (; i + 7 < n; i += 8) _mm256_store_ps(y + i, _mm256_load_ps(x + i) * 3);
        for (; i < n; i++) y[i] = x[i] * 3;
    }"""
    assert wb.check(CASE, wb.c_kernel(source, args=plain, flags="-mavx2")).verdict == "pass"
    report = wb.check(CASE, wb.c_kernel(source, args=plain, flags="-mavx2 -mxop"))
    assert report.verdict == "skip" and "XOP" in str(report)


def test_fast_maths_does_not_reach_the_next_kernel(checked):
    checked(TRIPLE, flags="-ffast-math")
    tiny = wb.case(lambda x: x * 3, np.float32([1e-40] * 4))
    assert checked(TRIPLE, case=tiny).actual[0].all()


@pytest.mark.full
def test_an_endless_kernel_is_stopped_and_the_next_runs(checked):
    endless = "void f(volatile float *x, float *y, int n) { for (;;) x[0]; }"
    assert "out of time" in checked(endless, timeout=0.5).findings[0].message
    assert checked(TRIPLE, timeout=0.5).verdict == "pass"


def test_printf_comes_back(checked):
    source = "#include <stdio.h>\n" + TRIPLE.replace("{ for", '{ printf("n=%d\\n", n); for')
    assert checked(source).log == "n=30\n"


def test_an_argument_that_the_reference_updates_is_an_output(checked):
    def accumulate(x, total):
        total += x
        return x * 3

    source = TRIPLE.replace("int n", "int n, float *t").replace("y[i] =", "t[i] += x[i], y[i] =")
    case = wb.case(accumulate, (7,), (7,))
    assert checked(source, args=lambda k: [*plain(k), k.inputs[1]], case=case).verdict == "pass"
    faulty = source.replace("t[i] +=", "t[i] -=")
    assert checked(faulty, args=lambda k: [*plain(k), k.inputs[1]], case=case).failed


@pytest.mark.full
def test_a_kernel_that_takes_strides_gets_views(needs):
    needs("c")
    source = """void f(const float *x, float *y, int h, int w, long down, long across) {
        for (int i = 0; i < h * w; i++) y[i] = 3 * x[i / w * down + i % w * across];
    }"""
    case = wb.case(lambda x: x * 3, np.arange(35, dtype="f4").reshape(5, 7).T)

    def verdict(text, **settings):
        kernel = wb.c_kernel(text, args=lambda k: [k.x, k.y, *k.x.shape, *k.x.stride()])
        return wb.check(case, wb.backend(kernel, **settings)).verdict

    careless = source.replace("* across", "")
    assert [verdict(source, contiguous=False), verdict(careless)] == ["pass", "pass"]
    assert verdict(careless, contiguous=False) == "fail"


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [("-g0 -s", "pass"), ("-Wl,--strip-all", "crash"), ("-fsanitize=address", "skip")],
)
def test_no_flag_makes_a_correct_kernel_fail(needs, flags, verdict):
    needs("c")
    source = TRIPLE.replace("int n", "int n, double gain").replace("3", "gain")
    report = wb.check(CASE, wb.c_kernel(source, args=lambda k: [*plain(k), 3], flags=flags))
    assert report.verdict == verdict, report


def test_a_name_that_is_not_in_the_source_is_named(checked):
    assert "name='g' must be one function of the source" in str(checked(TRIPLE, "g"))
