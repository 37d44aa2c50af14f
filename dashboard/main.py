"""What `panel serve dashboard` runs, once for each browser."""

from eorlab_dashboard.server.pages import get_default_config

get_default_config().create_page().servable(title="eorlab")
