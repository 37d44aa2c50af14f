"""The wavelet bank and the scattering transform."""
