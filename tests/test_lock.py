"""The lock file is complete, and contains only names and versions."""

import re
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
LOCK_LINES = (ROOT / "requirements.lock").read_text().splitlines()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LOCKED_VERSIONS = {
    canonicalize_name(pin.name): Version(next(iter(pin.specifier)).version)
    for pin in map(Requirement, LOCK_LINES)
    if pin.marker is None or pin.marker.evaluate()
}


def test_lock_file_contains_only_pinned_versions():
    assert [line for line in LOCK_LINES if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/@:]+)?", line)] == []


def test_installed_dependencies_match_lock_file():
    requirements = [
        Requirement(line) for line in PROJECT["project"]["dependencies"] + PROJECT["dependency-groups"]["test"]
    ]
    installed = {}
    for requirement in requirements:
        if (name := canonicalize_name(requirement.name)) not in installed:
            installed[name] = Version(distribution(name).version)
            dependencies = map(Requirement, distribution(name).requires or ())
            requirements += [
                dependency
                for dependency in dependencies
                if dependency.marker is None or dependency.marker.evaluate({"extra": ""})
            ]
    assert {name: version for name, version in installed.items() if LOCKED_VERSIONS.get(name) != version} == {}


def test_lower_bounds_match_locked_versions():
    for requirement in map(Requirement, PROJECT["project"]["dependencies"]):
        (bound,) = (Version(specifier.version) for specifier in requirement.specifier if specifier.operator == ">=")
        assert LOCKED_VERSIONS[canonicalize_name(requirement.name)].release[:2] == bound.release, requirement
