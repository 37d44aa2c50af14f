"""The eorlab app. `Lab` loads on first use, so that the command line does not pay for Panel."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
