"""Corrupt, oversized and unsupported files, and failed writes."""

import contextlib
import gzip
import io
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from astropy.io import fits

import eorlab
from eorlab import EorlabError
from eorlab.io.export import export
from eorlab.io.hdf5_probe import probe_hdf5_file
from eorlab.io.results import load_results, save_results
from eorlab.io.storage import write_atomically
from lightcones import EORLAB_EXECUTABLE, create_white_noise

pytestmark = pytest.mark.slow

GRID = {"cell_size": 2.0, "redshift": 8.0, "unit": "mK"}
FILE_NAMES = ("a.h5", "a.npz", "a.fits", "a.fits.gz", "a.npy", "a.cbin", "packed.npz")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    """The bytes of one small lightcone in each format."""
    directory, lightcone = tmp_path_factory.mktemp("valid"), create_white_noise((6, 5, 8))
    for name in FILE_NAMES[:4]:
        export(lightcone, directory / name)
    np.save(directory / "a.npy", lightcone.brightness_temp)
    np.savez_compressed(directory / "packed.npz", brightness_temp=lightcone.brightness_temp)
    (directory / "a.cbin").write_bytes(np.int32(lightcone.shape).tobytes() + lightcone.brightness_temp.tobytes())
    return {name: (directory / name).read_bytes() for name in FILE_NAMES}


