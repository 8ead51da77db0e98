"""Every kernel compiles for real GPUs, which need not be here."""

import pytest

from benchmarks.kernels import CASES, build_all


@pytest.mark.parametrize(
    "cases",
    [
        CASES[:1],
        pytest.param(
            [*CASES[1:], *(["float32", 2**n - 1, 2] for n in (1, 6, 7, 8, 11))],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_kernel_builds_in_fp32_without_atomics_and_with_few_spills(cases, tmp_path):
    pytest.importorskip("triton")
    builds = build_all(cases, tmp_path / "log")
    kernels, targets = ("log_sums", "scan", "gradient"), (75, 80, 90, 100)
    assert {(x["kernel"], x["sm"]) for x in builds} == {(k, t) for k in kernels for t in targets}
    for build in builds:
        assert not (build["atomics"] or build["doubles"]), build
        assert build["shuffles"] < 200, build  # a gather by shuffles takes ptxas an hour
        assert build["shared"] <= 64 * 1024, build  # what sm_75 has
        assert build["spilled"] <= (256 if build["case"][1] > 1024 else 16), build
