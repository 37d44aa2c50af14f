"""Neural emulators of the power spectra, trained on a campaign."""
