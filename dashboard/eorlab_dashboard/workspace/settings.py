"""Disk quota and retention period of workspaces."""

import param

from eorlab.settings import Settings


class RetentionSettings(Settings):
    """The limits on each browser's workspace."""

    keep_gb = param.Number(
        20.0, bounds=(0, None), doc="Disk for each browser's work, in GB. Work that would not fit is refused."
    )
    keep_days = param.Number(
        None,
        bounds=(0, None),
        inclusive_bounds=(False, True),
        doc="Delete a browser's work once it has stayed away for this many days. By default, nothing is deleted.",
    )
