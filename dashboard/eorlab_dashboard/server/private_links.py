"""Links that open a workspace in any browser."""

from http import HTTPStatus

from tornado.web import RequestHandler

from eorlab.errors import EorlabError
from eorlab_dashboard.server.workspaces import COOKIE, WorkspaceRegistry
from eorlab_dashboard.workspace.results import LIGHTCONE
from eorlab_dashboard.workspace.store import ArtifactStore

ROUTE = r"/workspace/([^/]*)"


def format_private_link(base_url: str, key: str) -> str:
    return f"{base_url}/workspace/{key}"


def describe_workspaces(workspaces: WorkspaceRegistry, base_url: str) -> list[str]:
    """Return one line per stored workspace, the owner's first, with its private link and its lightcones."""
    owner = workspaces.load_or_create_owner()
    keys = {name: owner.sign_name(name) for name in (owner.workspace_name, *workspaces.list_stored_names())}
    lines = []
    for name, key in (keys | {owner.workspace_name: owner.owner_key}).items():
        # Titles are untrusted, so `repr` keeps control characters out of the terminal.
        titles = ", ".join(
            repr(artifact.title) for artifact in ArtifactStore(workspaces.root / name, 0).list_artifacts(LIGHTCONE)
        )
        role = "owner" if name == owner.workspace_name else "visitor"
        lines.append(f"{format_private_link(base_url, key)}  {role}: {titles or 'no lightcones'}")
    return lines


class PrivateLinkHandler(RequestHandler):
    """Moves the key into a cookie and redirects to the app, so that the key is never in the URL of a view."""

    def initialize(self, workspaces: WorkspaceRegistry) -> None:
        self._workspaces = workspaces

    def get(self, key: str) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        try:
            cookie = self._workspaces.exchange_link_key(key, {COOKIE: self.get_cookie(COOKIE) or ""})
        except EorlabError as error:
            self.set_status(HTTPStatus.INTERNAL_SERVER_ERROR)
            self.write(str(error))
            return
        if cookie is None:
            self.set_status(HTTPStatus.NOT_FOUND)
            self.write("This link is not valid for this server. Use the private link that `eorlab serve` prints.")
            return
        self.set_header("Set-Cookie", cookie)
        self.redirect("../")
