"""One module per format. Its `open_*` function yields a `CubeSource`, and `eorlab.io.load` selects the reader."""
