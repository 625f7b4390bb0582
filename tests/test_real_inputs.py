"""Real programs that read through `forebay run`."""

import io
import shutil
import sysconfig
from pathlib import Path

import numpy
import pytest
from harness import python
from PIL import Image
from testbed import TOOLS

FAST = ["--profile=aiml-training", "--read-only"]

LOAD_MODEL = """
    import hashlib, safetensors
    with safetensors.safe_open("model.safetensors", "numpy") as model:
        for name in sorted(model.keys()):
            tensor = model.get_tensor(name)
            print(name, tensor.shape, hashlib.sha256(tensor).hexdigest())
"""

LOAD_IMAGES = """
    import glob, multiprocessing, random, zlib
    from PIL import Image

    def load(path):
        with open(path, "rb") as file:
            return path, zlib.crc32(Image.open(file).convert("RGB").resize((32, 32)).tobytes())

    paths = glob.glob("*/*.jpg")
    for epoch in range(2):
        random.Random(epoch).shuffle(paths)
        with multiprocessing.get_context("fork").Pool(4) as pool:
            print(sorted(pool.map(load, paths, chunksize=8)))
"""


def directly(forebay, code, directory):
    return forebay.finish(forebay.spawn(*python(code), cwd=directory)).stdout


def test_a_safetensors_model_gives_the_same_tensors(forebay, origin):
    origin.put("model.safetensors", (TOOLS / "model/model.safetensors").read_bytes())
    expected = directly(forebay, LOAD_MODEL, TOOLS / "model")
    assert expected.count("\n") > 100
    for _ in ("cold", "cached"):
        assert forebay.run(origin, python(LOAD_MODEL), "--profile=aiml-serving").stdout == expected


@pytest.mark.parametrize("flags", [[], FAST], ids=["default", "fast"])
def test_an_image_loader_with_several_processes(forebay, origin, flags):
    generator = numpy.random.default_rng(0)
    for number in range(120):
        name, encoded = f"class{number % 6}/{number}.jpg", io.BytesIO()
        Image.fromarray(generator.integers(0, 256, (100 + number, 200, 3), numpy.uint8)).save(encoded, "JPEG")
        origin.put(name, encoded.getvalue())
        (forebay.home / name).parent.mkdir(exist_ok=True)
        (forebay.home / name).write_bytes(encoded.getvalue())
    expected = directly(forebay, LOAD_IMAGES, forebay.home)
    assert expected.count(".jpg") == 240
    assert forebay.run(origin, python(LOAD_IMAGES), *flags).stdout == expected


@pytest.mark.timeout(180)
def test_numpy_and_scipy_from_a_virtual_environment_on_the_origin(forebay, directory):
    forebay.shell(f"python -m venv --without-pip {directory.path}/venv")
    (packages,) = directory.path.glob("venv/lib/*/site-packages")
    for name in ("numpy", "numpy.libs", "scipy", "scipy.libs"):
        source = Path(sysconfig.get_path("platlib"), name)
        shutil.copytree(source, packages / name, ignore=shutil.ignore_patterns("tests", "*.pyi"))
    program = "import numpy, scipy.linalg; print(scipy.__file__, round(scipy.linalg.det(2 * numpy.eye(3))))"
    for flags in ([], FAST):
        result = forebay.run(directory, ["venv/bin/python", "-c", program], *flags)
        assert result.stdout == f"{packages}/scipy/__init__.py 8\n"
