"""A laboratory for 21-cm lightcones of the Epoch of Reionisation.

The public names are listed in `__init__.pyi` and load on first use, so that a command pays only for what it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
