"""The sdist builds a wheel, and the wheel works away from the checkout."""

import ctypes
import os
import sysconfig
import tarfile
import zipfile

import roundel
from support.children import ROOT, python

USE_THE_WHEEL = """
import importlib.metadata, roundel
print(roundel.__file__)
print(roundel.quantize([0.3, 1000.0], "e4m3").dequantize().tolist())
package = importlib.metadata.distribution("roundel")
print(package.version, roundel.__version__)
(script,) = package.entry_points
print(script.name, callable(script.load()))
"""


def test_a_wheel_built_from_the_sdist_works_elsewhere(tmp_path):
    # `build` makes the wheel from the unpacked sdist.
    python(
        *("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT),
        cwd=tmp_path,
        PATH=sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        # This spares minutes. The files that it leaves unbuilt are looked for below.
        CMAKE_ARGS="-DCMAKE_C_FLAGS_RELEASE=-O0 -DRDL_CUDA=OFF -DRDL_VECTORS=OFF",
    )
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        sources = {name.partition("/")[2] for name in archive.getnames()}
    needed = [*ROOT.glob("src/**/*.*"), *ROOT.glob("cmake/*.*")]
    assert {"src/cuda", "cmake"} <= {str(path.parent.relative_to(ROOT)) for path in needed}
    assert {str(path.relative_to(ROOT)) for path in needed} <= sources

    (wheel,) = tmp_path.glob(f"roundel-{roundel.__version__}-cp311-abi3-*.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name for name in names if not name.endswith((".py", "/"))} == {
        "roundel/_core.abi3.so",
        "roundel/_core.pyi",
        "roundel/py.typed",
    }

    # Without -S, the import hook of a development install would come before the wheel.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    used = python("-S", "-c", USE_THE_WHEEL, cwd=tmp_path, PYTHONPATH=path)
    assert used.stdout.splitlines() == [
        str(site / "roundel" / "__init__.py"),
        "[0.3125, 448.0]",
        f"{roundel.__version__} {roundel.__version__}",
        "roundel True",
    ]


def test_the_extension_keeps_the_library_to_itself():
    extension = ctypes.CDLL(roundel._core.__file__)
    assert hasattr(extension, "PyInit__core")
    assert not hasattr(extension, "rdl_round")
    assert not hasattr(extension, "core_round")
