"""The SKA-Low instrument model: thermal noise, resolution and foregrounds."""
