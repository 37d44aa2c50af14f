"""Parameter inference for lightcones: training datasets, emulators, posterior estimators and samplers."""
