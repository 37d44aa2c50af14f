"""Private links to workspaces, and expiry."""

import errno
import json
import os
import re
import stat
import sys
import time
from pathlib import Path

import pytest

from eorlab import EorlabError
from eorlab_dashboard.server.access_keys import OWNER_FILE, hash_key
from eorlab_dashboard.server.workspaces import COOKIE, WorkspaceRegistry
from eorlab_dashboard.workspace import results
from eorlab_dashboard.workspace.settings import RetentionSettings
from eorlab_dashboard.workspace.workspace import Workspace

pytestmark = pytest.mark.slow

KEYS = ["a" * 64, "b" * 64]
WEEK_RETENTION = RetentionSettings(keep_days=7)


@pytest.fixture
def workspace_factory(tmp_path, lightcone):
    """A function that stores a workspace as version 0.3.1 does: under a cookie's hash, with a 90-day deadline."""

    def store_workspace(key, name="mine.h5"):
        workspace = Workspace(tmp_path / hash_key(key), RetentionSettings(keep_days=90), expires=True)
        results.save_lightcone(workspace.store, lightcone.replace(name=name), "")

    return store_workspace


@pytest.fixture
def set_day(monkeypatch):
    start = time.time()
    return lambda day: monkeypatch.setattr(time, "time", lambda: start + day * 86_400)


def get_titles(workspaces, key):
    return [artifact.title for artifact in workspaces.get_or_create_workspace({COOKIE: key})[0].store.list_artifacts()]


def simulate_full_disk(monkeypatch, is_full=lambda: True):
    def fsync_or_fail(descriptor):
        if is_full():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync_or_fail)


def test_workspaces_do_not_expire_by_default(workspace_factory, set_day, tmp_path):
    workspace_factory(KEYS[0])
    set_day(1000)
    assert get_titles(WorkspaceRegistry(tmp_path), KEYS[1]) == []
    assert get_titles(WorkspaceRegistry(tmp_path), KEYS[0]) == ["mine.h5"]
    set_day(2000)
    WorkspaceRegistry(tmp_path, WEEK_RETENTION).get_or_create_workspace({})
    assert list(tmp_path.rglob("*.h5"))


def test_expiry_frees_full_disk_and_leaves_notice(workspace_factory, set_day, tmp_path, monkeypatch):
    workspace_factory(KEYS[0])
    set_day(91)
    simulate_full_disk(monkeypatch, lambda: any(tmp_path.rglob("*.h5")))
    WorkspaceRegistry(tmp_path, WEEK_RETENTION).load_or_create_owner()
    assert not list(tmp_path.rglob("*.h5"))
    assert (
        "mine.h5 was deleted"
        in WorkspaceRegistry(tmp_path).get_or_create_workspace({COOKIE: KEYS[0]})[0].store.notices[0]
    )


def test_access_on_full_disk_renews_deadline(workspace_factory, set_day, tmp_path, monkeypatch):
    workspace_factory(KEYS[0])
    simulate_full_disk(monkeypatch)
    for day, key, is_stored in [(89, KEYS[0], True), (95, KEYS[1], True), (97, KEYS[1], False)]:
        set_day(day)
        WorkspaceRegistry(tmp_path, WEEK_RETENTION).get_or_create_workspace({COOKIE: key})
        assert any(tmp_path.rglob("*.h5")) == is_stored


def test_shared_server_never_expires_owner_and_isolates_new_clients(workspace_factory, set_day, tmp_path):
    workspace_factory(KEYS[0])
    owner_key = WorkspaceRegistry(tmp_path).load_or_create_owner().owner_key
    workspace_factory(KEYS[1], "student.h5")
    set_day(91)
    workspaces = WorkspaceRegistry(tmp_path, WEEK_RETENTION, is_shared=True)
    assert get_titles(workspaces, "") == []
    assert [get_titles(workspaces, key) for key in (owner_key, *KEYS)] == [["mine.h5"], ["mine.h5"], []]


def test_shared_server_does_not_assign_client_workspace_to_owner(workspace_factory, tmp_path):
    workspace_factory(KEYS[0])
    workspaces = WorkspaceRegistry(tmp_path, is_shared=True)
    assert get_titles(workspaces, workspaces.load_or_create_owner().owner_key) == []


def test_link_assigns_browser_workspace_to_owner_only_if_owner_has_none(workspace_factory, tmp_path):
    for key in KEYS:
        workspace_factory(key, f"{key[0]}.h5")
    owner_key = WorkspaceRegistry(tmp_path).load_or_create_owner().owner_key
    for key in reversed(KEYS):
        assert owner_key in WorkspaceRegistry(tmp_path).exchange_link_key(owner_key, {COOKIE: key})
        assert get_titles(WorkspaceRegistry(tmp_path), owner_key) == ["b.h5"]


def test_every_stored_workspace_has_listed_link(workspace_factory, tmp_path, run_cli):
    for key in KEYS:
        workspace_factory(key, f"{key[0]}.h5")
    output = run_cli("serve", "--workspaces", tmp_path, "--list-workspaces").out
    keys = re.findall(r"http://localhost:5006/workspace/(\w+)", output)
    assert sorted(get_titles(WorkspaceRegistry(tmp_path), key) for key in keys) == [[], ["a.h5"], ["b.h5"]]


def test_only_issued_links_are_valid(workspace_factory, tmp_path):
    workspace_factory(KEYS[0])
    workspaces = WorkspaceRegistry(tmp_path)
    owner, single_use_key = workspaces.load_or_create_owner(), workspaces.create_single_use_key()
    assert owner.owner_key in workspaces.exchange_link_key(single_use_key, {})
    for key in (single_use_key, "", "é", owner.owner_key[:-1], KEYS[0], owner.workspace_name * 2):
        assert workspaces.exchange_link_key(key, {}) is None
    assert get_titles(workspaces, owner.workspace_name * 2) == []
    assert WorkspaceRegistry(tmp_path / "other").load_or_create_owner().owner_key != owner.owner_key


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_owner_record_is_private_and_corruption_raises(tmp_path):
    WorkspaceRegistry(tmp_path).load_or_create_owner()
    assert stat.S_IMODE((tmp_path / OWNER_FILE).stat().st_mode) == 0o600
    (tmp_path / OWNER_FILE).write_text(json.dumps({"secret": "", "workspace_name": ".."}), encoding="utf-8")
    with pytest.raises(EorlabError, match="is damaged"):
        WorkspaceRegistry(tmp_path).load_or_create_owner()


def test_printed_link_opens_workspace_in_browser_without_cookies(server, open_page, lightcone):
    root, link, key = re.search(r"keeps work in (\S+)\. .*(http://\S+/workspace/(\w+))", server.log()).groups()
    workspace, _ = WorkspaceRegistry(Path(root)).get_or_create_workspace({COOKIE: key})
    results.save_lightcone(workspace.store, lightcone.replace(name="mine.h5"), "")
    owner = open_page(server.url)
    owner.page.goto(link)
    owner.click("My work")
    owner.wait_for_text("mine.h5")
    owner.page.wait_for_url(re.compile("tab="))
    assert key not in owner.page.url
