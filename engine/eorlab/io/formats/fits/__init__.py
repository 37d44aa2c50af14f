"""FITS cubes. `reader` loads them, using `hdus`, `axes` and `beams`; `writer` exports them."""