@pytest.mark.parametrize("name", FILE_NAMES)
def test_load_reports_truncated_and_empty_files(valid_files, name, tmp_path):
    data_end = 2880 + 4 * 240 if name == "a.fits" else len(valid_files[name])
    for length, message in ((0, "empty"), (data_end // 2, "truncated"), (data_end - 30, "truncated")):
        (tmp_path / name).write_bytes(valid_files[name][:length])
        with pytest.raises(EorlabError, match=message):
            eorlab.load(tmp_path / name, **GRID)


@pytest.mark.parametrize("name", FILE_NAMES[1:])
def test_mutated_file_loads_or_raises_one_line_error(valid_files, name, tmp_path):
    rng, rejected_count = np.random.default_rng(0), 0
    for _ in range(60):
        data = bytearray(valid_files[name])
        for offset in rng.integers(0, rng.choice([16, 128, len(data)]), rng.integers(1, 4)):
            data[offset] = rng.choice([0, 255, *b"0199-", rng.integers(256)])
        (tmp_path / name).write_bytes(data)
        try:
            assert eorlab.load(tmp_path / name, **GRID).brightness_temp.size <= len(data) * 4
        except EorlabError as error:
            assert "\n" not in str(error)
            rejected_count += 1
    assert rejected_count > 5


@pytest.mark.parametrize("name", ["a.npz", "a.fits.gz"])
@pytest.mark.parametrize("options", [{}, {"crop": (12, 12)}, {"crop": (4, 4), "z_range": (7, 8)}])
def test_load_detects_flipped_bit_in_archive(tmp_path, name, options):
    export(create_white_noise((40, 40, 16)), tmp_path / name)
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(EorlabError, match="damaged"):
        eorlab.load(tmp_path / name, **options)


def to_npy_bytes(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("plot.png", b"\x89PNG\r\n\x1a\n" + bytes(99), "a PNG image"),
        ("cone.h5", b"<html>404</html>\n", "is text"),
        ("cone.npz", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("cone.fits", bytes(range(128, 256)), "not the FITS file"),
        ("cone.pkl", pickle.dumps(np.ones((3, 3, 3))), "pickle"),
        ("cone.npy", to_npy_bytes(np.ones((3, 3, 3), object)), "never unpickles"),
        ("cone.npy", to_npy_bytes(np.ones((3, 3, 3), complex)), "complex128"),
        ("cone.npy", to_npy_bytes(np.ones((8, 8))), "is 2D"),
        ("cone.npy", to_npy_bytes(np.ones((3, 3, 3, 3))), "is 4D"),
        ("cone.npy.gz", gzip.compress(to_npy_bytes(np.ones((3, 3, 3))), mtime=0), "gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cli_identifies_unsupported_file(run_cli, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    result = run_cli("convert", tmp_path / name, tmp_path / "out.h5")
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err
    assert not (tmp_path / "out.h5").exists()


@pytest.mark.parametrize("name", ["cone.fits", "cone.FITS.gz", "cone.npz"])
def test_save_rejects_suffix_of_another_format(name, tmp_path):
    with pytest.raises(eorlab.EorlabError, match=r"eorlab\.export"):
        eorlab.save(eorlab.Lightcone.from_box(np.ones((4, 4, 4)), 2.0, 8.0), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_load_rejects_paths_without_lightcone(tmp_path):
    save_results(tmp_path / "stats.h5", {"power": eorlab.spherical_power(create_white_noise((8,) * 3))})
    eorlab.save(create_white_noise((8,) * 3), tmp_path / "new.h5")
    with h5py.File(tmp_path / "new.h5", "a") as file:
        file.attrs["format_version"] = 99
    with h5py.File(tmp_path / "unwritten.h5", "w") as file:
        file.create_dataset("brightness_temp", (8, 8, 8), "f4")
    messages = {
        "stats.h5": "statistics file",
        "new.h5": "Upgrade",
        "unwritten.h5": "has no stored data",
        "": "is a directory",
        "x": "no file",
    }
    for name, message in messages.items():
        with pytest.raises(EorlabError, match=message):
            eorlab.load(tmp_path / name, **GRID)


def write_oversized(path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2048, 2048, 512)}
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("brightness_temp", header["shape"], "f4", chunks=(8, 8, 8))[0, 0, 0] = 1
    elif path.suffix == ".npy":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header | {"shape": (10**6,) * 3})
    elif path.suffix == ".npz":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file, file.open("brightness_temp.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, header)
            member.write(bytes(10**6))
    else:
        cards = fits.PrimaryHDU(np.zeros((2, 2, 2), "f4")).header
        cards.update(NAXIS1=2048, NAXIS2=2048, NAXIS3=512)
        path.write_bytes(gzip.compress(cards.tostring().encode() + bytes(10**6)))


@pytest.mark.parametrize("name", ["big.h5", "big.npy", "big.npz", "big.fits.gz"])
def test_load_rejects_oversized_header_before_allocating(name, tmp_path):
    import eorlab.io.formats.fits.reader

    write_oversized(tmp_path / name)
    tracemalloc.start()
    with pytest.raises(EorlabError, match="claims"):
        eorlab.load(tmp_path / name, **GRID)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_load_over_memory_budget_suggests_downsampling(tmp_path, monkeypatch):
    np.save(tmp_path / "cone.npy", np.zeros((160,) * 3, "f4"))
    monkeypatch.setenv("EORLAB_MEMORY_GB", "0.03")
    with pytest.raises(EorlabError, match=r"needs about 0\.03\d+ GB .*`downsample`"):
        eorlab.load(tmp_path / "cone.npy", **GRID)
    assert eorlab.load(tmp_path / "cone.npy", downsample=2, **GRID).shape == (80, 80, 80)


@pytest.mark.parametrize("link_type", ["link", "group", "soft", "virtual", "storage"])
def test_load_rejects_external_hdf5_data(link_type, tmp_path):
    external_path, cube = str(tmp_path / "other.h5"), np.ones((4, 4, 4), "f4")
    eorlab.save(eorlab.Lightcone.from_box(cube, 2.0, 8.0), external_path)
    cube.tofile(tmp_path / "other.raw")
    with h5py.File(tmp_path / "cone.h5", "w") as file:
        if link_type == "link":
            file["brightness_temp"] = h5py.ExternalLink(external_path, "brightness_temp")
        elif link_type in ("group", "soft"):
            file["lightcones"] = h5py.ExternalLink(external_path, "/")
            if link_type == "soft":
                file["brightness_temp"] = h5py.SoftLink("/lightcones/brightness_temp")
        elif link_type == "virtual":
            layout = h5py.VirtualLayout(cube.shape, "f4")
            layout[:] = h5py.VirtualSource(external_path, "brightness_temp", cube.shape)
            file.create_virtual_dataset("brightness_temp", layout)
        else:
            file.create_dataset("brightness_temp", cube.shape, "f4", external=str(tmp_path / "other.raw"))
    for field in (None, "lightcones/brightness_temp"):
        with pytest.raises(EorlabError, match="in another file"):
            eorlab.load(tmp_path / "cone.h5", field=field, **GRID)
    with pytest.raises(EorlabError, match="in another file"):
        load_results(tmp_path / "cone.h5")


@needs_posix
def test_failed_write_preserves_existing_file(tmp_path):
    script = """
import resource, sys
import eorlab, eorlab.io.formats.fits.writer
from eorlab.io.export import export, export_results
from eorlab.io.results import STATISTICS
cone = eorlab.demo().between(8.5, 8.55)
results = {"power": eorlab.cylindrical_power(cone, 60, 60)}
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for name in sys.argv[1:]:
    try:
        if name.startswith("cone"):
            export(cone, name, overwrite=True)
        else:
            export_results(name, results, STATISTICS, overwrite=True)
    except eorlab.EorlabError as error:
        print(error)
"""
    names = ["cone.fits", "cone.fits.gz", "cone.h5", "cone.npz", "power.csv", "power.h5", "power.npz"]
    for name in names:
        (tmp_path / name).write_text("old")
    process = subprocess.run([sys.executable, "-B", "-c", script, *names], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr, process.stdout.count("Could not write")) == (0, "", len(names))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == dict.fromkeys(names, "old")


@needs_posix
def test_sigkill_during_write_leaves_no_output_file(tmp_path):
    script = "import os, eorlab; os.fsync = lambda _: os.kill(os.getpid(), 9); eorlab.save(eorlab.demo(), 'cone.h5')"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("[!.]*"))


def test_existing_output_requires_overwrite(run_cli, tmp_path):
    eorlab.save(create_white_noise((4,) * 3), tmp_path / "cone.h5")
    (output_path := tmp_path / "out.npz").write_text("mine")
    assert "already exists" in run_cli("convert", tmp_path / "cone.h5", output_path).err
    with contextlib.suppress(EorlabError), write_atomically(tmp_path / "late") as temporary_path:
        temporary_path.write_text("ours")
        (tmp_path / "late").write_text("mine")
    assert output_path.read_text() == (tmp_path / "late").read_text() == "mine"
    assert run_cli("convert", tmp_path / "cone.h5", output_path, "--overwrite").code == 0
    assert eorlab.load(output_path).shape == (4, 4, 4)


def test_info_imports_neither_torch_nor_dashboard(valid_files, tmp_path):
    (tmp_path / "a.fits").write_bytes(valid_files["a.fits"])
    process = subprocess.run(
        [sys.executable, "-X", "importtime", EORLAB_EXECUTABLE, "info", tmp_path / "a.fits"],
        capture_output=True,
        text=True,
    )
    assert "6 × 5 × 8" in process.stdout
    assert not {line.split()[-1] for line in process.stderr.splitlines()} & {"torch", "panel", "xarray"}


def test_probe_rejects_file_that_hangs_hdf5(valid_files, tmp_path, monkeypatch):
    (path := tmp_path / "cone.h5").write_bytes(valid_files["a.h5"])
    probe_hdf5_file(path)
    # A zero-size entry in the global heap, on which the HDF5 library loops forever.
    data, heap = bytearray(valid_files["a.h5"]), valid_files["a.h5"].index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)
    path.write_bytes(data)
    monkeypatch.setattr("eorlab.io.hdf5_probe.PROBE_TIMEOUT_S", 2)
    with pytest.raises(EorlabError, match="damaged"):
        probe_hdf5_file(path)
        eorlab.load(path)
